"""MultiHeadAttention, and ONNX's Attention with a past of its own or with TensorScatter."""

from functools import cached_property

import numpy as np
import pytest

import kvfuse
from tests.support.passes.comparing import PADDED, PLAIN, Rewritten, after, ragged
from tests.support.passes.decoders import Decoder


class MultiHead(Decoder):
    kv_heads = 4
    bias = key_padding = added = shared_length = None

    def settings(self):
        return {"unidirectional": 1}

    def attention(self, q, k, v, *pasts):
        extras = (extra and extra() for extra in (self.bias, self.key_padding, self.added))
        length = self.shared_length and self.shared_length()
        return self.op(
            "com.microsoft:MultiHeadAttention",
            *(q, k, v, *extras, *pasts, length),
            outputs=3,
            num_heads=self.heads,
            **self.settings(),
        )


def _key_padding(d):
    return d.cast(d.padding, "INT32")


def _rotated_multi_head(d, q, k, v, *pasts):
    q, k = (d.merge(d.rotate(d.split(x))) for x in (q, k))
    return MultiHead.attention(d, q, k, v, *pasts)


def _per_head(d):
    slopes = np.linspace(-0.4, -0.1, d.heads, dtype=np.float32)[None, :, None, None]
    return d.op("Mul", d.cast(d.distance, "FLOAT"), slopes)


_PADDED_HEADS = MultiHead.but(key_padding=_key_padding)
MULTI_HEAD = {
    "a padding mask": _PADDED_HEADS,
    "a scale and a bias": _PADDED_HEADS.but(
        settings=lambda d: {"unidirectional": 1, "scale": 0.4},
        bias=lambda d: d.weight(3 * d.heads * d.size),
    ),
    "the whole mask as a bias": MultiHead.but(settings=lambda d: {}, added=lambda d: d.mask),
    "a rotation before it": _PADDED_HEADS.but(attention=_rotated_multi_head),
    "not causal": _PADDED_HEADS.but(settings=lambda d: {}),
}


@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention(name):
    Rewritten(MULTI_HEAD[name]).assert_fused().check()


def test_multi_head_attention_with_no_mask():
    Rewritten(MultiHead).assert_fused().check(PLAIN, in_place=False)


def test_multi_head_attention_with_a_bias_for_each_head():
    Rewritten(_PADDED_HEADS.but(added=_per_head)).assert_fused(wholly=False).check()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shared_length": lambda d: d.input("length", "int32", [1])}, "past_sequence_length"),
        ({"key_padding": lambda d: d.input("lengths", "int32", ["batch"])}, "key_padding_mask"),
        ({"settings": lambda d: {"mask_filter_value": -2.0}}, "does not hide"),
    ],
)
def test_multi_head_attention_that_is_declined(changes, reason):
    Rewritten(_PADDED_HEADS.but(**changes)).assert_declined("MultiHeadAttention", reason)


class OwnPast(Decoder):
    opset, as_rows = 23, False

    def settings(self):
        return {}

    def given_mask(self):
        return self.visible

    def attention(self, q, k, v, *pasts):
        settings = self.settings()
        if self.as_rows:
            settings |= {"q_num_heads": self.heads, "kv_num_heads": self.kv_heads}
        else:
            q, k, v = self.rotate(self.split(q)), self.rotate(self.split(k)), self.split(v)
        y, *presents = self.op(
            "Attention", q, k, v, self.given_mask(), *pasts, outputs=3, **settings
        )
        return y if self.as_rows else self.merge(y), *presents


def _padding_for_each_query(d):
    return d.op("And", d.real, d.op("GreaterOrEqual", d.queries, 0))


def _after_concat(d, q, keys, values):
    return d.op("Attention", q, keys, values, d.visible)


