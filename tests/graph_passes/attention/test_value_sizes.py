"""Layers whose values have another head size than their keys."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import attention  # noqa: F401 (it registers the cases)

from tests.graph_passes.attention.test_ops import OwnPast
from tests.support.graphs import assert_close
from tests.support.passes.comparing import Rewritten
from tests.support.passes.decoders import Decoder


class Spelled(Decoder):
    def attention(self, q, k, v, past_key, past_value):
        v = self.op(
            "Transpose", self.op("Reshape", v, [0, 0, self.kv_heads, -1]), perm=[0, 2, 1, 3]
        )
        keys, values = self.append(past_key, self.rotate(self.split(k))), self.append(past_value, v)
        return self.merge(self.attend(self.rotate(self.split(q)), keys, values)), keys, values

    def repeat(self, x):
        return x


FORMS = {
    "Concat and Softmax": Spelled.but(kv_heads=4, value_size=8),
    "Attention": OwnPast.but(as_rows=True, value_size=40),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_fuses(name):
    Rewritten(FORMS[name]).assert_fused().check()


def test_a_size_that_no_kernel_takes_is_declined():
    Rewritten(FORMS["Attention"].but(value_size=10)).assert_declined("Attention", "head size 10")


class OnnxCase:
    """One of onnx's own, with 4 queries, 6 new keys and values of 10; or padded to 6 and 16."""

    def __init__(self, model, feed, is_padded):
        self.model, self.feed = onnx.ModelProto(), dict(feed)
        self.model.CopyFrom(model)
        if not is_padded:
            return
        for name, axis, more in [("Q", -2, 2), ("attn_mask", -2, 2), ("past_value", -1, 6)]:
            self.feed[name] = np.insert(feed[name], [feed[name].shape[axis]] * more, 0, axis)
        width = feed["V"].shape[-1]
        self.feed["V"] = np.insert(feed["V"], np.repeat(range(10, width + 1, 10), 6), 0, -1)
        for value in self.model.graph.input:
            for axis, size in zip(
                value.type.tensor_type.shape.dim, self.feed[value.name].shape, strict=True
            ):
                axis.dim_value = size
        for value in self.model.graph.output:
            for axis in value.type.tensor_type.shape.dim:
                axis.Clear()

    def save(self, path):
        onnx.save(self.model, path)


def test_onnxs_own_cases_are_declined_for_other_reasons():
    cases = {case.name: case for case in onnx.backend.test.case.node._NodeTestCases}
    stem = "test_attention_{}d_diff_heads_with_past_and_present{}"
    for name in [stem.format(3, ""), *(stem.format(4, end) for end in ("", "_mask3d", "_mask4d"))]:
        model, ((inputs, (wanted, *_)),) = cases[name].model, cases[name].data_sets
        feed = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
        declined = Rewritten(OnnxCase(model, feed, is_padded=False))
        declined.assert_declined("Attention", "4 queries but 6 new keys")
        padded = OnnxCase(model, feed, is_padded=True)
        fused = Rewritten(padded).assert_fused(wholly=False)
        (y,) = fused.session("cpu").run(["Y"], padded.feed)
        y = y[..., :4, :].reshape(*wanted.shape[:-1], -1, 16)[..., :10]
        assert_close(y.reshape(wanted.shape), wanted, 1e-5, name)
