"""Finding and rendering a tokenizer's chat template."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...format.errors import Error
from ..settings.configs import read_json, read_text

_PROBE = "kvfuse-probe"


def find(folder: Path) -> str | None:
    """The default template, from the file that transformers prefers. The last is a processor's."""
    for file in (
        folder / "additional_chat_templates/default.jinja",
        folder / "chat_template.jinja",
    ):
        if file.is_file():
            return read_text(file) or None
    for file in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if not (template := read_json(file).get("chat_template")):
            continue
        if isinstance(template, list):
            entries = [entry for entry in template if isinstance(entry, dict)]
            template = {str(entry.get("name")): entry.get("template") for entry in entries}
        if isinstance(template, dict):
            template = template.get("default")
        if not isinstance(template, str):
            raise Error(f"{file}: chat_template has no default template")
        return template or None
    return None


def render(template: str, turns: list[str], special_tokens: dict[str, str]) -> str:
    """`turns` are the user's and the model's, alternately."""
    # The template comes with the model, so it runs sandboxed, set up as in transformers.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)

    def rendered(contents: Iterable[object]) -> str:
        roles = cycle(("user", "assistant"))
        return compiled.render(
            special_tokens,
            messages=[{"role": next(roles), "content": content} for content in contents],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=datetime.now().strftime,
        )

    try:
        compiled = environment.from_string(template)
        # Some multimodal models' templates take only a list of parts, and pass over a string.
        takes_only_parts = not _shows(rendered, _PROBE) and _shows(rendered, _parts(_PROBE))
        return rendered(map(_parts, turns) if takes_only_parts else turns)
    except Exception as error:  # a template is a program, and can raise anything
        raise Error(f"the chat template failed ({error}); --raw does without it") from error


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _shows(rendered: Callable[[list[object]], str], probe: object) -> bool:
    try:
        return _PROBE in rendered([probe])
    except Exception:  # then the real turns say what is wrong
        return False


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
