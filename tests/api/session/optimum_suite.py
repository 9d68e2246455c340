"""kvfuse.optimum against optimum's own class on the original export. test_optimum.py runs this."""

import copy
import functools
import shutil

import optimum.onnxruntime
import pytest
import torch
import transformers

import kvfuse
import kvfuse.optimum
from fixtures.exports import checkpoint, export
from fixtures.families import LONGROPE_SWITCH
from kvfuse.optimum import InPlaceCache, ORTModelForCausalLM
from tests.support.api import stock
from tests.support.api.manual import blocks

PROMPT = {"input_ids": torch.tensor([[1, 40, 41, 42, 40, 41]])}
PADDED = {"input_ids": torch.tensor([[1, 40, 41, 42, 43], [0, 0, 0, 1, 77]])}
PADDED["attention_mask"] = PADDED["input_ids"].sign()


def plain(folder):
    model = optimum.onnxruntime.ORTModelForCausalLM.from_pretrained(folder)
    model.embed_size_per_head = model.config.head_dim  # optimum does not read a Llama's
    return model


@pytest.fixture(scope="module")
def theirs():
    return plain(export("optimum"))


@pytest.fixture(scope="module")
def ours(rewritten):
    @functools.cache
    def load(device="cpu", exporter="optimum"):
        shutil.copy(checkpoint() / "config.json", rewritten(exporter))  # genai writes none
        return ORTModelForCausalLM.from_pretrained(rewritten(exporter), device=device)

    return load


def generate(model, inputs=PROMPT, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 10, "pad_token_id": 0} | options
    return model.generate(**inputs, **options).tolist()


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (PROMPT, {}),
        (PADDED, {}),
        (PADDED, {"do_sample": True, "temperature": 2.0, "num_return_sequences": 2}),
        (PADDED, {"num_beams": 3, "num_return_sequences": 2}),
    ],
    ids=["greedy", "padded", "sampling", "beams"],
)
def test_it_generates_what_optimum_does(ours, theirs, device, inputs, options):
    assert generate(ours(device), inputs, **options) == generate(theirs, inputs, **options)


def test_plain_optimum_takes_a_rewritten_export(rewritten, theirs):
    assert generate(plain(rewritten()), PADDED, num_beams=2) == generate(
        theirs, PADDED, num_beams=2
    )


def test_a_left_padded_batch_on_a_gqa_export(ours, theirs):
    assert generate(ours(exporter="genai-fp32"), PADDED) == generate(theirs, PADDED)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"use_cache": False}])
def test_other_ways_to_the_greedy_tokens(ours, theirs, options):
    assert generate(ours(), **options) == generate(theirs)


