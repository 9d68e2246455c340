"""Turns a prompt or a conversation, with its options, into what the engine is asked."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np

from ..format.errors import Error
from .answers import Question
from .engine import Engine
from .replies.grammars import answer_grammar
from .replies.parsers import parser_for
from .replies.syntax import Syntax
from .requests import Request
from .sampling import SamplingSettings
from .text.messages import read_messages, read_tools
from .text.tokenizer import TooLong

Message = Mapping[str, Any]
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Options:
    sampling: SamplingSettings
    max_tokens: int | None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        _check_flag("ignore_eos", self.ignore_eos)


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_flag("parallel_tool_calls", self.parallel_tool_calls)


class Questions:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._text = engine, engine.text

    def of_prompt(self, prompt: str | Sequence[int], options: Options) -> Question:
        most, is_list = self._engine.positions, isinstance(prompt, list | tuple | np.ndarray)
        if isinstance(prompt, str):
            tokens = self._text.encode(prompt, chat=False, most=most)
        elif is_list and len(prompt) > most:
            raise TooLong(f"the prompt has {len(prompt)} tokens; the model's maximum is {most}")
        elif is_list and {*map(type, prompt)} == {int}:  # as below, in a fifth of the time
            tokens = list(prompt)
        elif is_list and all(map(is_token, prompt)):
            tokens = list(map(int, prompt))
        else:
            raise Error("a prompt must be a string or a list of token ids")
        return Question(_request(tokens, options))

    def of_chat(self, messages: Sequence[Message], options: Options, chat: ChatOptions) -> Question:
        syntax, tools = self._syntax, read_tools(chat.tools)
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        mode, allowed = _choice(chat.tool_choice, functions)
        if mode == "none":
            tools = []
        elif tools and not syntax.calls:
            raise Error("this model takes no tools, or calls them in a form that is not known")
        if tools and options.sampling.grammar is not None:
            raise Error("a grammar holds the whole answer, so it cannot be given with tools")
        if not isinstance(arguments := chat.template_arguments, Mapping):
            raise Error("the template arguments must be a mapping of names to values")
        longest = self._engine.positions
        prompt = self._text.encode_chat(read_messages(messages), tools, arguments, longest)

        schemas = {name: functions[name].get("parameters", _NO_PARAMETERS) for name in allowed}
        sampling, must_call = options.sampling, mode == "required"
        is_strict = any(functions[name].get("strict") for name in allowed)
        is_narrowed = 0 < len(allowed) < len(functions)
        if sampling.json_schema is not None or must_call or is_strict or is_narrowed:
            grammar = answer_grammar(
                syntax, prompt, sampling.json_schema, schemas, must_call, chat.parallel_tool_calls
            )
            sampling = replace(sampling, json_schema=None, grammar=grammar)
        request = _request(prompt, replace(options, sampling=sampling))
        request = replace(request, markers=syntax.markers)
        if not options.ignore_eos:
            ends = self._engine.end_tokens | self._text.turn_ends | syntax.turn_ends
            request = replace(request, end_tokens=ends)
        is_named = isinstance(chat.tool_choice, Mapping) and "function" in chat.tool_choice
        only_one = is_named or not chat.parallel_tool_calls
        return Question(request, partial(parser_for, syntax, prompt, schemas), only_one)

    @cached_property
    def _syntax(self) -> Syntax:
        return Syntax(self._text)


def is_token(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise Error(f"{name} must be True or False, not {reprlib.repr(value)}")


def _request(prompt: list[int], options: Options) -> Request:
    sampling = options.sampling
    if options.ignore_eos and (sampling.grammar or sampling.json_schema is not None):
        raise Error("with ignore_eos, an answer cannot be held to a schema or grammar")
    stop = [options.stop] if isinstance(options.stop, str) else options.stop or ()
    if not isinstance(stop, list | tuple):
        raise Error("stop must be a string, or a list of strings")
    return Request(
        prompt,
        max_tokens=options.max_tokens,
        sampling=sampling,
        stop=stop,
        end_tokens=() if options.ignore_eos else None,
        prompt_logprobs=options.prompt_logprobs,
    )


def _choice(choice: Any, names: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The mode, and the tools that may be called."""
    try:
        if isinstance(choice, str):
            mode, allowed = choice, [] if choice == "none" else list(names)
        elif choice["type"] == "allowed_tools":
            mode, tools = (choice["allowed_tools"][key] for key in ("mode", "tools"))
            allowed = [tool["function"]["name"] for tool in tools if mode != "none"]
        else:
            mode, allowed = "required", [choice["function"]["name"]]
        unknown = [name for name in allowed if name not in names]
    except (TypeError, KeyError):
        mode = None
    if mode not in _MODES:
        raise Error(f"tool_choice must be {', '.join(_MODES)}, a function or allowed_tools")
    if unknown:
        raise Error(f"tool_choice names {json.dumps(unknown[0])}, which is not among the tools")
    if mode == "required" and not allowed:
        raise Error("tool_choice requires a call, but there are no tools")
    return mode if allowed else "none", allowed
