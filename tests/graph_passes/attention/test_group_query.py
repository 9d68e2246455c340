"""GroupQueryAttention: every input and attribute is honoured, or declined by name."""

from functools import cached_property

import numpy as np
import pytest

import kvfuse
from tests.support.passes.comparing import Rewritten, after, padded, ragged, rewritten
from tests.support.passes.decoders import Decoder

from .test_rotary import SWITCH, switched_tables

OPTIONAL = (
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale"),
    *("v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"),
)
STEPS = (
    after(0, 9),
    after(0),
    after(5, 3),
    ragged(6, [0, 0, 0], real=[6, 2, 4]),
    ragged(1, [30, 2, 9]),
)


class GroupQuery(Decoder):
    """As onnxruntime-genai writes it."""

    packed, outputs = False, 3

    def settings(self):
        return {}

    def extras(self):
        return {}

    @cached_property
    def lengths(self):
        last = self.op("Sub", self.op("ReduceSum", self.padding, [1], keepdims=0), 1)
        return [self.cast(x, "INT32") for x in (last, self.axis(self.padding, 1))]

    def attention(self, q, k, v, *pasts):
        qkv = [self.op("Concat", q, k, v, axis=-1), None, None] if self.packed else [q, k, v]
        extras = self.extras()
        y, *presents = self.op(
            "com.microsoft:GroupQueryAttention",
            *(*qkv, *pasts, *self.lengths, *map(extras.get, OPTIONAL)),
            outputs=self.outputs,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            do_rotary=int("cos_cache" in extras),
            **self.settings(),
        )
        for scores in presents[2:]:
            self.expose(scores, "scores")
        return y, *presents[:2]


def having(extras=lambda d: {}, **settings):
    return GroupQuery.but(extras=extras, settings=lambda d: settings)


def _rotary(d, tables=None):
    return dict(zip(OPTIONAL, tables or d.tables(pairs=8), strict=False))


def _given_lengths(d):
    return d.input("seqlens_k", "int32", ["batch"]), d.input("total_sequence_length", "int32", [])


def _bias(d):
    return {"attention_bias": d.input("bias", "fp32", ["batch", d.heads, "tokens", "total"])}


