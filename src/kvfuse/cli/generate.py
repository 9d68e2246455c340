"""`kvfuse generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import devices, drafts, inspection, sessions, store, timing
from ..chat import Chat
from ..configs import end_tokens
from ..generation import Generation
from ..graph_passes import Error
from ..markov_head import MarkovHead
from ..sampling import Sampler
from ..terminal import note, progress
from ..text import Tokenizer, companions_folder
from .options import CacheOption, DeviceOption, DtypeOption, MaxKlOption, ModelArgument, source_of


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
    max_kl: MaxKlOption = None,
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
    source, dtype = source_of(model, chosen, dtype)
    configs = companions_folder(source)
    text = Tokenizer(tokenizer or configs)
    if not raw and not text.has_chat_template:
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    text.encode(prompt or "", chat=not raw)  # a broken template shows before a long load
    ends = end_tokens(configs) or text.end_tokens
    drafter = None if draft is None else _drafter(draft, source, chosen, text)
    options = None if draft in (None, "lookup") else timing.turn_taking_options()

    path = store.rewritten(
        source, dtype and dtype.value, progress, kv_cache and kv_cache.value, max_kl
    )
    with progress("Loading the model"):
        session = sessions.session(path, chosen.id, options, samples=True)
    if chosen is devices.CPU:
        note("Device: cpu")
    else:
        summary = inspection.describe_cpu_nodes(sessions.cpu_nodes(session))
        note(f"Device: {chosen.id} ({chosen.name}), {summary}")

    chat = Chat(session, text, ends, max_tokens, raw, sampler, drafter)
    if prompt is None:
        _converse(chat)
    else:
        _answer(chat, prompt)


def _drafter(draft: str, model: Path, device: devices.Device, text: Tokenizer) -> drafts.Drafter:
    if draft == "lookup":
        return drafts.Lookup()
    if draft == "markov":
        return MarkovHead(model.parent, device.id, timing.turn_taking_options())
    source, dtype = source_of(draft, device, None)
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
