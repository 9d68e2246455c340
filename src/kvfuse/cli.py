"""The `kvfuse` command. Results go to stdout; progress and figures go to stderr."""

import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from . import comparison, devices, inspection, rewriting, runtime, sessions, store
from .chat import Chat
from .generation import Generation
from .graph_passes import Error, files
from .text import Tokenizer, companions_folder, configured_end_tokens

app = typer.Typer(
    help="Makes exported ONNX language models decode at the speed of memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Dtype(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"


class CacheType(StrEnum):
    fp8 = "fp8"


DtypeOption = Annotated[
    Dtype | None, typer.Option(help="Store a float32 model's weights and cache in this type.")
]
CacheOption = Annotated[CacheType | None, typer.Option(help="Store the KV cache in 8 bits.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, gpu or gpu:N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def generate(
    model: Annotated[
        str, typer.Argument(help="An ONNX file or folder, or a Hugging Face id or checkpoint.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(help="What to ask. Without it, each line of input is a turn.")
    ] = None,
    device: DeviceOption = "auto",
    max_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    dtype: DtypeOption = None,
    kv_cache: CacheOption = None,
    tokenizer: Annotated[
        Path | None, typer.Option(help="The folder of tokenizer.json, if not the model's.")
    ] = None,
) -> None:
    """Answer a prompt or chat, greedily."""
    runtime.onnxruntime()  # whatever is missing shows before a long export
    chosen = devices.choose(device)
    if store.is_hub_id(model) or store.is_checkpoint(model):
        source = files.find_model(store.exported(model, _progress))
        dtype = dtype or (None if chosen is devices.CPU else Dtype.fp16)
    else:
        source = files.find_model(model)

    configs = companions_folder(source)
    text = Tokenizer(tokenizer or configs)
    if not raw and not text.has_chat_template:
        _note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    text.encode(prompt or "", chat=not raw)  # a broken template shows before a long load
    end_tokens = text.end_tokens | configured_end_tokens(configs)

    path = store.rewritten(source, dtype and dtype.value, _progress, kv_cache and kv_cache.value)
    with _progress("Loading the model"):
        session = sessions.session(path, chosen.id)
    if chosen is devices.CPU:
        _note("Device: cpu")
    else:
        summary = inspection.describe_cpu_nodes(sessions.cpu_nodes(session))
        _note(f"Device: {chosen.id} ({chosen.name}), {summary}")

    chat = Chat(session, text, end_tokens, max_tokens, raw)
    if prompt is None:
        _converse(chat)
    else:
        _answer(chat, prompt)


@app.command()
def rewrite(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An ONNX file or folder.")],
    destination: Annotated[
        Path, typer.Argument(metavar="OUT", help="The file or folder to write.")
    ],
    dtype: DtypeOption = None,
    kv_cache: CacheOption = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="TEXT_FILE", help="Fit the fp8 cache's scales to this text."),
    ] = None,
) -> None:
    """Rewrite an exported model into kvfuse's ops, and say what fused."""
    with _progress("Rewriting and calibrating the model" if calibrate else "Rewriting the model"):
        report = rewriting.rewrite(
            source, destination, dtype and dtype.value, kv_cache and kv_cache.value, calibrate
        )
    _print(report)
    if not report.fused_layers:
        raise typer.Exit(1)


@app.command()
def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or folder, rewritten or not.")],
    as_json: JsonOption = False,
) -> None:
    """Say what fuses, layer by layer, and what would stay on the CPU. Writes nothing."""
    with _progress("Reading the model"):
        result = inspection.inspect(model)
    if as_json:
        _print_json(result, "fused_layers", "cache_bytes_per_token")
    else:
        _print(result)


@app.command()
def verify(
    original: Annotated[Path, typer.Argument(help="The exported ONNX file or folder.")],
    rewritten: Annotated[Path, typer.Argument(help="What `kvfuse rewrite` made of it.")],
    device: DeviceOption = "auto",
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative error allowed.", show_default="set by the precision"),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="The prompt's length; exceed a sliding window to test it.")
    ] = comparison.PROMPT_TOKENS,
    as_json: JsonOption = False,
) -> None:
    """Compare a rewritten model's logits with the original's. Exits with 1 on a mismatch."""
    with _progress("Running both models"):
        result = comparison.verify(original, rewritten, device, tolerance, prompt_tokens)
    if as_json:
        _print_json(result, "passed")
    else:
        _print(result)
    if not result.passed:
        raise typer.Exit(1)


def main() -> None:
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of damage that we then name
    warnings.showwarning = lambda message, *_, **__: _note(f"warning: {message}")
    try:
        app(prog_name="kvfuse")
    except (Error, OSError) as error:
        _note(f"error: {error}")
        sys.exit(1)


def _print(result: object) -> None:
    print("\n".join(map(_printable, str(result).splitlines())))


def _print_json(result: Any, *properties: str) -> None:
    def without_infinity(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in fields}

    summary = {name: getattr(result, name) for name in properties}
    print(json.dumps(summary | asdict(result, dict_factory=without_infinity), indent=2))


def _converse(chat: Chat) -> None:
    """At a terminal, a turn that fails or is interrupted does not end the conversation."""
    if not sys.stdin.isatty():
        for line in sys.stdin.buffer:
            if prompt := line.decode("utf-8-sig", "surrogateescape").strip():
                _answer(chat, prompt)
        return None
    import readline  # noqa: F401  (it gives `input` line editing)

    _note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            prompt = input("> ").strip()
        except EOFError:
            return print(file=sys.stderr)
        try:
            if prompt:
                _answer(chat, prompt)
        except Error as error:
            _note(f"error: {error}")
        except KeyboardInterrupt:
            _note("Stopped.")


def _answer(chat: Chat, prompt: str) -> None:
    pieces = chat.answer(prompt)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    assert chat.generation is not None
    _note(_figures(chat.generation))


def _figures(generation: Generation) -> str:
    cached = f" ({generation.reused_tokens} cached)" if generation.reused_tokens else ""
    figures = f"Prompt: {generation.prompt_tokens} tokens{cached} "
    figures += f"in {generation.prefill_seconds:.2f} s. "
    figures += f"Answer: {generation.tokens} tokens"
    if not generation.reached_end:
        limit = "the model's last position" if generation.is_cut_short else "--max-tokens"
        figures += f" (stopped by {limit})"
    if generation.decode_steps:
        figures += f", {generation.decode_steps / generation.decode_seconds:.1f} tokens/s"
        figures += f", {generation.decode_bytes / generation.decode_seconds / 1e9:.1f} GB/s"
    return figures + "."


@contextmanager
def _progress(activity: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        _note(f"{activity}...")
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        progress.add_task(activity, total=None)
        yield


def _note(message: str) -> None:
    print(_printable(message), file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    """One line that cannot steer a terminal: names in it come from files and models."""
    return "".join(character if character.isprintable() else " " for character in text)
