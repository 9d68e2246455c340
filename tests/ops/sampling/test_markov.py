"""MarkovSample against float64, and the distribution of its draws."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.simulator.trace import tracing
from tests.support.ops.sparse_models import BF16, OpModel, assert_equal

from . import test_sample

STEPS = 3
# name: the logits' type, the matrices', the vocabulary, the rank
FORMS = {
    "half": (np.float16, np.float16, 2101, 40),
    "bfloat": (BF16, BF16, 50, 256),
    "float": (np.float32, np.float32, 12, 8),
    "mixed": (np.float32, np.float16, 129, 16),
}
TYPES = {"anchors": np.int64, "temperatures": np.float32, "seeds": np.int64, "positions": np.int64}


def matrices(name):
    """Multiples of 1/64, whose sums of products are exact in float32 and not in 16 bits."""
    _, dtype, vocabulary, rank = FORMS[name]
    return (np.random.default_rng(rank).integers(-40, 41, (2, vocabulary, rank)) / 64).astype(dtype)


def model_of(*names):
    graph = OpGraph(**{f"{name}_base": FORMS[name][0] for name in names}, **TYPES)
    for name in names:
        pair = [f"{name}_embedding", f"{name}_projection"]
        for constant, matrix in zip(pair, matrices(name), strict=True):
            graph.constant(constant, matrix)
        inputs = [f"{name}_base", "anchors", *pair, "temperatures", "seeds", "positions"]
        outputs = {name: np.int64, f"{name}_logits": FORMS[name][0]}
        graph.add(ops.MARKOV_SAMPLE, inputs, outputs, steps=STEPS)
    return graph


MODEL, SMALL = OpModel(lambda: model_of(*FORMS)), OpModel(lambda: model_of("float"))


def logits_after(name, base, tokens):
    embedding, projection = matrices(name).astype(float)
    product = (embedding[tokens] @ projection.T).astype(base.dtype)
    return (base.astype(np.float32) + product.astype(np.float32)).astype(base.dtype)


def greedy_case(batch, seed=0, names=FORMS):
    random = np.random.default_rng(seed)
    feed = {
        "anchors": random.integers(12, size=batch),
        "temperatures": np.zeros(batch, np.float32),
        "seeds": random.integers(-(2**63), 2**63, batch),
        "positions": random.integers(2**40, size=batch),
    }
    expected = {}
    for name in names:
        dtype, _, vocabulary, _ = FORMS[name]
        base = feed[f"{name}_base"] = random.normal(size=(batch, STEPS, vocabulary)).astype(dtype)
        base[0, 1, 5::3], base[-1, 2] = np.inf, -np.inf  # ties
        tokens, logits = [feed["anchors"]], []
        for step in range(STEPS):
            logits.append(logits_after(name, base[:, step], tokens[-1]))
            tokens.append(logits[-1].astype(float).argmax(1))
        expected |= {name: np.stack(tokens[1:], 1), f"{name}_logits": np.stack(logits, 1)}
    return feed, expected


@pytest.mark.parametrize("batches", [(1, 1, 1), (18,)], ids=str)
def test_greedy(backend, batches):
    for seed, batch in enumerate(batches):
        MODEL.check(backend, *greedy_case(batch, seed))


def test_a_kernel_draws_what_the_body_does(device):
    feed, greedy = greedy_case(5)
    feed["temperatures"] = np.float32([0.5, 1, 0, 3, -1])
    expected = MODEL.run("bodies", feed, greedy)
    assert_equal(expected["half"][2::2], greedy["half"][2::2])
    assert (expected["half"] != greedy["half"]).any()
    MODEL.check(device, feed, expected)


def draws(seeds, positions, base, temperature):
    feed, like = greedy_case(len(seeds), names=["float"])
    feed["float_base"][:], feed["anchors"][:], feed["temperatures"][:] = base, 3, temperature
    return SMALL.run("cpu", feed | {"seeds": seeds, "positions": positions}, like)["float"]


def assert_counts(counts, probabilities):
    expected = counts.sum() * probabilities.ravel()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_the_distribution_of_the_first_two_tokens(varying):
    base = np.random.default_rng(0).standard_normal((STEPS, 12), np.float32)
    numbers = {"seeds": np.zeros(40000, int), "positions": np.zeros(40000, int)}
    tokens = draws(**numbers | {varying: np.arange(40000)}, base=base, temperature=1.5)
    odds = [np.exp(logits_after("float", base[i], np.arange(12)) / 1.5) for i in range(2)]
    first, second = (each / each.sum(1, keepdims=True) for each in odds)
    pairs = np.bincount(tokens[:, 0] * 12 + tokens[:, 1], minlength=144)
    assert_counts(pairs, first[3, :, None] * second)


def test_the_noise_is_independent_of_samples():
    seeds, logits = np.random.default_rng(0).integers(2**31, size=40000), np.zeros((40000, 1, 12))
    feed = {
        "logits": np.float32(logits),
        "seeds": seeds[:, None],
        "settings": np.float32([1, 0, 1]),
    }
    targets = test_sample.opened("cpu").run(None, feed)[0][:, 0]
    drafts = draws(seeds, np.zeros_like(seeds), base=0, temperature=1e6)[:, 0]
    assert_counts(np.bincount(targets * 12 + drafts, minlength=144), np.full(144, 1 / 144))


@pytest.mark.simulator
def test_a_step_is_one_launch(gpu):
    with tracing() as trace:
        MODEL.check(gpu, *greedy_case(2))
    assert len(trace.details("launch", "replayed")) == STEPS * len(FORMS)


@pytest.mark.parametrize("anchor", [-1, 2101, 2**32])
def test_an_anchor_outside_the_vocabulary(backend, anchor):
    feed, expected = greedy_case(1)
    with pytest.raises(Exception, match=r"outside.the.vocabulary"):
        MODEL.run(backend, feed | {"anchors": np.array([anchor])}, expected)
    MODEL.check(backend, feed, expected)
