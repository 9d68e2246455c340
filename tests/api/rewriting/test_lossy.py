"""An fp8 cache is always fitted, and the rewrite measures its own damage."""

import math
import shutil
from dataclasses import astuple
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.exports import export
from fixtures.seeded import write_llama
from kvfuse.engine.text.tokenizer import Tokenizer
from kvfuse.format import files, ops
from kvfuse.graph_passes import rewrite_model
from kvfuse.graph_passes.convert.fp8_cache import Fit
from kvfuse.rewriting import lossy
from kvfuse.rewriting.lossy import piecewise, sample_text
from kvfuse.rewriting.lossy.trial import Trial
from tests.graph_passes.attention.test_group_query import GroupQuery
from tests.graph_passes.attention.test_ops import Scattered
from tests.support.api import stock
from tests.support.graphs import open_session
from tests.support.ops.layers import Layer
from tests.support.ops.paged import PagedModel
from tests.support.passes.decoders import END, VOCABULARY, WIDTH, Decoder

ALICE = Path(__file__).parents[3] / "benchmarks" / "texts" / "alice.txt"
IDS = np.random.default_rng(1).integers(VOCABULARY, size=(1, 48))
POSITIONS = 32768


def written(decoder, folder, positions=None):
    folder.mkdir()
    if positions:
        (folder / "config.json").write_text(f'{{"max_position_embeddings": {positions}}}')
    return decoder().save(folder / "model.onnx")


def first_step(session, ids, first_position=0):
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    given["position_ids"] = first_position + np.arange(ids.shape[1])[None]
    feed = {
        each.name: ort.OrtValue.ortvalue_from_numpy(given[each.name])
        if each.name in given
        else ort.OrtValue.ortvalue_from_shape_and_type(
            (1, each.shape[1], 0, each.shape[3]), int(ir.DataType[each.type[7:-1].upper()])
        )
        for each in session.get_inputs()
    }
    return session.run_with_ort_values(["logits"], feed)[0].numpy()[0]


def error_of(source, result, backend="cpu", first_position=0):
    exact = first_step(open_session(source, "bodies"), IDS, first_position)
    rounded = first_step(open_session(result, backend), IDS, first_position)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def numbers_of(path):
    nodes = filter(ops.APPEND.matches, files.load(path).graph)
    return [[ops.APPEND.input(n, k).const_value.numpy().copy() for k in Fit._fields] for n in nodes]


def leave_unfitted(monkeypatch):
    def fit(trial, rows):
        return {
            node: Fit(*np.float32([1, 0, 1])[:, None, None] * np.ones(each.shape, np.float32))
            for node, (each, *_) in fit_caches(trial, rows).items()
        }

    fit_caches = lossy.fit_caches
    monkeypatch.setattr(lossy, "fit_caches", fit)


def changing(base, queries=1.0, keys=1.0, shift=0.0, **changes):
    """A decoder whose queries and keys are scaled, and whose keys get `shift` in each head."""

    def attention(d, q, k, v, *pasts):
        shifts = np.tile(np.broadcast_to(shift, d.size), d.kv_heads).astype(np.float32)
        gains = np.broadcast_to(queries, d.size), np.broadcast_to(keys, d.size)
        q, k = (
            d.op("Mul", x, np.tile(gain, heads).astype(np.float32))
            for x, gain, heads in zip((q, k), gains, (d.heads, d.kv_heads), strict=True)
        )
        return base.attention(d, q, d.op("Add", k, shifts), v, *pasts)

    return base.but(attention=attention, **changes)


