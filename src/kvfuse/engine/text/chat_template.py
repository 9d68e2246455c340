"""Finding and rendering a tokenizer's chat template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...format.errors import Error
from ..settings.configs import Json, read_json, read_text
from . import template_inputs

PROBE = "kvfuse_probe"
PROBE_ARGUMENTS = {"text": "some text", "number": 7}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": f"{PROBE}_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "A text."},
                "number": {"type": "integer", "description": "A number."},
            },
        },
    },
}
_OPTIONAL = {"description": "", "parameters": {"type": "object", "properties": {}}}
_STAND_INS = "kvfuse stand-ins"  # no template can spell this variable
_OURS = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")
_Shape = tuple[tuple[str, int], ...]  # each message's role, and how many calls it has


def find(folder: Path, name: str = "default") -> str | None:
    """That template, from the file that transformers prefers. The last is a processor's."""
    files = [folder / f"additional_chat_templates/{name}.jinja"]
    for file in files + [folder / "chat_template.jinja"] * (name == "default"):
        if file.is_file():
            return read_text(file) or None
    for file in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if not (template := read_json(file).get("chat_template")):
            continue
        if isinstance(template, list):
            entries = [entry for entry in template if isinstance(entry, dict)]
            template = {str(entry.get("name")): entry.get("template") for entry in entries}
        template = (template if isinstance(template, dict) else {"default": template}).get(name)
        if isinstance(template, str):
            return template or None
        if name == "default":
            raise Error(f"{file}: chat_template has no default template")
    return None