ATTENTION = {
    "a boolean mask": OwnPast,
    "an added mask": OwnPast.but(given_mask=lambda d: d.mask),
    "is_causal and padding": OwnPast.but(
        settings=lambda d: {"is_causal": 1}, given_mask=_padding_for_each_query
    ),
    "rows": OwnPast.but(as_rows=True),
    "opset 24, scaled and capped": OwnPast.but(
        opset=24, settings=lambda d: {"scale": 0.4, "softcap": 2.0}
    ),
    "capped, with an added mask": OwnPast.but(
        settings=lambda d: {"softcap": 2.0}, given_mask=lambda d: d.mask
    ),
    "opset 25, with a window": OwnPast.but(
        opset=25,
        settings=lambda d: {"is_causal": 1, "left_window_size": 3},
        given_mask=_padding_for_each_query,
    ),
    "after Concat": Decoder.but(opset=23, attend=_after_concat),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    Rewritten(ATTENTION[name]).assert_fused().check()


def test_attention_with_is_causal_alone():
    decoder = OwnPast.but(settings=lambda d: {"is_causal": 1}, given_mask=lambda d: None)
    Rewritten(decoder).assert_fused().check(PLAIN, in_place=False)


def test_attention_with_a_cap_and_a_bias_for_each_head():
    decoder = OwnPast.but(
        settings=lambda d: {"softcap": 2.0}, given_mask=lambda d: d.op("Add", d.mask, _per_head(d))
    )
    Rewritten(decoder).assert_fused(wholly=False).check()


def test_is_causal_after_concat_starts_at_the_first_key():
    decoder = Decoder.but(opset=23, attend=lambda d, *qkv: d.op("Attention", *qkv, is_causal=1))
    Rewritten(decoder).assert_declined("Attention", "starts at the first key")


class Scattered(Decoder):
    """A cache of fixed size, which each row writes at its own index."""

    opset, past_length, present_length = 24, "capacity", "capacity"
    mode = "linear"

    @cached_property
    def starts(self):
        return self.input("write_indices", "int64", ["batch"])

    @cached_property
    def queries(self):
        """[B,1,S,1]"""
        slots = self.op(
            "Add", self.op("Unsqueeze", self.starts, [1]), self.op("Range", 0, self.tokens, 1)
        )
        return self.op("Unsqueeze", slots, [1, 3])

    @cached_property
    def keys(self):
        return self.op("Range", 0, self.past, 1)

    def lengths(self):
        return self.op("Add", self.starts, self.tokens)

    def append(self, past, new):
        return self.op("TensorScatter", past, new, self.starts, mode=self.mode)

    def attend(self, q, keys, values):
        return self.op("Attention", q, keys, values, None, None, None, self.lengths(), is_causal=1)


def _given_lengths(d):
    return d.input("nonpad_kv_seqlen", "int64", ["batch"])


def _windowed(d, *qkv):
    return d.op("Attention", *qkv, d.op("And", d.causal, d.op("Less", d.distance, 30)))


RAGGED = (*PLAIN, ragged(1, [0, 40, 7]), ragged(4, [35, 0, 2]))
SCATTERED = {
    "lengths from the indices": Scattered,
    "a mask from the indices": Scattered.but(
        attend=lambda d, *qkv: d.op("Attention", *qkv, d.causal)
    ),
    "a window": Scattered.but(attend=_windowed),
    "Softmax": Scattered.but(attend=Decoder.attend, visible=lambda d: d.causal),
}


@pytest.mark.parametrize("name", SCATTERED)
def test_tensor_scatter(name):
    model = Rewritten(SCATTERED[name]).assert_fused(wholly=False).check(RAGGED)
    assert model.leftovers == set()


def test_tensor_scatter_with_lengths_of_the_callers():
    model = Rewritten(Scattered.but(lengths=_given_lengths)).assert_fused(wholly=False)
    model.check([*RAGGED, after(6, 2, nonpad_kv_seqlen=[5])])


def test_tensor_scatter_of_one_token_with_lengths_of_the_callers():
    model = Rewritten(Scattered.but(count=1, lengths=_given_lengths)).assert_fused()
    model.check([after(0), ragged(1, [0, 40, 7])])


def test_tensor_scatter_past_the_capacity_is_an_error(backend):
    model = Rewritten(Scattered)
    with pytest.raises(Exception, match="write_indices"):
        model.session(backend).run(None, model.feeds(after(4, 2, write_indices=[8])))


def test_a_circular_cache_is_declined():
    Rewritten(Scattered.but(mode="circular")).assert_declined("TensorScatter", "circular")


def test_a_static_cache_with_no_mask_is_declined():
    decoder = Scattered.but(attend=lambda d, *qkv: d.op("Attention", *qkv))
    Rewritten(decoder).assert_declined("Attention", "slots past the new tokens")


@pytest.mark.parametrize(
    ("decoder", "steps"),
    [(MULTI_HEAD["a scale and a bias"], PADDED), (Scattered, RAGGED)],
    ids=["MultiHeadAttention", "TensorScatter"],
)
def test_on_a_gpu(decoder, steps, gpu):
    model = Rewritten(decoder).check(steps, [gpu])
    assert kvfuse.cpu_nodes(model.session(gpu)) == {}