SHIFT = np.random.default_rng(0).normal(0, 60, 16)
UNEVEN = np.where(np.arange(16) == 3, 1e5, 1)
HARD = {
    "large keys": changing(Decoder, 1e-4, 1e4),
    "tiny keys": changing(Decoder, 1e4, 1e-4),
    "one large channel": changing(GroupQuery, 1 / UNEVEN, UNEVEN),
    "an offset": changing(GroupQuery, shift=SHIFT),
    "an offset and a cap": changing(GroupQuery, shift=SHIFT, settings=lambda d: {"softcap": 150.0}),
    "an offset and sinks": changing(
        GroupQuery, shift=SHIFT, extras=lambda d: {"head_sink": d.weight(d.heads)}
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_keys_cost_no_more_than_plain_ones(tmp_path, monkeypatch, name):
    source, result = written(HARD[name], tmp_path / "in"), tmp_path / "fp8.onnx"
    kvfuse.rewrite(source, result, kv_cache="fp8")
    assert max(error_of(source, result, backend) for backend in ("cpu", "bodies")) < 0.05
    leave_unfitted(monkeypatch)
    with pytest.raises(kvfuse.Error, match="changes this model too much"):
        kvfuse.rewrite(source, tmp_path / "unfitted.onnx", kv_cache="fp8")


@pytest.mark.parametrize("name", ["an offset", "an offset and sinks"])
def test_an_offset_on_a_gpu(tmp_path, gpu, name):
    source, result = written(HARD[name], tmp_path / "in"), tmp_path / "fp8.onnx"
    kvfuse.rewrite(source, result, kv_cache="fp8")
    assert error_of(source, result, gpu) < 0.05


def _slow(d):
    """Over the model's positions, the last three pairs turn by 3.3, 0.1 and 0.03 radians."""
    return np.float32([1, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 3e-6, 1e-6])


def _scaled_by_position(d, x):
    """No fused op can do this, so the rotation stays outside too."""
    places = d.op("Unsqueeze", d.cast(d.positions, "FLOAT"), [1, 3])
    return d.op("Mul", Decoder.rotate(d, x), d.op("Add", d.op("Mul", places, 1e-6), 1.0))


def _from_tables(**settings):
    def extras(d):
        tables = d.tables(POSITIONS)
        return {"cos_cache": tables[0], "sin_cache": tables[1], "position_ids": d.positions}

    return GroupQuery.but(frequencies=_slow, extras=extras, settings=lambda d: settings)


SLOW_SHIFT = np.array([0, 0, 0, 0, 0, 4, 30, -80])
ROTATIONS = {
    "angles": changing(Decoder, shift=np.tile(SLOW_SHIFT, 2), frequencies=_slow),
    "tables": changing(_from_tables(), shift=np.tile(SLOW_SHIFT, 2), packed=True),
    "interleaved": changing(_from_tables(rotary_interleaved=1), shift=SLOW_SHIFT.repeat(2)),
    "outside": changing(
        Decoder, shift=np.tile(SLOW_SHIFT, 2), frequencies=_slow, rotate_key=_scaled_by_position
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_offsets_in_rotary_channels_hold_at_every_position(tmp_path, name):
    source, result = written(ROTATIONS[name], tmp_path / "in", POSITIONS), tmp_path / "fp8.onnx"
    kvfuse.rewrite(source, result, kv_cache="fp8")
    errors = [error_of(source, result, "cpu", p) for p in (0, 9000, 20000, POSITIONS - 48)]
    assert max(errors) < 0.1, errors


def test_no_key_saturates_at_any_angle(tmp_path):
    """A short text sees the slow pair's first channel alone; far away, the second has it all."""
    shift = np.where(np.arange(16) == 5, 500, 0)
    decoder = changing(Decoder, keys=1e-2, shift=shift, frequencies=_slow)
    source = written(decoder, tmp_path / "in", 128)
    kvfuse.rewrite(source, tmp_path / "fp8.onnx", kv_cache="fp8")
    ((scales, offsets, _),) = numbers_of(tmp_path / "fp8.onnx")
    assert (448 * scales > 500 + np.abs(offsets))[..., [5, 13]].all()


def test_the_report_has_the_figures_that_stock_onnxruntime_gives(tmp_path):
    source, result = written(ROTATIONS["angles"], tmp_path / "in", POSITIONS), tmp_path / "fp8.onnx"
    report = kvfuse.rewrite(source, result, kv_cache="fp8")
    rewrite_model(model := files.load(source), POSITIONS)
    sample = sample_text.SampleText(source.parent, None).sample(Trial(model))
    assert not {*map(bytes, sample.fitted)} & {*map(bytes, sample.measured)}
    p, q = (
        log_softmax(
            np.float64([first_step(s, near[None]), first_step(s, far[None], POSITIONS - 128)])
        )
        for s in (open_session(path, "bodies") for path in (source, result))
        for near, far in [sample.measured]
    )
    damage = report.damage
    assert damage.kl_divergence == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=0.05)
    assert damage.same_top_token == pytest.approx(np.mean(p.argmax(-1) == q.argmax(-1)), abs=0.01)
    assert f"{damage.kl_divergence:.3g}, same top token {damage.same_top_token:.1%}" in str(report)
    assert kvfuse.rewrite(source, tmp_path / "exact.onnx").damage is None


def test_past_the_limit_nothing_is_written(tmp_path, command):
    """In the fastest channels, no offset can help."""
    shift = np.where(np.arange(16) % 8 == 0, 1, 0)
    source = written(changing(Decoder, 300.0, 1e-2, shift), tmp_path / "in").parent
    arguments = "rewrite", source, tmp_path / "out", "--kv-cache=fp8"
    status, _, err = command(*arguments)
    assert status == 1
    assert all(words in " ".join(err.split()) for words in ("KL", "--dtype fp16", "--max-kl"))
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    status, out, _ = command(*arguments, "--max-kl=50")
    assert (status, "KL divergence" in out) == (0, True)
    before = (tmp_path / "out" / "model.onnx").read_bytes()
    assert command(*arguments, "--dtype=bf16").status == 1
    assert (tmp_path / "out" / "model.onnx").read_bytes() == before


@pytest.mark.parametrize("limit", [-1, math.nan, "0.1"])
def test_a_bad_limit_is_refused(tmp_path, limit):
    with pytest.raises(kvfuse.Error, match="max_kl must be a number"):
        kvfuse.rewrite(export("genai-fp32"), tmp_path, kv_cache="fp8", max_kl=limit)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"dtype": ["fp16"]}, "dtype must be"), ({"calibrate": 3}, "named by a str or a Path")],
)
def test_an_argument_of_another_type_is_refused(tmp_path, given, message):
    with pytest.raises(kvfuse.Error, match=message):
        kvfuse.rewrite(export("genai-fp32"), tmp_path, kv_cache="fp8", **given)


