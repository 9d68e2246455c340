"""The commands that write a model, and how such work is shown."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from .. import store
from ..store import making
from ..store.forms import Advance
from .options import (
    MODEL_HELP,
    CacheOption,
    CalibrateOption,
    DtypeOption,
    MaxKlOption,
    OutArgument,
    ProviderOption,
    QuantizeOption,
    RevisionOption,
    form_of,
)
from .terminal import note, progress, show

if TYPE_CHECKING:
    from ..graph_passes import Report


class _Shown(store.Watcher):
    @contextmanager
    def activity(self, text: str) -> Iterator[Advance]:
        """SIGTERM then unwinds as Ctrl-C does, which removes what is half written."""
        earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with progress(text) as advance:
                yield advance
        finally:
            signal.signal(signal.SIGTERM, earlier)

    def made(self, report: "Report") -> None:
        for result in filter(None, (report.quantised, report.damage)):
            note(str(result))


SHOWN = _Shown()


def build(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, or a checkpoint's folder.")],
    destination: OutArgument,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    calibrate: CalibrateOption = None,
    revision: RevisionOption = None,
    provider: ProviderOption = None,
) -> None:
    """Write a fused model straight from a checkpoint, with no torch."""
    form = form_of(dtype, quantize, kv_cache, max_kl)
    job = making.Job(destination, form, SHOWN, calibrate, provider and provider.value)
    show(making.build(model, job, revision))


def rewrite(
    source: Annotated[str, typer.Argument(metavar="IN", help=MODEL_HELP)],
    destination: OutArgument,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    calibrate: CalibrateOption = None,
    revision: RevisionOption = None,
    provider: ProviderOption = None,
) -> None:
    """Rewrite an exported model into kvfuse's ops, and say what fused."""
    form = form_of(dtype, quantize, kv_cache, max_kl)
    job = making.Job(destination, form, SHOWN, calibrate, provider and provider.value)
    show(report := making.rewrite(source, job, revision))
    if not (report.fused_layers or report.sparse_ops):
        raise typer.Exit(1)