class ChatTemplate:
    """It comes with the model, so it runs sandboxed, set up as in transformers.

    Templates differ in what they take, and pass over the rest. So each is tried on made-up turns.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens
        self._left_out = lru_cache(256)(self._find_left_out)

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        arguments: Mapping[str, Any],
        stand_ins: Mapping[str, str],
    ) -> str:
        """`messages` and `tools` are as messages.py reads them, but for the `stand_ins` in them."""
        if unknown := sorted(arguments.keys() - self.arguments):
            raise Error(f"the chat template takes no argument {unknown[0]!r}")
        given, messages = len(messages), list(self._adapted(self._with_one_system(messages)))
        if tools and self._takes_only_whole_tools:
            tools = [tool | {"function": _OPTIONAL | tool["function"]} for tool in tools]
        try:
            text = self._run(messages, tools, {**arguments, _STAND_INS: stand_ins})
        except Exception as error:  # a template is a program, and can raise anything
            raise _failure(error) from error
        shape = tuple((each["role"], len(each.get("tool_calls", ()))) for each in messages)
        if left_out := self._left_out(shape, bool(tools), given - len(messages)):
            raise Error(f"the chat template would leave out {left_out}")
        return text

    @cached_property
    def arguments(self) -> set[str]:
        """The variables that it reads, and a caller may set."""
        try:
            read = template_inputs.inputs(_ENVIRONMENT.parse(self.source))
        except Exception as error:
            raise _failure(error) from error
        return read - {*_OURS, *self._special_tokens}

    @cached_property
    def shown_call(self) -> str:
        """Its text for a conversation that ends with a call of PROBE with PROBE_ARGUMENTS."""
        messages = [_turn("user"), _turn("assistant", "", PROBE)]
        return self._try(list(self._adapted(messages)), [_PROBE_TOOL], add_generation_prompt=False)

    def _with_one_system(self, messages: Sequence[Json]) -> Sequence[Json]:
        """Clients start with several system messages, of which many templates take only one."""
        first = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
        if len(first) < 2 or self._takes_two_systems:
            return messages
        content = "\n\n".join(message["content"] for message in first)
        return [first[0] | {"content": content}, *messages[len(first) :]]

    @cached_property
    def _takes_two_systems(self) -> bool:
        turns = [_turn("system", PROBE), _turn("system", PROBE), _turn("user")]
        return self._try(list(self._adapted(turns))).count(PROBE) > 1

    def _adapted(self, messages: Sequence[Json]) -> Iterator[Json]:
        for message in map(dict, messages):
            if message["role"] == "developer":  # OpenAI's newer name for it
                message["role"] = "system"
            if self._takes_only_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "tool_calls" in message and self._takes_only_spelled_arguments:
                message["tool_calls"] = [_spelled(c) for c in message["tool_calls"]]
            yield message

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some multimodal models' templates pass over a string."""
        plain, parts = (_turn("user", c) for c in (PROBE, [{"type": "text", "text": PROBE}]))
        return PROBE not in self._try([plain]) and PROBE in self._try([parts])

    @cached_property
    def _takes_only_spelled_arguments(self) -> bool:
        """DeepSeek's joins a call's arguments to a string."""
        plain = _turn("assistant", "", PROBE)
        spelled = plain | {"tool_calls": [_spelled(plain["tool_calls"][0])]}
        shown = (PROBE in self._try([_turn("user"), turn]) for turn in (plain, spelled))
        return tuple(shown) == (False, True)

    @cached_property
    def _takes_only_whole_tools(self) -> bool:
        """gpt-oss's fails on a tool with no description."""
        return not self._try([_turn("user")], [{"type": "function", "function": {"name": PROBE}}])

    def _find_left_out(self, shape: _Shape, has_tools: bool, joined: int) -> str | None:
        messages, wanted = [], {f"{PROBE}_tool": "the tools"} if has_tools else {}
        for index, (role, count) in enumerate(shape, joined):
            content, calls = f"{PROBE}{index}_", [f"{PROBE}{index}c{n}_" for n in range(count)]
            messages.append(_turn(role, content, *calls))
            wanted |= dict.fromkeys(calls, f"a tool call of messages[{index}]")
            if role in ("system", "tool"):
                wanted[content] = f"messages[{index}], a {role} message"
        text = self._try(list(self._adapted(messages)), [_PROBE_TOOL] * has_tools) if wanted else ""
        shown = set(re.findall(rf"{PROBE}(?:_tool|[\dc]+_)", text))
        return next((what for mark, what in wanted.items() if text and mark not in shown), None)

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), **arguments: Any) -> str:
        try:
            return self._run(messages, tools, arguments)
        except Exception:  # then the real turns say what is wrong
            return ""

    def _run(self, messages: Sequence[Json], tools: Sequence[Json], arguments: Json) -> str:
        ours = {"tools": tools or None, "documents": None, "add_generation_prompt": True}
        return self._compiled.render(
            {**self._special_tokens, **ours, **arguments},
            messages=messages,
            raise_exception=_raise_exception,
            strftime_now=datetime.now().strftime,
        )

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _ENVIRONMENT.from_string(self.source)


def _turn(role: str, content: Any = "Hello", *calls: str) -> Json:
    turn, call_id = {"role": role, "content": content}, "123456789"  # Mistral's wants nine signs
    functions = [{"name": name, "arguments": PROBE_ARGUMENTS} for name in calls]
    if functions:
        turn["tool_calls"] = [{"id": call_id, "type": "function", "function": f} for f in functions]
    return turn | ({"tool_call_id": call_id, "name": "tool"} if role == "tool" else {})


def _spelled(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _failure(error: Exception) -> Error:
    return Error(f"the chat template failed ({error}); a raw prompt (--raw) does without it")


@jinja2.pass_context
def _to_json(context: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    for start, stand_in in context.get(_STAND_INS, {}).items():  # as what they stand for
        if (spelling := json.dumps(start[0], ensure_ascii=ensure_ascii)[1:-1]) != start[0]:
            text = text.replace(json.dumps(stand_in, ensure_ascii=ensure_ascii)[1:-1], spelling)
        elif ensure_ascii:
            text = text.replace(json.dumps(stand_in)[1:-1], stand_in)
    return text


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
