"""`kvfuse generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import api, store
from ..cache import KVCache
from ..cache.sampler import Sampler
from ..engine import companions, drafts
from ..engine.chat import Chat
from ..engine.generation import Generation
from ..engine.markov_head import MarkovHead
from ..engine.settings.configs import end_tokens
from ..engine.settings.generation_settings import GenerationSettings
from ..engine.settings.position_limits import position_limit
from ..engine.text.tokenizer import Tokenizer, companions_folder
from ..format.errors import Error
from ..session import devices, opening, runtime
from ..tools.node_counts import describe_cpu_nodes
from ..tools.timing import turn_taking_options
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
    source_to_run,
)
from .terminal import note, progress
from .writing import SHOWN


def generate(
    model: ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="What to ask. Without it, each line of input is a turn.")
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    kv_cache: CacheOption = None,
    max_kl: MaxKlOption = None,
    revision: RevisionOption = None,
    tokenizer: TokenizerOption = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[
        int | None,
        typer.Option(help="Draw from this many tokens; 0 is all. By default, as the model says."),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Draw from this much probability. By default, as the model says."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    draft: Annotated[
        str | None,
        typer.Option(help="A smaller model, lookup or markov: guesses tokens for a step to check."),
    ] = None,
) -> None:
    """Answer a prompt, or chat."""
    limits: dict[str, Any] = {"top_k": top_k, "top_p": top_p}
    limits = {name: value for name, value in limits.items() if value is not None}
    Sampler(temperature, seed=seed, **limits)  # a wrong option shows before a long download
    if not temperature and (top_k or limits.get("top_p", 1) < 1):
        raise Error("--top-k and --top-p need a --temperature above 0")
    chosen = devices.choose(device)
    source, form = source_to_run(model, revision), form_of(dtype, quantize, kv_cache, max_kl)
    # An export has its tokenizer and configs beside it, and they are checked before a long rewrite.
    first = source if isinstance(source, Path) else store.fused(source, form, SHOWN)
    companions.check(first)
    configs = companions_folder(first)
    text = Tokenizer(tokenizer or configs)
    if not raw and not text.has_chat_template:
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    text.encode(prompt or "", chat=not raw)  # a broken template shows before a long load
    ends = (end_tokens(configs) or text.end_tokens) | (set() if raw else text.turn_ends)
    settings = GenerationSettings.read(configs, tokenizer or configs, samples=temperature > 0)
    least = 1e-30  # transformers takes a top_p of 0, for the likeliest token
    limits = {"top_k": settings.top_k, "top_p": settings.top_p or least} | limits
    sampler = Sampler(temperature, seed=seed, **limits)
    drafter = (
        None if draft is None else _drafter(draft, first, chosen, threads, text, bool(tokenizer))
    )
    options = (runtime.session_options if draft in (None, "lookup") else turn_taking_options)(
        threads
    )

    path = store.fused(source, form, SHOWN) if isinstance(source, Path) else first
    with progress("Loading the model"):
        session = api.session(path, chosen.id, options, "host" if settings.need_logits else True)
    if chosen is devices.CPU:
        note("Device: cpu")
    else:
        summary = describe_cpu_nodes(opening.cpu_nodes(session))
        note(f"Device: {chosen.id} ({chosen.name}), {summary}")

    positions = position_limit(configs, KVCache(session, capacity=1).vocabulary)
    chat = Chat(session, text, ends, max_tokens, raw, sampler, drafter, settings, positions)
    if prompt is None:
        _converse(chat)
    else:
        _answer(chat, prompt)


def _drafter(
    draft: str,
    model: Path,
    device: devices.Device,
    threads: int | None,
    text: Tokenizer,
    is_shared: bool,
) -> drafts.Drafter:
    """If the tokenizer `is_shared`, as with --tokenizer, a draft model needs none of its own."""
    if draft == "lookup":
        return drafts.Lookup()
    if draft == "markov":
        return MarkovHead(model.parent, device.id, turn_taking_options(threads))
    source = source_to_run(draft)
    first = source if isinstance(source, Path) else store.fused(source, watcher=SHOWN)
    folder = companions_folder(first)
    has_own = (folder / "tokenizer.json").is_file()
    if not (text.has_tokens_of(Tokenizer(folder)) if has_own else is_shared):
        raise Error(
            f"{folder}: a draft model needs a tokenizer.json with the model's own tokens, "
            "or none and --tokenizer"
        )
    path = store.fused(first, watcher=SHOWN)
    with progress("Loading the draft model"):
        options = turn_taking_options(threads)
        return drafts.DraftModel(api.session(path, device.id, options, samples=True))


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
