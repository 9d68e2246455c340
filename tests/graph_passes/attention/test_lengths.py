"""The ways in which exporters derive GroupQueryAttention's lengths all run in place."""

import numpy as np
import onnx_ir as ir
import pytest

from fixtures.exports import export
from tests.support.graphs import assert_close, open_session
from tests.support.passes.decoders import Decoder
from tests.support.passes.in_place import Fused, adder, edited

INT32, ONE = ir.DataType.INT32, np.int32(1)


class Spelling:
    def __init__(self, graph, node):
        self.graph, self.op, self.past = graph, adder(graph), node.inputs[3]
        self.ids, self.mask = graph.inputs[:2]

    def narrow(self, value):
        return self.op("Cast", value, to=INT32)

    def sums(self, dtype=INT32, axis=1, keepdims=0):
        mask = self.op("Cast", self.mask, to=dtype)
        return self.narrow(self.op("ReduceSum", mask, [axis], keepdims=keepdims))

    def last(self, **settings):
        return self.op("Sub", self.sums(**settings), ONE)

    def axis(self, value, axis):
        return self.narrow(self.op("Gather", self.op("Shape", value), axis))

    def width(self):
        return self.axis(self.mask, 1)

    def grown(self):
        return self.op("Add", self.axis(self.past, 2), self.axis(self.ids, 1))

    def of_all_rows(self, total):
        batch = self.op("Shape", self.ids, end=1)
        return self.op("Expand", self.op("Sub", total, ONE), batch), total

    def positions(self):
        if self.graph.inputs[-1].name != "position_ids":
            self.graph.inputs.append(ir.val("position_ids", self.ids.dtype, self.ids.shape))
        return self.graph.inputs[-1]

    def highest(self):
        return self.narrow(self.op("ReduceMax", self.positions(), [1], keepdims=0))

    def with_longest(self, last):
        return last, self.op("Add", self.op("ReduceMax", last, keepdims=0), ONE)


# These equal the mask's sum or its width, so nothing is left of them.
FROM_THE_MASK = {
    "ORT's optimiser": lambda s: (s.last(keepdims=1), s.axis(s.mask, [1])),
    "squeezed": lambda s: (
        s.op("Squeeze", s.last(keepdims=1, axis=-1), [-1]),
        s.narrow(s.op("Squeeze", s.op("Shape", s.mask, start=-1))),
    ),
    "reshaped and sliced": lambda s: (
        s.op("Reshape", s.last(dtype=ir.DataType.INT64, keepdims=1), [-1]),
        s.narrow(s.op("Slice", s.op("Shape", s.mask), [1], [2])),
    ),
    "the mask's width for all": lambda s: s.of_all_rows(s.width()),
    "the past's shape for all": lambda s: s.of_all_rows(s.grown()),
    "the past's shape as the total": lambda s: (s.last(), s.grown()),
}
# These may differ from it on some feeds, so they are still computed.
KEPT = {
    "summed as floats": lambda s: (s.last(dtype=ir.DataType.FLOAT), s.width()),
    "genai's graph capture": lambda s: (s.last(), s.op("ReduceMax", s.sums(), keepdims=0)),
    "onnxscript's fusion": lambda s: s.with_longest(s.highest()),
    "the last position": lambda s: s.with_longest(
        s.narrow(s.op("Gather", s.positions(), -1, axis=1))
    ),
    "positions and the past's shape": lambda s: (s.highest(), s.grown()),
}


def _respelled(folder, spell):
    def edit(graph):
        for node in [node for node in graph if node.op_type == "GroupQueryAttention"]:
            for index, value in enumerate(spell(Spelling(graph, node)), 5):
                node.replace_input_with(index, value)

    return Fused(edited(export("genai-fp32") / "model.onnx", folder / "model.onnx", edit))


@pytest.mark.parametrize("name", FROM_THE_MASK)
def test_lengths_that_equal_the_masks(name, tmp_path):
    assert _respelled(tmp_path, FROM_THE_MASK[name]).check().leftovers == set()


@pytest.mark.parametrize("name", KEPT)
def test_lengths_that_are_kept(name, tmp_path):
    model = _respelled(tmp_path, KEPT[name]).check()
    assert [node.op_type for node in model.graph].count("Locate") == 1


@pytest.mark.parametrize("name", ["genai's graph capture", "onnxscript's fusion"])
def test_kept_lengths_on_a_gpu(name, gpu, tmp_path):
    _respelled(tmp_path, KEPT[name]).check(gpu)


def test_graph_capture_keeps_its_mask_of_fixed_width(tmp_path):
    model = _respelled(tmp_path, KEPT["genai's graph capture"])
    feeds = {v.name: np.zeros((2, 2, 0, 32), np.float32) for v in model.stock.get_inputs()}
    feeds["input_ids"] = np.arange(6).reshape(2, 3)
    feeds["attention_mask"] = np.array([[1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0]])
    results = open_session(model.path, "cpu").run(None, feeds)
    for found, expected in zip(results, model.stock.run(None, feeds), strict=True):
        assert found.shape == expected.shape
        assert_close(found[0], expected[0], 1e-4)


def _causal_beside_a_mask(d):
    assert d.padding is not None
    return d.causal


def test_a_concat_whose_head_size_is_a_symbol(tmp_path):
    decoder = Decoder.but(
        cache_input=lambda d, name: d.input(name, "fp32", ["b", 2, "past", "size"])
    )
    model = Fused(decoder().save(tmp_path / "model.onnx")).check()
    assert (model.leftovers, str(model.graph.inputs[1].shape[3])) == (set(), "size")


def test_multi_head_attention_over_repeated_rows(tmp_path):
    """As genai writes a model for a provider that has no GroupQueryAttention in its type."""

    def attend(d, q, keys, values):
        rows = map(d.merge, (q, d.repeat(keys), d.repeat(values)))
        y = d.op("com.microsoft:MultiHeadAttention", *rows, None, None, d.mask, num_heads=d.heads)
        return d.split(y)

    model = Fused(Decoder.but(attend=attend)().save(tmp_path / "model.onnx"))
    assert model.check().leftovers == set()


def test_a_concat_with_a_mask_that_nothing_reads(tmp_path):
    decoder = Decoder.but(visible=_causal_beside_a_mask)
    assert Fused(decoder().save(tmp_path / "model.onnx")).check().leftovers == set()
