"""The commands that rewrite, check and time a model."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import rewriting
from ..session import devices
from ..tools import comparison, inspection, timing
from ..tools.doctor import diagnose, self_test
from ..tools.plot import Plot
from .options import (
    CacheOption,
    DeviceOption,
    DtypeOption,
    JsonOption,
    MaxKlOption,
    ModelArgument,
    RevisionOption,
    source_of,
    stored_rewrite,
    writing,
)
from .terminal import note, progress, show, track


def rewrite(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An ONNX file or folder.")],
    destination: Annotated[  # a Path would lose a final slash
        str, typer.Argument(metavar="OUT", help="The folder to write, or a file named *.onnx.")
    ],
    dtype: DtypeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(metavar="TEXT_FILE", help="Fit the fp8 cache to this text."),
    ] = None,
) -> None:
    """Rewrite an exported model into kvfuse's ops, and say what fused."""
    with writing("Rewriting and measuring the model" if kv_cache else "Rewriting the model"):
        report = rewriting.rewrite(
            source,
            destination,
            dtype and dtype.value,
            kv_cache and kv_cache.value,
            calibrate,
            max_kl,
        )
    show(report)
    if not (report.fused_layers or report.sparse_ops):
        raise typer.Exit(1)


def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or folder, rewritten or not.")],
    as_json: JsonOption = False,
) -> None:
    """Say what fuses, layer by layer, and what would stay on the CPU. Writes nothing."""
    with progress("Reading the model"):
        result = inspection.inspect(model)
    show(result, as_json, "fused_layers", "cache_bytes_per_token")


def verify(
    original: Annotated[Path, typer.Argument(help="The exported ONNX file or folder.")],
    rewritten: Annotated[Path, typer.Argument(help="What `kvfuse rewrite` made of it.")],
    device: DeviceOption = "auto",
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The relative error allowed.", show_default="set by the original's own rounding"
        ),
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="The prompt's length.")
    ] = comparison.PROMPT_TOKENS,
    as_json: JsonOption = False,
) -> None:
    """Compare a rewritten model's logits with the original's. Exits with 1 on a mismatch."""
    with progress("Running both models"):
        result = comparison.verify(original, rewritten, device, tolerance, prompt_tokens)
    show(result, as_json, "passed")
    if not result.passed:
        raise typer.Exit(1)


def bench(
    model: ModelArgument,
    device: DeviceOption = "auto",
    contexts: Annotated[
        str | None, typer.Option(help="Lengths, between commas.", show_default="128,1024,4096")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Of four tokens, at each length.")] = 8,
    dtype: DtypeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    revision: RevisionOption = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a .png, .svg or .pdf file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time decoding before and after the rewrite, over context lengths."""
    if contexts is not None and not re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", contexts):
        raise typer.BadParameter("give lengths such as 128,8000", param_hint="--contexts")
    lengths = None if contexts is None else list(map(int, contexts.split(",")))
    picture, chosen = plot and Plot(plot), devices.choose(device)
    source, dtype = source_of(model, chosen, dtype, revision)
    path = stored_rewrite(source, dtype, kv_cache, max_kl)
    if path == source:
        note("The model is rewritten already; name the original to compare the two.")
    note("Loading...")
    original = None if path == source else source
    result = timing.bench(original, path, chosen.id, lengths, turns, partial(track, "Timing"))
    show(result, as_json)
    if picture:
        picture.save(result)


def doctor(
    tests_kernels: Annotated[
        bool, typer.Option("--self-test", help="Also check and time every GPU kernel.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what kvfuse finds here, and what to do about what is missing."""
    if tests_kernels:
        tested = self_test(note)
        show(tested, as_json, "can_run", "passed")
        raise typer.Exit(not (tested.can_run and tested.passed))
    result = diagnose()
    show(result, as_json, "can_run")
    if not result.can_run:
        raise typer.Exit(1)