def test_a_limit_needs_a_lossy_rewrite(tmp_path):
    with pytest.raises(kvfuse.Error, match="--kv-cache fp8"):
        kvfuse.rewrite(export("genai-fp32"), tmp_path, max_kl=1)


def test_the_damage_includes_that_of_the_weights(tmp_path):
    """The head's two halves cancel, unless they are rounded."""

    def build(d):
        Decoder.build(d)
        logits = d.graph.outputs.pop()
        logits.name = "plain"
        large = d.random.normal(0, 1000, (VOCABULARY, VOCABULARY))
        halves = (d.constant(x, "fp32") for x in (large + np.eye(VOCABULARY), -large))
        total = d.op("Add", *(d.op("MatMul", logits, half) for half in halves))
        d.output(total, "logits", "fp32", [d.batch, d.count, VOCABULARY])

    source = written(Decoder.but(build=build), tmp_path / "in")
    kvfuse.rewrite(source, tmp_path / "fp8.onnx", kv_cache="fp8")
    with pytest.raises(kvfuse.Error, match="with bf16 weights changes this model too much"):
        kvfuse.rewrite(source, tmp_path / "bf16.onnx", "bf16", "fp8")


def _with_head(narrow):
    def build(d):
        Decoder.build(d)
        head = d.graph.outputs[-1].producer()
        before = len(d.graph)
        head.replace_input_with(0, narrow(d, head.inputs[0]))
        assert len(d.graph) > before
        d.graph.sort()
        head.outputs[0].shape = ir.Shape([d.batch, "kept", VOCABULARY])

    return build


def _kept_by_input(d, x):
    start = d.op("Neg", d.op("Unsqueeze", d.input("num_logits_to_keep", "int64", []), [0]))
    return d.op("Slice", x, start, [END], [1])


def _kept_by_indices(d, x):
    return d.op("Gather", x, d.input("logits_to_keep", "int64", ["kept"]), axis=1)


def _with_an_adapter(d, q, k, *others):
    """It has no default, so the model as it stands is the one without it."""
    width, change = d.kv_heads * d.size, k
    for name, shape in (("down", [width, "rank"]), ("up", ["rank", width])):
        change = d.op("MatMul", change, d.input(name, "fp32", shape))
    return SHIFTED.attention(d, q, d.op("Add", k, change), *others)


def _with_a_leftover(d, *arguments):
    mixed, *presents = SHIFTED.attention(d, *arguments)
    return d.op("Reshape", d.op("Tile", mixed, [1, 1, 1]), [0, d.count, -1]), *presents


def _given_totals(d):
    return d.input("totals", "int64", ["batch"])


class Paged(Decoder):
    """The same weights, with the tokens of all rows side by side."""

    def cache_input(self, name):
        return self.input(name, "fp32", ["pages", 16, self.kv_heads, self.size])

    @cached_property
    def places(self):
        lengths = [self.input(name, "int32", [name]) for name in ("cumulative", "seen")]
        return *lengths, self.input("table", "int32", ["rows", "most"])

    def attention(self, q, k, v, *pasts):
        heads = {"num_heads": self.heads, "kv_num_heads": self.kv_heads}
        name = "com.microsoft:PagedAttention"
        return self.op(name, q, k, v, *pasts, *self.places, outputs=3, **heads)

    def build(self):
        super().build()
        self.ids.shape = ir.Shape(["tokens"])
        for present, past in zip(self.graph.outputs, self.pasts[0], strict=False):
            present.shape = past.shape
        self.graph.outputs[-1].shape = ir.Shape(["tokens", VOCABULARY])


