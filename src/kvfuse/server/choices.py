"""What the two endpoints ask of the engine, and how each spells the results."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ..engine.answers import Question
from ..engine.engine import Engine
from ..engine.questions import Questions
from ..engine.requests import Usage
from ..engine.results import Result
from ..engine.sampling import Logprobs
from ..engine.settings.configs import Json
from ..engine.text.token_bytes import TokenBytes
from ..engine.text.tokenizer import TooLong
from .bodies import Body, ChatBody, CompletionBody
from .errors import Refusal

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Served:
    """A model under its name."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name, self.created = engine, name, int(time.time())
        self.questions, self.tokens = Questions(engine), TokenBytes(engine.text.vocabulary)

    def check_open(self) -> None:
        if not self.engine.is_open:
            raise Refusal("the model has stopped", status=503)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"there is no such model; this server has {self.name!r}"
            raise Refusal(message, "model", 404, "model_not_found")


class Choices(ABC):
    """One request's answers: `n` for each of its prompts."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, served: Served, body: Body, questions: list[Question]) -> None:
        self._tokens, self._n, self.is_streamed = served.tokens, body.n, body.stream
        self.ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "model": served.name}
        self._created = int(time.time())
        for request in (question.request for question in questions):
            length, wanted = len(request.prompt), request.max_tokens
            if length + (1 if wanted is None else wanted) > served.engine.positions:
                raise TooLong(
                    f"the prompt has {length} tokens"
                    + f", and {wanted} more are asked for" * bool(wanted)
                    + f"; the model's maximum context length is {served.engine.positions} tokens"
                )
        self.questions = [_nth(question, n) for question in questions for n in range(body.n)]

    def whole(self, results: Sequence[Result]) -> Json:
        choices = list(map(self._whole_choice, results))
        usages = [result.usage for result in results if result.usage]
        return self._object(self.whole_kind, choices) | {"usage": self._usage(usages)}

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self, piece: Result) -> list[Json]:
        return list(map(self._chunk, self._streamed_choices(piece)))

    def usage_chunk(self, usages: Sequence[Usage]) -> Json:
        return self._object(self.chunk_kind, []) | {"usage": self._usage(usages)}

    @abstractmethod
    def _whole_choice(self, result: Result) -> Json: ...

    @abstractmethod
    def _streamed_choices(self, piece: Result) -> list[Json]: ...

    def _chunk(self, choice: Json) -> Json:
        chunk = self._object(self.chunk_kind, [choice])
        return chunk | {"usage": None} if self.ends_with_usage else chunk

    def _object(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "created": self._created, "choices": choices}

    def _usage(self, usages: Sequence[Usage]) -> Json:
        """A prompt counts once, however many answers it has."""
        prompts, answers = usages[:: self._n], sum(usage.answer_tokens for usage in usages)
        tokens = sum(usage.prompt_tokens for usage in prompts)
        return {
            "prompt_tokens": tokens,
            "completion_tokens": answers,
            "total_tokens": tokens + answers,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }


class ChatChoices(Choices):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, text: bytes) -> None:
        body = ChatBody.read(text)
        served.check_name(body.model)
        chat = body.chat_options(served.engine.text.template(bool(body.tools)).arguments)
        question = served.questions.of_chat(body.messages, body.options(), chat)
        super().__init__(served, body, [question])
        self._has_logprobs, self._calls = body.logprobs, [0] * body.n

    def first_chunks(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._chunk(_choice(index, delta=delta)) for index in range(self._n)]

    def _whole_choice(self, result: Result) -> Json:
        content = result.text or (None if result.tool_calls else "")
        message = result.message | {"content": content, "refusal": None}
        return _choice(result.index, self._logprobs(result), result.finish_reason, message=message)

    def _streamed_choices(self, piece: Result) -> list[Json]:
        delta: Json = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        if piece.text:
            delta["content"] = piece.text
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._calls[piece.index])
            delta["tool_calls"] = [{"index": index} | call.as_json() for index, call in numbered]
            self._calls[piece.index] += len(piece.tool_calls)
        choices = []
        if delta or piece.logprobs:
            choices.append(_choice(piece.index, self._logprobs(piece), delta=delta))
        if piece.finish_reason:
            choices.append(_choice(piece.index, None, piece.finish_reason, delta={}))
        return choices

    def _logprobs(self, result: Result) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            text, spelling = self._tokens.text(token), list(self._tokens.of(token))
            return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": spelling}

        content = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
            for each in result.logprobs
        ]
        return {"content": content, "refusal": None} if self._has_logprobs else None


class CompletionChoices(Choices):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: Served, text: bytes) -> None:
        body = CompletionBody.read(text)
        served.check_name(body.model)
        prompts, options = body.prompts(), body.options()
        questions = [served.questions.of_prompt(prompt, options) for prompt in prompts]
        super().__init__(served, body, questions)
        self._vocabulary = served.engine.text.vocabulary
        self._echoes, self._has_logprobs = body.echo, body.logprobs is not None
        # Here, as chunks are made on the event loop.
        self._prompts = [*map(self._spelled, prompts)] if body.echo or self._has_logprobs else []
        self._offsets: dict[int, int] = {}  # of each answer that has begun: where its text goes on

    def _whole_choice(self, result: Result) -> Json:
        index, text, logprobs = result.index, result.text, None
        if not (self._echoes or self._has_logprobs):
            return _choice(index, None, result.finish_reason, text=text)
        entries: list[Logprobs | None] = []
        tokens, offsets = [], []
        if index not in self._offsets:
            prompt, starts = self._prompts[index // self._n]
            self._offsets[index] = len(prompt)
            if self._echoes:
                text, entries, offsets = prompt + text, [None, *result.prompt_logprobs], [*starts]
                tokens = list(self.questions[index].request.prompt)
        if self._has_logprobs:
            for token in result.token_ids:
                offsets.append(self._offsets[index])
                if token not in self._tokens.special:  # which an answer's text leaves out
                    self._offsets[index] += self._tokens.characters(token)
            entries += result.logprobs
            logprobs = {
                "tokens": list(map(self._tokens.text, tokens + result.token_ids)),
                "token_logprobs": [e and max(e.logprob, _LEAST_LOGPROB) for e in entries],
                "top_logprobs": [each and self._top(each) for each in entries],
                "text_offset": offsets,
            }
        return _choice(index, logprobs, result.finish_reason, text=text)

    def _streamed_choices(self, piece: Result) -> list[Json]:
        choice = self._whole_choice(piece)
        return [choice] if choice["text"] or choice["logprobs"] or piece.finish_reason else []

    def _spelled(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        """Its text, and where each of its tokens starts."""
        if isinstance(prompt, str):
            # A token that the tokenizer adds after the text has no place in it.
            places = self._vocabulary.encode(prompt).offsets
            return prompt, list(accumulate((start for start, _ in places), max))
        starts = accumulate(map(self._tokens.characters, prompt[:-1]), initial=0)
        return b"".join(map(self._tokens.of, prompt)).decode(errors="replace"), list(starts)

    def _top(self, entry: Logprobs) -> dict[str, float]:
        """With the chosen token. Of two tokens that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(self._tokens.text(token), max(logprob, _LEAST_LOGPROB))
        return top


def _choice(
    index: int, logprobs: Json | None = None, finish_reason: str | None = None, **content: object
) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _nth(question: Question, n: int) -> Question:
    """Each answer to a prompt has noise of its own. The first is the seed's."""
    sampling = question.request.sampling
    if not n or sampling.seed is None:
        return question
    sampling = replace(sampling, seed=sampling.seed + (n << 64))
    return replace(question, request=replace(question.request, sampling=sampling))