def test_the_last_logits_and_a_cache_that_grows(ours, theirs, monkeypatch):
    monkeypatch.setattr(kvfuse.optimum, "_SPARE_SLOTS", 0)
    assert generate(ours(), PADDED, num_beams=2) == generate(theirs, PADDED, num_beams=2)
    expected = theirs(**PROMPT, attention_mask=torch.ones(1, 6, dtype=int)).logits.numpy()
    stock.assert_close(ours()(PROMPT["input_ids"].numpy()).logits, expected)
    stock.assert_close(ours()(**PROMPT, logits_to_keep=3).logits.numpy(), expected[:, -3:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_cache_is_its_own(ours, duplicate):
    cache = ours()(**PROMPT).past_key_values
    twin, token = duplicate(cache), torch.tensor([[9]])
    expected = ours()(token, past_key_values=cache).logits.numpy()
    stock.assert_close(ours()(token, past_key_values=twin).logits.numpy(), expected)


def test_a_resumed_conversation(ours, theirs, device):
    first = ours(device).generate(**PADDED, max_new_tokens=4, return_dict_in_generate=True)
    cache, saved = first.past_key_values, copy.deepcopy(first.past_key_values)

    def check(ids, turn, cache):
        ids = torch.hstack([ids, torch.tensor(turn)])
        inputs = {"input_ids": ids, "attention_mask": ids.sign()}
        assert generate(ours(device), inputs, past_key_values=cache) == generate(theirs, inputs)
        assert cache.get_seq_length() == ids.shape[1] + 9

    check(first.sequences, [[0, 0, 9], [5, 6, 7]], cache)
    check(first.sequences, [[8], [9]], saved)
    cache.crop(4)
    check(first.sequences[:, :4], [[20, 21], [22, 23]], cache)


def test_streaming_and_a_pipeline(ours, theirs, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(), padding_side="left")
    tokenizer.pad_token_id = 0
    results = []
    for model in (ours(), theirs):
        pipeline = transformers.pipeline(
            "text-generation", model, tokenizer=tokenizer, device="cpu"
        )
        texts = pipeline(["One prompt", "Two"], batch_size=2, max_new_tokens=8, do_sample=False)
        generate(model, streamer=transformers.TextStreamer(tokenizer))
        results.append((texts, capsys.readouterr().out))
    assert results[0] == results[1]
    assert results[0][1].strip()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(checkpoint(), pad_token="<unk>")


def test_stop_strings(ours, theirs, tokenizer):
    whole = generate(theirs)[0]
    options = {"stop_strings": [tokenizer.decode(whole[8:10])], "tokenizer": tokenizer}
    assert generate(ours(), **options) == generate(theirs, **options) == [whole[:10]]

    def piped(model, **more):
        pipeline = transformers.pipeline(
            "text-generation", model, tokenizer=tokenizer, device="cpu"
        )
        (result,) = pipeline("One", max_new_tokens=8, do_sample=False, **more)
        return result["generated_text"]

    options["stop_strings"] = piped(theirs)[5]
    assert piped(ours(), **options) == piped(theirs, **options) != piped(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[40]]},
        {"guidance_scale": 1.5},
        {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor([[1, 9, 9]])},
        {"cache_implementation": "dynamic"},
        {"cache_implementation": "static"},
        {"output_scores": True, "output_logits": True, "max_time": 1e3, "synced_gpus": False},
        {"output_attentions": True, "output_hidden_states": True},
        {"position_ids": None, "inputs_embeds": None},
        {"num_beams": 2, "length_penalty": 2.0, "stop_strings": "a"},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5, 6, 7]},
    ],
    ids="-".join,
)
@pytest.mark.filterwarnings("ignore:an ONNX decoder has nothing")
def test_other_arguments_that_optimum_takes(ours, theirs, tokenizer, options):
    expected = generate(theirs, tokenizer=tokenizer, **options)
    assert generate(ours(), tokenizer=tokenizer, **options) == expected


def test_what_a_tokenizer_adds(ours, theirs):
    inputs = PROMPT | {"token_type_ids": torch.zeros(1, 6, dtype=int)}
    inputs["attention_mask"] = torch.ones(1, 6, dtype=int)
    stock.assert_close(ours()(**inputs).logits.numpy(), theirs(**inputs).logits.numpy())
    with pytest.raises(kvfuse.Error, match="cannot honour token_type_ids"):
        ours()(**PROMPT, token_type_ids=inputs["attention_mask"])


def test_longrope_over_its_switch(rewritten):
    model = "optimum", "phi3-longrope"
    ours = ORTModelForCausalLM.from_pretrained(rewritten(*model), device="cpu")
    prompt = list(range(3, LONGROPE_SWITCH))
    tokens = generate(ours, {"input_ids": torch.tensor([prompt])}, eos_token_id=None)
    assert tokens == [prompt + stock.greedy(prompt, 10, *model)]


def test_exporting_and_saving(theirs, tmp_path, store_root):
    model = ORTModelForCausalLM.from_pretrained(checkpoint(), export=True, device="cpu")
    assert generate(model) == generate(theirs)
    model.save_pretrained(tmp_path / "saved")
    assert kvfuse.inspect(tmp_path / "saved").is_rewritten
    again = ORTModelForCausalLM.from_pretrained(tmp_path / "saved", device="cpu")
    assert generate(again) == generate(theirs)
    assert not (store_root / "models").exists()


