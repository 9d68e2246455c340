"""Any lengths, shapes and attributes: the right result or a clear error, and no stray write."""

import functools
import re

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import kvfuse
from fixtures.attention_layer import OUTPUTS, Graph, fused, poisoned, types_of
from kvfuse.format import ops
from tests.support import graphs
from tests.support.buffers import Buffers, bits
from tests.support.cpu import checks
from tests.support.cpu.reference import reference
from tests.support.cpu.steps import (
    LAYOUTS,
    LENGTHS,
    change_a_length,
    is_valid,
    slot_uses,
    valid_step,
)

CACHES = ("past_key", "past_value")
REFUSALS = (RuntimeError, ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)
NAMES_A_LENGTH = "|".join([*LENGTHS, "block_table", "cumulative_sequence_length", "past_seqlens"])

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_model(model, backend):
        path = tmp_path_factory.mktemp("layer") / "model.onnx"
        path.write_bytes(model)
        session = graphs.open_session(path, backend)
        if backend.startswith("gpu"):
            assert not kvfuse.cpu_nodes(session)
        return session

    return open_model


def cases(backend, count):
    """Seeded generators; fewer for the simulator, which is slow."""
    return map(np.random.default_rng, range(count // 3 if backend.startswith("gpu") else count))


def attempt(session, feed, settings, outputs=OUTPUTS, may_store=False):
    """Runs in place, between guard zones. Returns the results; or the error, if nothing changed."""
    buffers = Buffers(session)
    for name, array in feed.items():
        buffers.feed(name, array)
    width = settings["num_heads"] * settings["head_size"]
    buffers.expect(outputs[0], (*feed["query"].shape[:-1], width), feed["query"].dtype)
    for present, past in zip(outputs[1:], CACHES, strict=False):
        buffers.share(present, past)
    error = None
    try:
        buffers.run()
    except REFUSALS as refusal:
        error = str(refusal)
    for name in feed.keys() - set(CACHES if may_store or not error else ()):
        assert buffers[name].tobytes() == feed[name].tobytes(), f"{name} changed: {error}"
    results = [buffers[name] for name in outputs]
    return error or results


def check_valid_step(session, feed, settings, tolerance):
    kept, written = slot_uses(feed)
    for name in CACHES:
        feed[name] = np.where(kept > 0, feed[name], poisoned([1], feed[name].dtype))
    results = attempt(session, feed, settings)
    assert not isinstance(results, str), results
    output, *presents = results
    for name, present in zip(CACHES, presents, strict=True):
        np.testing.assert_array_equal(bits(present)[written == 0], bits(feed[name])[written == 0])
    if (written * (kept + written) > 1).any():
        return  # the table gives one slot two meanings, so either may win
    expected, specified = reference(feed, settings, stored=presents)
    for present, wanted, where in zip(presents, expected[1:], specified[1:], strict=True):
        checks.assert_close(present, wanted, where)
    graphs.assert_close(np.where(specified[0], output, 0), expected[0], tolerance)


@every_layout
def test_any_lengths(opened, backend, layout):
    settings, verdicts = LAYOUTS[layout].settings, []
    for rng in cases(backend, 120):
        feed = valid_step(layout, rng)
        assert is_valid(feed)
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            change_a_length(feed, rng)
        session = opened(fused(feed, settings), backend)
        verdicts.append(is_valid(feed))
        if verdicts[-1]:
            check_valid_step(session, feed, settings, 1e-4 if "bias" in feed else 4e-3)
            continue
        error = attempt(session, feed, settings)
        assert isinstance(error, str), {name: feed[name] for name in LENGTHS if name in feed}
        # In a function body, ORT itself refuses a present that is longer than its buffer.
        assert re.search(NAMES_A_LENGTH + "|[Ss]hape" * (backend == "bodies"), error), error
    assert 0.05 < np.mean(verdicts) < 0.95


def misshapen(array, rng):
    """With an axis longer, shorter, empty, added or dropped."""
    shape, axis = list(array.shape), rng.integers(array.ndim)
    shape[axis : axis + 1] = [[shape[axis] + 1], [shape[axis] - 1], [0], [2, shape[axis]], []][
        rng.integers(5)
    ]
    return np.resize(array, shape)


@every_layout
def test_any_shapes(opened, device, layout):
    """Some of these shapes are another valid step, or the same one spelt otherwise."""
    settings, refused = LAYOUTS[layout].settings, []
    for rng in cases(device, 150):
        feed = valid_step(layout, rng)
        session = opened(fused(feed, settings), device)
        # A pass derives the limit from the tables, and ORT's Gather reads those.
        name = rng.choice(sorted(feed.keys() - {"cos_table", "sin_table"}))
        changed = {**feed, name: misshapen(feed[name], rng)}
        # Only Attention reads these two, and the new tokens are in their slots by then.
        results = attempt(session, changed, settings, may_store=name in ("sinks", "bias"))
        refused.append(isinstance(results, str))
        if refused[-1]:
            assert "kvfuse: " in results, (name, results)
        elif changed[name].size == feed[name].size:
            np.testing.assert_array_equal(results[0], attempt(session, feed, settings)[0])
        else:
            assert is_valid(changed), (name, changed[name].shape)
            check_valid_step(session, changed, settings, 4e-3)
    assert np.mean(refused) > 0.7


@pytest.mark.parametrize("op", [ops.APPEND, ops.ATTENTION], ids=lambda op: op.name)
def test_spans_that_no_locate_has_checked(opened, device, op):
    settings, verdicts = LAYOUTS["static"].settings | {"rotary_size": 0}, []
    renamed = {"key_cache": "past_key", "value_cache": "past_value"}
    for rng in cases(device, 60):
        feed = valid_step("static", rng)
        tokens, capacity = feed["query"].shape[1], feed["past_key"].shape[2]
        feed["spans"] = np.int32([feed.pop("write_indices"), feed.pop("nonpad_kv_seqlen")]).T.copy()
        change_a_length(feed, rng)
        starts, totals = np.int64(feed["spans"].T)
        verdicts.append(np.all((starts >= 0) & (starts <= capacity - tokens)))
        verdicts[-1] &= np.all((totals >= 0) & (totals <= starts + tokens))
        feed["occupied"] = np.ones((len(starts), capacity), bool)
        if op is ops.ATTENTION:
            feed["query"] = feed["query"][..., : settings["num_heads"] * settings["head_size"]]
        feed = {name: feed[name] for name in (renamed.get(n, n) for n in op.inputs) if name in feed}
        session = opened(alone(op.name, tuple(types_of(feed)), tuple(settings.items())), device)
        # With no Locate before it, the GPU checks each row as it stores that row.
        results = attempt(session, feed, settings, op.outputs, may_store=device != "cpu")
        assert isinstance(results, str) != verdicts[-1], (feed["spans"], tokens, capacity)
        assert np.isfinite(results[0]).all() if verdicts[-1] else "capacity" in results
    assert 0.05 < np.mean(verdicts) < 0.95


@functools.cache
def alone(name, types, settings):
    op, graph = ops.OPS[name], Graph(types)
    results = [dict(types)[name] for name in ("query", *CACHES)][: len(op.outputs)]
    graph.add(op, results, dict(settings), key_cache="past_key", value_cache="past_value")
    return graph.serialise(op.outputs)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "num_heads": [0, -6, 5, 4, 8, 4097, 2**32 + 6],
        "kv_num_heads": [0, -2, 1, 4, 12, 2**32 + 2],
        "head_size": [0, -24, 4, 16, 25, 32, 520, 2**32 + 24],
        "rotary_size": [0, -16, 8, 15, 24, 26, 2**32 + 16],
        "window": [-1, 2**31, -(2**63)],
        "scale": [np.nan, np.inf],
        "softcap": [-1.0, np.nan, np.inf],
        "k_epsilon": [-1.0, np.nan],
        "version": [99],
    }.items(),
)
def test_attributes_that_cannot_be(opened, name, values):
    settings = LAYOUTS["seqlens"].settings
    feed = valid_step("seqlens", np.random.default_rng(0))
    for value in values:
        model = onnx.load_from_string(fused(feed, settings))
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == name:
                attribute.CopyFrom(onnx.helper.make_attribute(name, value))
        try:
            error = attempt(opened(model.SerializeToString(), "cpu"), feed, settings)
        except kvfuse.Error as refusal:
            error = str(refusal)
        assert isinstance(error, str), value
        assert re.search(f"{name}|has shape|go with|upgrade", error), (value, error)