SHIFTED = HARD["an offset"]
UNROTATED = {"rotate": lambda d, x: x, "shift": SHIFT}
KINDS = {
    "a static cache": changing(Scattered, **UNROTATED),
    "a static cache that is told its totals": changing(
        Scattered, **UNROTATED, starts=lambda d: d.op("Sub", _given_totals(d), d.tokens)
    ),
    "a paged cache": changing(Paged, shift=SHIFT),
    "one row": SHIFTED.but(batch=1),
    "three rows": SHIFTED.but(batch=3),
    "one token a step": SHIFTED.but(count=1),
    "given lengths": SHIFTED.but(
        lengths=lambda d: (d.input("last", "int32", ["batch"]), d.input("width", "int32", []))
    ),
    "a pruned head": SHIFTED.but(
        build=_with_head(lambda d, x: d.op("Unsqueeze", d.op("Gather", x, -1, axis=1), [1]))
    ),
    "a sliced head": SHIFTED.but(build=_with_head(lambda d, x: d.op("Slice", x, [-1], [END], [1]))),
    "num_logits_to_keep": SHIFTED.but(build=_with_head(_kept_by_input)),
    "the indices of the logits to keep": SHIFTED.but(build=_with_head(_kept_by_indices)),
    "an adapter": SHIFTED.but(attention=_with_an_adapter),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    report = kvfuse.rewrite(written(SHIFTED, folder / "in"), folder / "fp8.onnx", kv_cache="fp8")
    return report.damage, numbers_of(folder / "fp8.onnx")


@pytest.mark.parametrize("name", KINDS)
def test_each_form_of_one_model_gets_the_same_fit_and_figures(tmp_path, plain, name):
    source, result = written(KINDS[name], tmp_path / "in"), tmp_path / "fp8.onnx"
    damage = kvfuse.rewrite(source, result, kv_cache="fp8").damage
    np.testing.assert_allclose(numbers_of(result), plain[1], rtol=1e-4)
    assert astuple(damage)[:3] == pytest.approx(astuple(plain[0])[:3], rel=0.02)


def test_short_rows_and_fixed_steps_give_the_same_figures(tmp_path):
    decoders = {
        "limited": (SHIFTED, 32),
        "static": (changing(Scattered, **UNROTATED, past_length=32, present_length=32), None),
        "stepped": (SHIFTED.but(count=1, attention=_with_a_leftover), None),
    }
    damages = [
        kvfuse.rewrite(written(d, tmp_path / name, n), tmp_path / "o.onnx", kv_cache="fp8").damage
        for name, (d, n) in decoders.items()
    ]
    assert [each.tokens for each in damages] == [256] * 3
    assert [each.kl_divergence for each in damages[1:]] == pytest.approx(
        [damages[0].kl_divergence] * 2, rel=0.02
    )


def test_a_table_that_ends_early_gets_shorter_rows(tmp_path):
    def attention(d, q, *others):
        gains = d.op("Slice", d.weight(40, 1, spread=0.5), [0], d.op("Unsqueeze", d.tokens, [0]))
        return SHIFTED.attention(d, d.op("Mul", q, gains), *others)

    source = written(SHIFTED.but(attention=attention), tmp_path / "in")
    damage = kvfuse.rewrite(source, tmp_path / "fp8.onnx", kv_cache="fp8").damage
    assert (damage.tokens, 0 < damage.kl_divergence < 0.02) == (256, True)


def test_a_model_that_takes_embeddings(tmp_path):
    def build(d):
        SHIFTED.build(d)
        (lookup,) = d.ids.consumers()
        given = d.input("inputs_embeds", "fp32", [d.batch, d.count, WIDTH])
        lookup.outputs[0].replace_all_uses_with(given)
        d.graph.remove(lookup, safe=True)
        d.graph.inputs.remove(d.ids)

    source, result = written(SHIFTED.but(build=build), tmp_path / "in"), tmp_path / "fp8.onnx"
    assert 0 < kvfuse.rewrite(source, result, kv_cache="fp8").damage.kl_divergence < 0.02
    ((_, offsets, _),) = numbers_of(result)
    np.testing.assert_allclose(offsets[0, :, 0], [SHIFT] * 2, atol=1)
    shutil.copy(export("optimum") / "tokenizer.json", source.parent)
    with pytest.raises(kvfuse.Error, match="takes embeddings"):
        kvfuse.rewrite(source, result, kv_cache="fp8", calibrate=ALICE)


def test_a_model_without_logits_is_written_only_on_request(tmp_path, plain):
    def build(d):
        SHIFTED.build(d)
        d.graph.outputs[-1].name = "hidden_states"

    source, result = written(SHIFTED.but(build=build), tmp_path / "in"), tmp_path / "fp8.onnx"
    with pytest.raises(kvfuse.Error, match=r"no output named logits.*--max-kl inf"):
        kvfuse.rewrite(source, result, kv_cache="fp8")
    assert kvfuse.rewrite(source, result, kv_cache="fp8", max_kl=math.inf).damage is None
    np.testing.assert_equal(numbers_of(result), plain[1])


def test_a_model_that_cannot_be_run_is_refused(tmp_path):
    source = PagedModel([Layer("fp16", size=16, rotary=16)]).write(tmp_path, False)
    with pytest.raises(kvfuse.Error, match=r"cannot fit .* no input named input_ids"):
        kvfuse.rewrite(source, tmp_path / "fp8.onnx", kv_cache="fp8", max_kl=math.inf)
    source = written(changing(Decoder, keys=np.inf), tmp_path / "in")
    with pytest.raises(kvfuse.Error, match=r"cannot fit .* not finite"):
        kvfuse.rewrite(source, tmp_path / "fp8.onnx", kv_cache="fp8")
    assert not (tmp_path / "fp8.onnx").exists()


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 0), ("fp16", 4), ("fp32", 8)])
def test_pieces_give_the_same_file_as_a_whole_run(tmp_path, monkeypatch, dtype, bits):
    source = write_llama(tmp_path / "in", "tiny", dtype, bits=bits).parent
    whole = kvfuse.rewrite(source, tmp_path / "whole", kv_cache="fp8")
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 20_000)
    assert kvfuse.rewrite(source, tmp_path / "pieces", kv_cache="fp8").damage == whole.damage
    assert 0 < whole.damage.kl_divergence < 0.02
    for file in (tmp_path / "whole").glob("model.onnx*"):
        assert file.read_bytes() == (tmp_path / "pieces" / file.name).read_bytes()