@pytest.mark.parametrize("family", ["lfm2", "mistral"])
def test_layers_that_forget(family, store_root):
    model = ORTModelForCausalLM.from_pretrained(checkpoint(family), device="cpu")
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))
    long = {"max_new_tokens": 80, "min_new_tokens": 80}
    assert generate(model, PADDED, **long) == generate(reference, PADDED, **long)
    # transformers 4 cannot reorder its own cache of LFM2.
    expected = generate(reference, num_beams=3, use_cache=False, **long)
    assert generate(model, num_beams=3, **long) == expected
    assert generate(model, prompt_lookup_num_tokens=3) == generate(reference)


def test_a_checkpoint_is_built(theirs, tmp_path, store_root):
    model = ORTModelForCausalLM.from_pretrained(checkpoint(), device="cpu")
    assert generate(model) == generate(theirs)
    assert len(list((store_root / "models").iterdir())) == 1
    model.save_pretrained(tmp_path / "saved")
    again = ORTModelForCausalLM.from_pretrained(tmp_path / "saved", device="cpu")
    assert generate(again) == generate(theirs)


@pytest.mark.usefixtures("store_root")
@pytest.mark.parametrize(
    ("options", "size"),
    [({"dtype": torch.float16}, 512), ({"dtype": torch.bfloat16}, 512), ({"kv_cache": "fp8"}, 256)],
)
def test_an_original_is_rewritten_as_asked(options, size):
    model = ORTModelForCausalLM.from_pretrained(
        export("optimum"), provider="CPUExecutionProvider", **options
    )
    assert model.providers == ["CPUExecutionProvider"]
    assert kvfuse.KVCache(model.session).bytes_per_token == size
    expected = kvfuse.KVCache(model.session).step(PROMPT["input_ids"])
    assert torch.equal(model(**PROMPT).logits, expected)


@pytest.mark.usefixtures("store_root")
def test_the_limit_on_an_fp8_caches_damage():
    with pytest.raises(kvfuse.Error, match="changes this model too much"):
        ORTModelForCausalLM.from_pretrained(export("optimum"), kv_cache="fp8", max_kl=0)


def test_what_it_cannot_honour_is_refused(ours, rewritten):
    model, cache, one = ours(), InPlaceCache(), torch.tensor([[5]])
    model(**PROMPT, past_key_values=cache)
    for options, message in [
        ({"past_key_values": transformers.DynamicCache()}, "must be a kvfuse.optimum.InPlaceCache"),
        ({"position_ids": one}, "position_ids must count"),
        ({"labels": one}, "cannot honour labels"),
        ({"past_key_values": cache, "attention_mask": one}, "attention_mask has the shape"),
        ({"past_key_values": cache, "attention_mask": torch.arange(7)[None].sign()}, "crop it"),
    ]:
        with pytest.raises(kvfuse.Error, match=message):
            model(one, **options)
    with pytest.raises(kvfuse.Error, match="from another model"):
        ours(exporter="genai-fp32")(one, past_key_values=cache)
    assert cache.get_seq_length() == 6
    with pytest.raises(kvfuse.Error, match="pass device="):
        ORTModelForCausalLM.from_pretrained(rewritten(), provider="CUDAExecutionProvider")
    with pytest.raises(TypeError, match="devise"):
        ORTModelForCausalLM.from_pretrained(rewritten(), devise="cpu")
    with pytest.warns(UserWarning, match="keeps the device"):
        model.to("cuda")


@pytest.mark.usefixtures("workspace", "store_root")
def test_the_page(capsys):
    exec("\n".join(blocks("optimum.md", "python")), {})
    assert capsys.readouterr().out.strip()
