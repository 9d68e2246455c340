"""Text to tokens and back, from a model folder's own files and without transformers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .configs import read_json
from .graph_passes import Error

_CONTEXT_TOKENS = 8  # a token's spelling can depend on those before it
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """The tokenizer, chat template and end tokens that `folder` holds."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise Error(f"{folder} holds no tokenizer.json; name its folder with --tokenizer")
        text = _read_text(file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises the base class
            raise Error(f"{file}: not a tokenizer ({error})") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in (read_json(folder / "special_tokens_map.json") | config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._template = _chat_template(folder, config)
        self.end_tokens = configured_end_tokens(folder)
        end = self._tokenizer.token_to_id(str(self._special_tokens.get("eos_token") or ""))
        if end is not None:
            self.end_tokens.add(end)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Whether each id that both have stands for the same text."""
        ours, theirs = (
            {index: token for token, index in each._tokenizer.get_vocab().items()}
            for each in (self, other)
        )
        return all(ours[index] == theirs[index] for index in ours.keys() & theirs.keys())

    def encode(self, prompt: str, chat: bool, earlier: Sequence[str] = ()) -> list[int]:
        """The tokens of `prompt`, as a user's turn if `chat` and otherwise as it is.

        `earlier` holds the turns before it: the user's and the model's, alternately.
        """
        turns = [*earlier, prompt]
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise Error("the prompt is not valid UTF-8") from error
        # A template spells out the special tokens itself.
        text = self._render(turns) if chat else "".join(turns)
        return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)

    def stream(self, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """The text of `tokens` as they come, never cut inside a character."""
        shown = prompt[-_CONTEXT_TOKENS:]
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            text = self._continuation(shown, waiting)
            if text and not text.endswith(_UNFINISHED):
                yield text
                shown, waiting = waiting, []
        if text := self._continuation(shown, waiting):
            yield text

    def _continuation(self, shown: list[int], new: list[int]) -> str:
        # Decoding from the middle of a character could garble what follows it.
        while (before := self._tokenizer.decode(shown)).startswith(_UNFINISHED):
            shown = shown[1:]
        return str(self._tokenizer.decode(shown + new)[len(before) :])

    def _render(self, turns: list[str]) -> str:
        roles = cycle(("user", "assistant"))
        # The template comes with the model, so it runs sandboxed, set up as in transformers.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        try:
            return environment.from_string(self._template or "").render(
                self._special_tokens,
                messages=[{"role": next(roles), "content": turn} for turn in turns],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
                strftime_now=datetime.now().strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise Error(f"the chat template failed ({error}); --raw does without it") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def companions_folder(model: Path) -> Path:
    """Where the configs of an ONNX file are. Hugging Face repositories keep it in onnx/."""
    folder = model.absolute().parent
    is_nested = folder.name == "onnx" and not (folder / "tokenizer.json").exists()
    return folder.parent if is_nested else model.parent


def configured_end_tokens(folder: Path) -> set[int]:
    """Every end token that the model's configs in `folder` name."""
    tokens: set[int] = set()
    for name in ("generation_config.json", "genai_config.json", "config.json"):
        config = read_json(folder / name)
        section = config["model"] if isinstance(config.get("model"), dict) else config
        entry = section.get("eos_token_id")
        for token in entry if isinstance(entry, list) else [] if entry is None else [entry]:
            if not isinstance(token, int):
                raise Error(f"{folder / name}: eos_token_id must hold integers, not {token!r}")
            tokens.add(token)
    return tokens


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return _read_text(file) or None
    template = config.get("chat_template")
    if isinstance(template, list):
        named = [entry for entry in template if isinstance(entry, dict)]
        template = next((e.get("template") for e in named if e.get("name") == "default"), template)
    if template and not isinstance(template, str):
        raise Error(f"{folder / 'tokenizer_config.json'}: chat_template has no default template")
    return template or None


def _read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: not UTF-8; save it again in that encoding") from error


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