def test_a_given_text_is_fitted_to_and_not_measured_on(tmp_path):
    source = export("genai-fp32") / "model.onnx"
    rewrite_model(model := files.load(source))
    (tmp_path / "short.txt").write_text("Brief.")
    built_in, short, long = (
        sample_text.SampleText(source.parent, file).sample(Trial(model))
        for file in (None, tmp_path / "short.txt", ALICE)
    )
    encode = Tokenizer(source.parent).encode
    assert short.fitted.ravel()[:6].tolist() == encode("Brief.", chat=False)
    np.testing.assert_equal(short.measured, built_in.measured)
    assert short.fitted.shape == built_in.fitted.shape
    tokens = encode(ALICE.read_text("utf-8"), chat=False)
    assert long.fitted.ravel().tolist() == tokens[:4096]
    np.testing.assert_equal(long.measured, built_in.measured)


def test_pythia_comes_within_15_percent_of_its_perplexity(tmp_path, monkeypatch):
    """Over all of its 2048 positions, and over the first 512."""
    source = export("optimum", "EleutherAI/pythia-14m")
    assert kvfuse.rewrite(source, tmp_path, kv_cache="fp8").damage.kl_divergence < lossy.MAX_KL
    ids = np.array(Tokenizer(source).encode(ALICE.read_text("utf-8"), chat=False)[:2049])

    def losses(logits, first):
        return -log_softmax(logits)[np.arange(256), ids[first + 1 : first + 257]]

    exact = stock.logits_of(ids[:-1], "optimum", "EleutherAI/pythia-14m")
    cache = kvfuse.KVCache(kvfuse.session(tmp_path, "cpu"), capacity=2048)
    changes = [
        losses(cache.step(ids[None, first : first + 256])[0], first)
        - losses(exact[first : first + 256], first)
        for first in range(0, 2048, 256)
    ]
    assert max(np.exp(np.mean(changes)), np.exp(np.mean(changes[:2]))) < 1.15
    leave_unfitted(monkeypatch)
    with pytest.raises(kvfuse.Error, match="changes this model too much"):
        kvfuse.rewrite(source, tmp_path / "unfitted", kv_cache="fp8")
