"""`kvfuse.LLM`, against stock ONNX Runtime and transformers."""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import kvfuse
from fixtures.exports import checkpoint
from kvfuse.engine import grammar
from kvfuse.engine.text.tokenizer import Tokenizer
from kvfuse.session import free_memory
from tests.support.api import scripted, stock
from tests.support.api.replies import ANSWERS, OSLO, REPLY, THOUGHT
from tests.support.api.templates import WEATHER

PROMPTS = ["One prompt", "Two", "A third, which is longer"]
SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["blue", "grey"]}, "is_wet": {"type": "boolean"}},
    "required": ["sky", "is_wet"],
    "additionalProperties": False,
}
LOOK, WAIT = (
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("look", "wait")
)
NO_OBJECT = {"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}
FAMILIES = [
    *[("qwen3", tags) for tags in ("special", "added", "text")],
    *[("qwen3_5_think", tags) for tags in ("added", "text")],
    ("deepseekv4_1_flash", "added"),
    *[(name, "special") for name in ("gptoss", "gemma4", "llama3_1", "lfm2_v2")],
    ("mistral_medium_3_5", "special"),
]


@pytest.fixture(scope="module")
def llm(rewritten):
    with kvfuse.LLM(rewritten(), "cpu", threads=1, rows=4) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(checkpoint())


def idle(llm):
    for _ in range(3000):
        if not (counters := llm.engine.counters()).running + counters.waiting:
            return counters
        time.sleep(0.01)
    raise AssertionError(counters)


def test_a_draft_model_leaves_the_pool_half_its_memory(rewritten, monkeypatch):
    monkeypatch.setattr(free_memory, "on_host", lambda: 2**20)

    def pool_tokens(draft):
        with kvfuse.LLM(rewritten(), "cpu", threads=1, draft=draft) as opened:
            return opened.engine.counters().cache_tokens

    assert pool_tokens(None) == pool_tokens("lookup") == 2 * pool_tokens(rewritten())


def test_one_prompt_and_many(llm, tokenizer):
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    expected = [stock.greedy(prompt, 6) for prompt in prompts]
    results = llm.generate(PROMPTS, max_tokens=6)
    assert [result.token_ids for result in results] == expected
    assert list(map(str, results)) == tokenizer.decode(expected, skip_special_tokens=True)
    assert [result.token_ids for result in llm.generate(prompts, max_tokens=6)] == expected
    one = llm.generate(prompts[0], max_tokens=6)
    assert (one.text, one.finish_reason) == (results[0].text, "length")
    assert (one.usage.prompt_tokens, one.usage.answer_tokens) == (len(prompts[0]), 6)
    assert llm.generate([]) == []


def test_a_stream_has_the_same_text(llm):
    settings = {"max_tokens": 30, "temperature": 1, "seed": 3, "logprobs": 1}
    pieces = list(llm.generate(PROMPTS, stream=True, **settings))
    for index, whole in enumerate(llm.generate(PROMPTS, **settings)):
        own = [piece for piece in pieces if piece.index == index]
        joined = kvfuse.Result.join(own)
        assert (joined.text, joined.token_ids) == (whole.text, whole.token_ids)
        assert [each.token for each in joined.logprobs] == whole.token_ids
        assert [bool(piece.finish_reason) for piece in own] == [False] * (len(own) - 1) + [True]


def test_a_prompt_that_waits_for_a_row_holds_up_no_other(tmp_path):
    with kvfuse.LLM(scripted.folder_of(tmp_path, "qwen3"), "cpu", threads=1, rows=1) as llm:
        stream = llm.generate(["a", "b"], stream=True, max_tokens=None, ignore_eos=True)
        assert [next(stream).index for _ in range(3)] == [0] * 3


def test_chat(llm, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = stock.greedy(prompt, 6)
    assert llm.chat(messages, max_tokens=6).token_ids == expected
    assert llm.chat("Hi", system="Be brief.", max_tokens=6).token_ids == expected
    both = llm.chat([messages[1:], "Hi"], system="Be brief.", max_tokens=6)
    assert [result.token_ids for result in both] == [expected] * 2
    again = llm.chat([*messages, both[0].message, messages[1]], max_tokens=1)
    assert again.usage.cached_tokens >= len(prompt) - 16


def test_score_is_transformers_loss(llm, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    for text, score in zip(PROMPTS, llm.score(PROMPTS, logprobs=2), strict=True):
        ids = torch.tensor([tokenizer.encode(text)])
        with torch.no_grad():
            output = model(ids, labels=ids)
        assert score.token_ids == ids[0].tolist()
        assert score.perplexity == pytest.approx(output.loss.exp().item(), rel=1e-4)
        top = [[token for token, _ in each.top] for each in score.logprobs]
        assert top == output.logits[0, :-1].topk(2).indices.tolist()
    assert llm.score("a").logprob == 0


def test_a_score_with_no_alternatives_is_still_a_score(llm):
    assert llm.score("Some text", logprobs=None).logprob == llm.score("Some text").logprob < 0


def test_prompts_with_one_schema_compile_it_once_and_follow_it_apart(chat_model, monkeypatch):
    llm, compiled, compile = chat_model("qwen3"), [], grammar._on_a_deep_stack
    monkeypatch.setattr(grammar, "_on_a_deep_stack", lambda f: compiled.append(f) or compile(f))
    answers = llm.generate(PROMPTS, json_schema=SCHEMA | {"title": "New"}, temperature=1)
    assert [json.loads(answer.text).keys() for answer in answers] == [{"sky", "is_wet"}] * 3
    assert len(compiled) == 1


def test_a_grammar_holds_an_answer_and_is_not_dropped_for_tools(chat_model):
    llm, lark = chat_model("qwen3"), 'start: "yes" | "no"'
    for answer in llm.generate("a", grammar=lark), llm.chat("a", grammar=lark):
        assert (answer.text, answer.finish_reason) in [("yes", "stop"), ("no", "stop")]
    with pytest.raises(kvfuse.Error, match="cannot be given with tools"):
        llm.chat("a", grammar=lark, tools=[LOOK], tool_choice="required")


def test_a_suppressed_token_gives_way_to_the_next_likeliest(llm):
    settings = {"max_tokens": 1, "ignore_eos": True}
    (first, _), (second, _) = llm.generate("a", logprobs=2, **settings).logprobs[0].top
    assert llm.generate("a", suppress_tokens=[first], **settings).token_ids == [second]


def test_threads_get_what_they_would_alone(llm):
    def ask(seed):
        settings = {"max_tokens": 12, "temperature": 1, "seed": seed}
        return "".join(map(str, llm.chat(f"Prompt {seed}", stream=True, **settings)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


@pytest.mark.parametrize("way", ["close", "drop"])
def test_a_stream_that_is_left_is_cancelled(chat_model, way):
    llm = chat_model("qwen3")
    before = idle(llm).cancelled
    stream = llm.generate(PROMPTS, stream=True, max_tokens=None, ignore_eos=True)
    next(stream)
    if way == "close":
        stream.close()
    else:
        del stream
        gc.collect()
    assert (idle(llm).cancelled - before, idle(llm).cache_tokens_used) == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", ""]), "prompt is empty"),
        (lambda llm: llm.generate("a" * 600), "600 tokens"),
        (lambda llm: llm.generate([[1, 2], [999]]), "outside the vocabulary"),
        (lambda llm: llm.generate([1.5]), "string or a list of token ids"),
        (lambda llm: llm.generate(b"a"), "not bytes"),
        (lambda llm: llm.generate("a", max_new_tokens=3), "no setting 'max_new_tokens'"),
        (lambda llm: llm.generate("a", temperature=-1), "temperature"),
        (lambda llm: llm.generate("a", top_p=0.9), "need a temperature"),
        (lambda llm: llm.generate("a", ignore_eos="no"), "True or False"),
        (lambda llm: llm.chat("a", parallel_tool_calls="no"), "True or False"),
        (lambda llm: llm.chat("a", tools=[NO_OBJECT]), "schema of an object"),
        (lambda llm: llm.chat("a", template_arguments={"message": 1}), "no argument 'message'"),
        (lambda llm: llm.generate("a", stop=3), "stop must be"),
        (lambda llm: llm.generate("a", json_schema={}, ignore_eos=True), "ignore_eos"),
        (lambda llm: llm.chat("a", tools=[WEATHER]), "takes no tools"),
        (lambda llm: llm.chat("a", tool_choice="required"), "there are no tools"),
        (lambda llm: llm.chat("a", tool_choice="any"), "tool_choice must be"),
        (lambda llm: llm.chat("a", template_arguments={"b": 1}), "no argument 'b'"),
    ],
)
def test_a_bad_call_starts_nothing(llm, call, message):
    before = llm.engine.counters().requests
    with pytest.raises(kvfuse.Error, match=message):
        call(llm)
    assert llm.engine.counters().requests == before


@pytest.mark.parametrize("case", ["qwen3 calls", "qwen3.5", "gpt-oss call", "gemma4", "mistral"])
def test_an_answer_comes_apart_and_goes_back_into_the_conversation(chat_model, monkeypatch, case):
    name, answer, reasoning, text, calls = ANSWERS[case]
    llm, messages = chat_model(name), [{"role": "user", "content": "Hi"}]
    scripted.make_say(monkeypatch, llm.engine.text, answer)
    result = llm.chat(messages, tools=[WEATHER])
    assert (result.reasoning, result.text, result.tool_calls) == (reasoning, text, calls)
    assert result.finish_reason == ("tool_calls" if calls else "stop")
    results = [{"role": "tool", "tool_call_id": c.id, "content": "20"} for c in result.tool_calls]
    following = [*messages, result.message, *(results or messages)]
    again = kvfuse.Result.join(llm.chat(following, tools=[WEATHER], stream=True))
    assert again.usage.prompt_tokens > result.usage.prompt_tokens


def test_one_call_at_most(chat_model, monkeypatch):
    llm = chat_model("qwen3")
    scripted.make_say(monkeypatch, llm.engine.text, ANSWERS["qwen3 calls"][1])
    result = llm.chat("Hi", tools=[WEATHER], parallel_tool_calls=False)
    assert (result.tool_calls, result.finish_reason) == ([OSLO], "tool_calls")


def eager(llm):
    """Settings that take every way through a grammar, and soon end free text with a token."""
    vocabulary = llm.engine.text.vocabulary
    favoured = *vocabulary.get_added_tokens_decoder(), vocabulary.token_to_id("{")
    return {"temperature": 25, "logit_bias": dict.fromkeys(favoured, 100), "max_tokens": 1500}


def opened(chat_model, name, tags):
    llm = chat_model(name, tags)
    is_slow = tags == "text"  # random letters never spell the closing tag
    arguments = {"enable_thinking": False} if is_slow else {}
    return llm, eager(llm) | {"template_arguments": arguments}


def fits(value):
    return value.keys() == {"sky", "is_wet"} and value["sky"] in ("blue", "grey")


@pytest.mark.parametrize(("name", "tags"), FAMILIES)
def test_a_schema_holds_the_reply_and_not_the_reasoning(chat_model, name, tags):
    llm, settings = opened(chat_model, name, tags)
    results = llm.chat(["Hi" * count for count in range(8)], json_schema=SCHEMA, seed=0, **settings)
    assert all(fits(json.loads(result.text)) for result in results)
    reasons = tags != "text" and name not in ("llama3_1", "lfm2_v2")
    assert any(result.reasoning for result in results) == reasons


@pytest.mark.parametrize(("name", "tags"), FAMILIES)
def test_a_call_that_is_required(chat_model, name, tags):
    llm, settings = opened(chat_model, name, tags)
    named = {"type": "function", "function": {"name": "wait"}}
    for seed, choice in enumerate(["required", "required", named]):
        result = llm.chat("Hi", tools=[LOOK, WAIT], tool_choice=choice, seed=seed, **settings)
        assert (result.finish_reason, result.text) == ("tool_calls", "")
        assert all(fits(call.arguments) for call in result.tool_calls)
    assert [call.name for call in result.tool_calls] == ["wait"]


@pytest.mark.parametrize(("name", "tags"), [("qwen3", "added"), ("gptoss", "special")])
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_a_strict_tool_may_be_called_or_not(chat_model, name, tags, schema):
    llm, settings = opened(chat_model, name, tags)
    tools = [LOOK | {"function": LOOK["function"] | {"strict": True}}]
    results = llm.chat(
        ["i" * n for n in range(12)], tools=tools, json_schema=schema, seed=0, **settings
    )
    assert {result.finish_reason for result in results} == {"stop", "tool_calls"}
    assert all(fits(call.arguments) for result in results for call in result.tool_calls)


def test_the_command_prints_the_reply_and_notes_the_reasoning(command, tmp_path, monkeypatch):
    folder = scripted.folder_of(tmp_path, "gptoss")
    scripted.make_say(monkeypatch, Tokenizer(folder), ANSWERS["gpt-oss"][1])
    status, out, err = command("generate", folder, "Hi", "--device=cpu")
    assert (status, out) == (0, f"{REPLY}\n")
    assert f"\n{THOUGHT}\n" in err
