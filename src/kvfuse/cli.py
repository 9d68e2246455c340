"""The `kvfuse` command."""

import logging
import re
import sys
import warnings
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from . import comparison, devices, drafts, inspection, rewriting, runtime, sessions, store, timing
from .chat import Chat
from .doctor import diagnose, self_test
from .generation import Generation
from .graph_passes import Error, files
from .markov_head import MarkovHead
from .plot import Plot
from .sampling import Sampler
from .terminal import note, progress, show, track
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


ModelArgument = Annotated[
    str, typer.Argument(help="An ONNX file or folder, or a Hugging Face id or checkpoint.")
]
DtypeOption = Annotated[
    Dtype | None, typer.Option(help="Store a float32 model's weights and cache in this type.")
]
CacheOption = Annotated[CacheType | None, typer.Option(help="Store the KV cache in 8 bits.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, gpu or gpu:N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def generate(
    model: ModelArgument,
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
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int, typer.Option(help="Draw from this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw from this much probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    draft: Annotated[
        str | None,
        typer.Option(help="A smaller model, lookup or markov: guesses tokens for a step to check."),
    ] = None,
) -> None:
    """Answer a prompt, or chat."""
    sampler = Sampler(temperature, top_k, top_p, seed)
    if not temperature and (top_k or top_p < 1):
        raise Error("--top-k and --top-p need a --temperature above 0")
    chosen = devices.choose(device)
    source, dtype = _source(model, chosen, dtype)
    configs = companions_folder(source)
    text = Tokenizer(tokenizer or configs)
    if not raw and not text.has_chat_template:
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    text.encode(prompt or "", chat=not raw)  # a broken template shows before a long load
    end_tokens = text.end_tokens | configured_end_tokens(configs)
    drafter = None if draft is None else _drafter(draft, source, chosen, text)
    options = None if draft in (None, "lookup") else timing.turn_taking_options()

    path = store.rewritten(source, dtype and dtype.value, progress, kv_cache and kv_cache.value)
    with progress("Loading the model"):
        session = sessions.session(path, chosen.id, options, samples=True)
    if chosen is devices.CPU:
        note("Device: cpu")
    else:
        summary = inspection.describe_cpu_nodes(sessions.cpu_nodes(session))
        note(f"Device: {chosen.id} ({chosen.name}), {summary}")

    chat = Chat(session, text, end_tokens, max_tokens, raw, sampler, drafter)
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
    with progress("Rewriting and calibrating the model" if calibrate else "Rewriting the model"):
        report = rewriting.rewrite(
            source, destination, dtype and dtype.value, kv_cache and kv_cache.value, calibrate
        )
    show(report)
    if not (report.fused_layers or report.sparse_ops):
        raise typer.Exit(1)


@app.command()
def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or folder, rewritten or not.")],
    as_json: JsonOption = False,
) -> None:
    """Say what fuses, layer by layer, and what would stay on the CPU. Writes nothing."""
    with progress("Reading the model"):
        result = inspection.inspect(model)
    show(result, as_json, "fused_layers", "cache_bytes_per_token")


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
    with progress("Running both models"):
        result = comparison.verify(original, rewritten, device, tolerance, prompt_tokens)
    show(result, as_json, "passed")
    if not result.passed:
        raise typer.Exit(1)


@app.command()
def bench(
    model: ModelArgument,
    device: DeviceOption = "auto",
    contexts: Annotated[
        str | None, typer.Option(help="Lengths, between commas.", show_default="128,1024,4096")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Of four tokens, at each length.")] = 8,
    dtype: DtypeOption = None,
    kv_cache: CacheOption = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a .png, .svg or .pdf file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time decoding before and after the rewrite, over context lengths."""
    if contexts is not None and not re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", contexts):
        raise typer.BadParameter("give lengths such as 128,8000", param_hint="--contexts")
    lengths = None if contexts is None else list(map(int, contexts.split(",")))
    picture, chosen = plot and Plot(plot), devices.choose(device)
    source, dtype = _source(model, chosen, dtype)
    path = store.rewritten(source, dtype and dtype.value, progress, kv_cache and kv_cache.value)
    if path == source:
        note("The model is rewritten already; name the original to compare the two.")
    note("Loading...")
    original = None if path == source else source
    result = timing.bench(original, path, chosen.id, lengths, turns, partial(track, "Timing"))
    show(result, as_json)
    if picture:
        picture.save(result)


@app.command()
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


def main() -> None:
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of damage that we then name
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        app(prog_name="kvfuse")
    except (Error, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)


def _source(model: str, device: devices.Device, dtype: Dtype | None) -> tuple[Path, Dtype | None]:
    """The ONNX file that MODEL stands for, exported if need be, and the type to rewrite it in."""
    runtime.onnxruntime()  # its absence shows before a long export
    if not (store.is_hub_id(model) or store.is_checkpoint(model)):
        return files.find_model(model), dtype
    source = files.find_model(store.exported(model, progress))
    return source, dtype or (None if device is devices.CPU else Dtype.fp16)


def _drafter(draft: str, model: Path, device: devices.Device, text: Tokenizer) -> drafts.Drafter:
    if draft == "lookup":
        return drafts.Lookup()
    if draft == "markov":
        return MarkovHead(model.parent, device.id, timing.turn_taking_options())
    source, dtype = _source(draft, device, None)
    folder = companions_folder(source)
    if not (folder / "tokenizer.json").is_file() or not text.has_tokens_of(Tokenizer(folder)):
        raise Error(f"{folder}: a draft model needs a tokenizer.json with the model's own tokens")
    path = store.rewritten(source, dtype and dtype.value, progress, None)
    with progress("Loading the draft model"):
        options = timing.turn_taking_options()
        return drafts.DraftModel(sessions.session(path, device.id, options, samples=True))


def _converse(chat: Chat) -> None:
    """At a terminal, a turn that fails or is interrupted does not end the conversation."""
    if sys.stdin is None:
        raise Error("there is no prompt, and standard input is closed")
    if not sys.stdin.isatty():
        for line in sys.stdin.buffer:
            if b"\0" in line:
                raise Error("the input is not UTF-8 text; save it again in that encoding")
            if prompt := line.decode("utf-8-sig", "surrogateescape").strip():
                _answer(chat, prompt)
        return None
    import readline  # noqa: F401  (it gives `input` line editing)

    note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            prompt = input("> ").strip()
        except EOFError:
            return print(file=sys.stderr)
        try:
            if prompt:
                _answer(chat, prompt)
        except Error as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            note("Stopped.")


def _answer(chat: Chat, prompt: str) -> None:
    pieces = chat.answer(prompt)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    assert chat.generation is not None
    note(_figures(chat.generation))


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
    if drafted := generation.drafted_tokens:
        accepted = generation.accepted_tokens
        figures += f". Draft: {accepted} of {drafted} tokens accepted ({accepted / drafted:.0%})"
    elif generation.drafter:
        figures += ". Draft: no tokens proposed"
    return figures + "."
