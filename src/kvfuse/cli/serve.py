"""`kvfuse serve`."""

import os
from importlib.util import find_spec
from typing import Annotated

import typer

from ..engine.limits import Limits
from ..format.errors import Error
from ..loading import open_engine
from .options import (
    CacheOption,
    DeviceOption,
    DtypeOption,
    MaxKlOption,
    ModelArgument,
    QuantizeOption,
    RevisionOption,
    ThreadsOption,
    TokenizerOption,
    form_of,
)
from .terminal import note
from .writing import SHOWN


def serve(
    model: ModelArgument,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="KVFUSE_API_KEY", help="What clients must send.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model.", show_default="MODEL")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="The answers that run at once.")] = Limits.rows,
    queue: Annotated[int, typer.Option(min=1, help="The answers that may run or wait.")] = 1024,
    cache_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The size of the cache.", show_default="what memory allows"),
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    revision: RevisionOption = None,
    tokenizer: TokenizerOption = None,
    draft: Annotated[
        str | None,
        typer.Option(help="A smaller model, lookup or markov: guesses tokens for a step to check."),
    ] = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise Error('kvfuse serve needs the serve extra: pip install "kvfuse[serve]"')
    from ..server import create_app, listening

    with listening.bind(host, port, api_key) as listener:  # a wrong one shows before a long load
        os.environ.setdefault("KVFUSE_COMPILE", "all")  # or a compile would hold up every stream
        with open_engine(
            model,
            device=device,
            threads=threads,
            form=form_of(dtype, quantize, kv_cache, max_kl),
            revision=revision,
            tokenizer=tokenizer,
            draft=draft,
            limits=Limits(rows=rows, cache_tokens=cache_tokens),
            watcher=SHOWN,
        ) as engine:
            server = listening.server_of(create_app(engine, name or model, api_key, queue))
            listening.stop_on_signals(server)
            note(f"Device: {engine.device.id}. A request may have {engine.positions} tokens.")
            note(f"Serving {name or model} at {listening.listen(listener)}/v1")
            server.run([listener])
