"""KVCache: every row gets the logits that the original gives it alone."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.exports import export
from tests.support.api import stock
from tests.support.api.stock import converse

BOTH_KINDS = pytest.mark.parametrize("exporter", ["optimum", "genai-fp32"])


@BOTH_KINDS
def test_padding_on_the_left_on_the_right_and_in_between(opened, exporter, device):
    masks = [
        [[1, 1, 1, 1], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]],
        [[1], [1], [1], [0]],
        [[0, 0, 1], [1, 1, 1], [1, 0, 0], [0, 1, 1]],
        [[0], [0], [0], [0]],
        [[1], [1], [1], [1]],
    ]
    converse(kvfuse.KVCache(opened(exporter, device), batch=4, capacity=16), masks, exporter)


@BOTH_KINDS
@pytest.mark.parametrize("seed", range(5))
def test_random_padding(opened, exporter, seed):
    random = np.random.default_rng(seed)
    masks = [random.integers(2, size=(3, random.integers(1, 6))) for _ in range(6)]
    converse(kvfuse.KVCache(opened(exporter), batch=3, capacity=40), [*masks, [[1]] * 3], exporter)


@pytest.mark.parametrize("library", [True, False], ids=["library", "no-library"])
def test_left_padding_through_a_plain_run_of_a_gqa_export_is_an_error(rewritten, library, device):
    """Stock ORT takes the mask's sum for the length, and silently gives other logits."""
    path = rewritten("genai-fp32") / "model.onnx"
    session = kvfuse.session(path, device) if library else ort.InferenceSession(path)
    ids = np.array([[5, 6, 7, 8], [0, 0, 9, 10]])
    with pytest.raises(Exception, match=r"attention_mask.*right"):
        session.run(None, stock.feed(session, ids, np.sign(ids), lambda _: 32))

    ids[1] = [9, 10, 0, 0]
    logits, *_ = session.run(None, stock.feed(session, ids, np.sign(ids), lambda _: 32))
    stock.assert_close(logits[1, :2], stock.logits_of([9, 10], "genai-fp32"))


@BOTH_KINDS
def test_a_session_with_no_library_works_in_place_too(rewritten, exporter):
    session = ort.InferenceSession(rewritten(exporter) / "model.onnx")
    masks = [[[1, 1, 1], [0, 1, 1]], [[1], [1]], [[1, 1], [1, 1]]]
    converse(kvfuse.KVCache(session, batch=2, capacity=9), masks, exporter)


@BOTH_KINDS
def test_a_full_cache_says_so_and_stays_usable(opened, exporter, device):
    cache = kvfuse.KVCache(opened(exporter, device), capacity=5)
    with pytest.raises(kvfuse.Error, match="the cache is full: 6 slots are needed, of 5"):
        cache.step([[1] * 6])
    cache.step([[5, 6, 7]])
    with pytest.raises(kvfuse.Error, match="the cache is full: 6 slots are needed, of 5"):
        cache.step([[1, 2, 3]])
    assert cache.lengths.tolist() == [3]
    stock.assert_close(cache.step([[8, 9]])[0], stock.logits_of([5, 6, 7, 8, 9], exporter)[3:])


@pytest.mark.parametrize("exporter", ["optimum", "genai-int4"])
@pytest.mark.parametrize("token", [-1, 256, 2**40])
def test_a_token_outside_the_vocabulary(opened, exporter, device, token):
    cache = kvfuse.KVCache(opened(exporter, device), capacity=4)
    with pytest.raises(kvfuse.Error, match=f"token id {token} is outside the vocabulary of 256"):
        cache.step([[3, token]])
    assert cache.lengths.tolist() == [0]


def test_reset_and_two_caches_on_one_session(opened, device):
    first, second = (kvfuse.KVCache(opened("optimum", device), capacity=8) for _ in range(2))
    first.step([[40, 41, 42, 43]])
    first.reset()
    kept = [first.step([[5, 6]]), second.step([[7]]), first.step([[8]]), second.step([[9]])]
    stock.assert_close(np.hstack(kept[::2])[0], stock.logits_of([5, 6, 8]))
    stock.assert_close(np.hstack(kept[1::2])[0], stock.logits_of([7, 9]))