FORMS = {
    "plain": GroupQuery,
    "lengths as inputs": GroupQuery.but(lengths=_given_lengths),
    "rotary": having(_rotary),
    "packed, interleaved on half": having(_rotary, rotary_interleaved=1).but(size=32, packed=True),
    "scale, cap and window": having(scale=0.4, softcap=2.0, local_window_size=4),
    "smooth softmax": having(smooth_softmax=1),
    "position_ids": having(lambda d: _rotary(d) | {"position_ids": d.positions}),
    "position_ids that nothing reads": having(lambda d: {"position_ids": d.positions}),
    "attention_bias": having(_bias),
    "head_sink": having(lambda d: {"head_sink": d.weight(d.heads)}),
    "head_sink and smooth softmax": having(
        lambda d: {"head_sink": d.weight(d.heads)}, smooth_softmax=1
    ),
    "not causal": having(causal=0),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    model = Rewritten(FORMS[name]).assert_fused(wholly=False).check(STEPS)
    assert model.leftovers <= {"Concat"}


def test_on_a_gpu(gpu):
    def extras(d):
        sinks = {"head_sink": d.weight(d.heads), "position_ids": d.positions}
        return _rotary(d) | _bias(d) | sinks

    model = Rewritten(having(extras, softcap=2.0, local_window_size=4)).check(STEPS, [gpu])
    assert kvfuse.cpu_nodes(model.session(gpu)) == {}


def test_a_prompt_counts_on_from_its_first_position():
    step = after(0, 4, batch=2, position_ids=[[7, 0, 0, 0], [3, 3, 3, 3]])
    Rewritten(FORMS["position_ids"]).check([step])


def test_query_seqlens():
    decoder = having(
        lambda d: _rotary(d) | {"query_seqlens": d.input("query_seqlens", "int32", ["batch"])}
    )
    steps = [ragged(4, [0, 9, 3], real=[4, 0, 2]), ragged(1, [5, 2], real=[0, 1]), *STEPS]
    for lengths in (GroupQuery.lengths.func, _given_lengths):
        Rewritten(decoder.but(lengths=lengths)).assert_fused(wholly=False).check(steps)


def test_head_norms_equal_the_same_norms_before_the_node():
    """Stock ORT's CPU kernel refuses them as inputs."""
    weights = [np.random.default_rng(seed).uniform(0.5, 2, 16).astype("f") for seed in (1, 2)]
    epsilons = (0.5, 0.01)

    def attention(d, q, k, *rest):
        def normed(x, weight, epsilon):
            heads = d.op("Reshape", x, [0, 0, -1, d.size])
            y = d.op("SimplifiedLayerNormalization", heads, weight, axis=-1, epsilon=epsilon)
            return d.op("Reshape", y, [0, 0, -1])

        return GroupQuery.attention(d, *map(normed, (q, k), weights, epsilons), *rest)

    before = Rewritten(having(_rotary).but(attention=attention)).assert_fused().check(STEPS)
    inside = Rewritten(
        having(
            lambda d: _rotary(d) | {"q_norm_weight": weights[0], "k_norm_weight": weights[1]},
            qk_norm_epsilon=epsilons[0],
            k_norm_epsilon=epsilons[1],
        )
    )
    inside.stock = before.stock
    inside.assert_fused().check(STEPS)


def test_a_rotation_before_the_node_follows_each_rows_positions():
    def attention(d, q, k, *rest):
        tables, op = d.tables(), "com.microsoft:RotaryEmbedding"
        return GroupQuery.attention(d, *(d.op(op, x, d.positions, *tables) for x in (q, k)), *rest)

    step = after(0, 3, batch=2, position_ids=[[7, 0, 9], [3, 3, 3]])
    Rewritten(GroupQuery.but(attention=attention)).assert_fused().check([*STEPS, step])


@pytest.mark.parametrize("lengths", [GroupQuery.lengths.func, _given_lengths])
def test_tables_chosen_by_the_length(lengths):
    def extras(d):
        return _rotary(d, switched_tables(d, d.op("Greater", d.lengths[1], np.int32(SWITCH))))

    model = Rewritten(having(extras).but(lengths=lengths)).assert_fused()
    model.check([*STEPS, after(SWITCH - 1), after(SWITCH)])


def test_lengths_that_are_nearly_the_masks_are_kept():
    def lengths(d):
        last, total = GroupQuery.lengths.func(d)
        return d.op("Where", d.op("Equal", last, np.int32(20)), np.int32(19), last), total

    model = Rewritten(GroupQuery.but(lengths=lengths)).assert_fused(wholly=False)
    (ours,), (stock,) = (
        session.run(["logits"], model.feeds(after(20)))
        for session in (model.session("cpu"), model.stock)
    )
    np.testing.assert_allclose(ours, stock, atol=1e-4)


def test_padding_that_a_bias_hides_may_be_anywhere():
    def lengths(d):
        total = d.cast(d.axis(d.padding, 1), "INT32")
        return d.op("Expand", d.op("Sub", total, np.int32(1)), d.op("Shape", d.ids, end=1)), total

    decoder = having(lambda d: {"attention_bias": d.mask}).but(lengths=lengths)
    steps = [padded(4, "1111", "0011", "1011"), padded(1, "000111", "101101")]
    Rewritten(decoder).assert_fused().check(steps)


@pytest.mark.parametrize(
    "step",
    [padded(4, "1111", "0011"), padded(4, "1011"), padded(1, "11111", "00111"), padded(3, "01111")],
    ids=["prompt", "hole", "decode", "second turn"],
)
@pytest.mark.parametrize("form", ["rotary", "position_ids"])
def test_left_padding_is_an_error_and_not_garbage(form, step, backend):
    model = rewritten(FORMS[form])
    with pytest.raises(Exception, match=r"right_padded|padding must be on the right"):
        model.session(backend).run(None, model.feeds(step))


def test_a_cache_that_evicts_keeps_every_token_instead():
    evicting = Rewritten(
        having(_rotary, local_window_size=4, sliding_window_cache=1)
    ).assert_fused()
    evicting.stock = Rewritten(having(_rotary, local_window_size=4)).stock
    evicting.check(STEPS)
    window = np.zeros((1, 2, 4, 16), np.float32)
    evicted = after(9, **{f"past_key_values.0.{kind}": window for kind in ("key", "value")})
    with pytest.raises(Exception, match="seqlens_k"):
        evicting.session("cpu").run(None, evicting.feeds(evicted))


DECLINED = {
    "output_qk": (having(qk_output=1).but(outputs=4), "qk_output=1"),
    "a 4-bit cache": (having(kv_cache_bit_width=4), "kv_cache_bit_width=4"),
    "a scale alone": (having(lambda d: {"k_scale": np.ones(1, "f")}), "k_quant_type"),
    "a newer attribute": (having(novel=1), "novel=1"),
    "a window of none": (having(local_window_size=0), "local_window_size is 0"),
    "a cache that evicts all": (having(sliding_window_cache=1), "without a window"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_declined(name):
    decoder, reason = DECLINED[name]
    Rewritten(decoder).assert_declined("GroupQueryAttention", reason)
