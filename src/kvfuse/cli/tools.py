"""The commands that check and time a model. Each imports its tool, so that others start fast."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import store
from ..format.errors import Error
from ..session import devices, runtime
from ..store import exporting
from ..tools import timing
from ..tools.defaults import PROMPT_TOKENS
from ..tools.plot import Plot
from .options import (
    CacheOption,
    DeviceOption,
    DtypeOption,
    JsonOption,
    MaxKlOption,
    ModelArgument,
    QuantizeOption,
    RevisionOption,
    ThreadsOption,
    TokenizerOption,
    form_of,
    source_to_run,
)
from .terminal import note, progress, show, track
from .writing import SHOWN


def inspect(
    model: ModelArgument,
    as_json: JsonOption = False,
) -> None:
    """Say what fuses, layer by layer, and what would stay on the CPU."""
    from ..tools import inspection

    path = store.onnx_file(model, SHOWN)
    with progress("Reading the model"):
        result = inspection.inspect(path)
    show(result, as_json, "fused_layers", "cache_bytes_per_token")


def verify(
    original: Annotated[str, typer.Argument(help="The export, or an id or checkpoint to export.")],
    rewritten: Annotated[str, typer.Argument(help="What `rewrite` or `build` made of it.")],
    device: DeviceOption = "auto",
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The relative error allowed.", show_default="set by the original's own rounding"
        ),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prompt's length.")] = PROMPT_TOKENS,
    as_json: JsonOption = False,
) -> None:
    """Compare a rewritten model's logits with the original's. Exits with 1 on a mismatch."""
    from ..tools import comparison

    chosen = devices.choose(device).id
    after, before = store.onnx_file(rewritten, SHOWN), store.original(store.find(original), SHOWN)
    with progress("Running both models"):
        result = comparison.verify(before, after, chosen, tolerance, prompt_tokens)
    show(result, as_json, "passed")
    if not result.passed:
        raise typer.Exit(1)


def perplexity(
    model: ModelArgument,
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="The tokens in a window.", show_default="1024")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="Read only this many tokens of the text.")
    ] = None,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    revision: RevisionOption = None,
    tokenizer: TokenizerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how well a model predicts a text, to see what quantising it costs."""
    from ..tools.perplexity import perplexity

    chosen, form = devices.choose(device).id, form_of(dtype, quantize, kv_cache, max_kl)
    path = store.fused(source_to_run(model, revision), form, SHOWN)
    options = runtime.session_options(threads)
    with progress("Reading the text"):
        result = perplexity(path, text, chosen, context, tokens, tokenizer, options)
    show(result, as_json)


def bench(
    model: ModelArgument,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    contexts: Annotated[
        str | None, typer.Option(help="Lengths, between commas.", show_default="128,1024,4096")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Of four tokens, at each length.")] = 8,
    alone: Annotated[bool, typer.Option("--alone", help="Do not time the original.")] = False,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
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
    source, original = source_to_run(model, revision), None
    if not alone and (isinstance(source, Path) or exporting.is_installed()):
        try:
            original = store.original(source, SHOWN)
        except Error as error:
            raise Error(f"{error}; --alone times the model without its original") from error
    elif not alone:
        note("The model is timed alone; to time torch's export too, install the `export` extra.")
    path = store.fused(source, form_of(dtype, quantize, kv_cache, max_kl), SHOWN)
    if path == original:
        note("The model is rewritten already; name the original to compare the two.")
        original = None
    note("Loading...")
    tracked = partial(track, "Timing")
    result = timing.bench(original, path, chosen.id, lengths, turns, tracked, threads)
    show(result, as_json)
    if picture:
        picture.save(result)


def doctor(
    tests_kernels: Annotated[
        bool, typer.Option("--self-test", help="Also check and time every GPU kernel.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write versions, the self-test and a speed here."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what kvfuse finds here, and what to do about what is missing."""
    from ..tools.doctor import diagnose, self_test

    if report:
        from ..tools.bug_report import write_report

        if as_json:
            raise typer.BadParameter("the report is text", param_hint="--json")
        passed = write_report(report, note)
        note(f"Wrote {report}: " + ("all passed." if passed else "not all passed."))
        raise typer.Exit(not passed)
    if tests_kernels:
        tested = self_test(note)
        show(tested, as_json, "can_run", "passed")
        raise typer.Exit(not (tested.can_run and tested.passed))
    result = diagnose()
    show(result, as_json, "can_run")
    if not result.can_run:
        raise typer.Exit(1)