@pytest.mark.parametrize(
    "ids",
    [
        ((5, 6, 7), (8, 9, 10)),
        np.array([[5, 6, 7], [8, 9, 10]], np.uint8),
        np.array([[5, 8], [6, 9], [7, 10]]).T,
        np.array([[5, 6, 7], [8, 9, 10]], ">i8"),
    ],
    ids=["tuples", "bytes", "transposed", "big-endian"],
)
@pytest.mark.parametrize("mask_type", [None, bool, np.float32])
def test_array_types_and_orders(opened, ids, mask_type):
    mask = mask_type and np.ones((3, 2), mask_type).T
    logits = kvfuse.KVCache(opened(), batch=2, capacity=4).step(ids, mask)
    stock.assert_close(logits[1], stock.logits_of([8, 9, 10]))


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([1, 2], None, r"shape \[2, tokens\], not \(2,\)"),
        ([[1, 2]], None, r"shape \[2, tokens\], not \(1, 2\)"),
        ([[], []], None, r"shape \[2, tokens\]"),
        ("hello", None, r"shape \[2, tokens\]"),
        ([[1, 2], [3]], None, "rows of different lengths"),
        ([[1.0], [2.0]], None, "must be integers"),
        ([[1], [2]], [[1, 1], [1, 1]], "only this step's tokens"),
        ([[1], [2]], [[1], [2]], "only 0 and 1"),
    ],
)
def test_bad_steps(opened, ids, mask, message):
    with pytest.raises(kvfuse.Error, match=message):
        kvfuse.KVCache(opened(), batch=2, capacity=4).step(ids, mask)


@pytest.mark.parametrize("size", [0, -1, 2.5, None, "8"])
@pytest.mark.parametrize("name", ["batch", "capacity"])
def test_bad_sizes(opened, name, size):
    with pytest.raises(kvfuse.Error, match=f"{name} must be a positive integer"):
        kvfuse.KVCache(opened(), **{name: size})


@pytest.mark.parametrize(("batch", "capacity"), [(2**16 + 1, 1), (1, 2**24 + 1), (2**70, 2**70)])
def test_sizes_past_the_limits(opened, batch, capacity):
    with pytest.raises(kvfuse.Error, match="the limits are 65536 and 16777216"):
        kvfuse.KVCache(opened(), batch, capacity)


def test_a_cache_larger_than_memory(opened, device):
    with pytest.raises(kvfuse.Error, match="cannot allocate a cache of"):
        kvfuse.KVCache(opened("optimum", device), batch=2**16, capacity=2**24)


def test_an_original_or_a_path_is_refused(rewritten):
    with pytest.raises(kvfuse.Error, match="has not been rewritten"):
        kvfuse.KVCache(kvfuse.session(export("optimum"), "cpu"))
    with pytest.raises(kvfuse.Error, match="needs a session"):
        kvfuse.KVCache(rewritten())


@pytest.mark.parametrize(("dtype", "size"), [(None, 4), ("fp16", 2), ("bf16", 2)])
def test_bytes_per_token(rewritten, dtype, size):
    cache = kvfuse.KVCache(kvfuse.session(rewritten(dtype=dtype), "cpu"), capacity=2)
    layers, kv_heads, head_size = 2, 2, 32
    assert cache.bytes_per_token == layers * 2 * kv_heads * head_size * size


@BOTH_KINDS
def test_int32_inputs(exporter, tmp_path, device):
    def narrow(graph):
        for value in graph.inputs:
            if value.dtype == ir.DataType.INT64:
                readers = list(value.uses())
                wide = ir.val(f"{value.name}_wide", value.dtype, value.shape)
                cast = ir.node("Cast", [value], {"to": value.dtype}, outputs=[wide])
                graph.insert_before(graph[0], cast)
                value.type = ir.TensorType(ir.DataType.INT32)
                for node, index in readers:
                    node.replace_input_with(index, wide)

    kvfuse.rewrite(stock.edited(export(exporter), tmp_path / "in", narrow), tmp_path / "out")
    cache = kvfuse.KVCache(kvfuse.session(tmp_path / "out", device), batch=2, capacity=8)
    converse(cache, [[[1, 1, 1], [0, 1, 1]], [[1], [1]]], exporter)
    with pytest.raises(kvfuse.Error, match="outside the vocabulary"):
        cache.step([[2**32 + 5], [5]])


@pytest.mark.parametrize("op_type", ["Identity", "Neg"])
def test_state_that_is_no_cache(tmp_path, op_type):
    """transformers' exporter hands a window's size through. State that changes is refused."""

    def add_state(graph):
        graph.inputs.append(ir.val("input.size", ir.DataType.INT64, []))
        graph.outputs.append(ir.val("output.size", ir.DataType.INT64, []))
        graph.append(ir.node(op_type, [graph.inputs[-1]], outputs=[graph.outputs[-1]]))

    kvfuse.rewrite(stock.edited(export("genai-fp32"), tmp_path / "in", add_state), tmp_path / "out")
    session = kvfuse.session(tmp_path / "out", "cpu")
    if op_type == "Identity":
        converse(kvfuse.KVCache(session, capacity=4), [[[1, 1]], [[1]]], "genai-fp32")
    else:
        with pytest.raises(kvfuse.Error, match=r"cannot feed the model's inputs input\.size"):
            kvfuse.KVCache(session)


def test_an_input_that_it_cannot_feed(rewritten, tmp_path):
    def add_input(graph):
        graph.inputs.append(ir.val("adapter", ir.DataType.FLOAT, [4]))

    session = kvfuse.session(stock.edited(rewritten(), tmp_path, add_input), "cpu")
    with pytest.raises(kvfuse.Error, match="cannot feed the model's inputs adapter"):
        kvfuse.KVCache(session)
