"""Perplexity, against the original's logits under stock ONNX Runtime."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import kvfuse
from kvfuse.tools.perplexity import perplexity
from tests.support.api import stock

TEXT = "The quick brown fox jumps over the lazy dog.\nIt barks, and the fox runs away.\n" * 2


def losses_of(ids):
    logits = stock.logits_of(ids[:-1]).astype(float)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("context", [None, 16, 2])
def test_each_token_but_the_first_is_predicted_once(rewritten, text, context):
    tokenizer = Tokenizer.from_file(str(rewritten() / "tokenizer.json"))
    ids = tokenizer.encode(TEXT).ids
    assert ids == tokenizer.encode(TEXT, add_special_tokens=False).ids
    step = (context or len(ids)) - 1
    losses = [losses_of(ids[i : i + step + 1]) for i in range(0, len(ids) - 1, step)]
    result = perplexity(rewritten(), text, "cpu", context)
    assert result.tokens == len(ids) - 1
    assert result.perplexity == pytest.approx(np.exp(np.concatenate(losses).mean()), 1e-4)


def test_a_text_as_windows_saves_it(rewritten, text, tmp_path):
    (tmp_path / "saved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (perplexity(rewritten(), f, "cpu") for f in (text, tmp_path / "saved.txt"))
    assert saved == clean


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (TEXT.encode("utf-16"), {}, "not UTF-8"),
        (b" \n", {}, "holds no text"),
        (TEXT.encode(), {"tokens": 1}, "2 tokens or more"),
        (TEXT.encode(), {"context": 1}, "context must be 2 or more"),
        (TEXT.encode(), {"context": 10**7}, "takes at most"),
    ],
    ids=range(5),
)
def test_bad_input(rewritten, text, content, settings, message):
    text.write_bytes(content)
    with pytest.raises(kvfuse.Error, match=message):
        perplexity(rewritten(), text, "cpu", **settings)
