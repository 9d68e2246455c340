"""`verify` at far positions. A wrong rewrite is that of the same decoder without some detail."""

import json
from functools import cached_property

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from kvfuse.tools.comparison import far, made_up_past
from kvfuse.tools.comparison.thresholds import thresholds
from tests.graph_passes.attention.test_group_query import having
from tests.graph_passes.attention.test_ops import Scattered
from tests.support.passes.decoders import Decoder

MODES = {"copying", "in place", "no library"}
ROWS = 4096
SHORT = 512  # a limit that the simulated GPU reaches quickly


class Plain(Decoder):
    layers = 2

    @cached_property
    def places(self):
        """[B,1,S,1]"""
        return self.op("Unsqueeze", self.cast(self.positions, "FLOAT"), [1, 3])

    def beyond(self, position, factor):
        return self.op("Where", self.op("Greater", self.places, float(position)), factor, 1.0)

    def row_of(self, table):
        """As Qwen-1 reads its table: by slot, not by position_ids."""
        ends = (self.op("Unsqueeze", end, [0]) for end in (self.past, self.total))
        return self.op("Slice", self.constant(table.reshape(1, 1, -1, 1), "fp32"), *ends, [2])


def on_queries(factor):
    return Plain.but(
        rotate=lambda d, x: d.op("Mul", Plain.rotate(d, x), factor(d)), rotate_key=Plain.rotate
    )


def rotating_by(position):
    return Plain.but(angles=lambda d: d.op("Mul", position(d), d.frequencies))


def window(size):
    return Plain.but(causal=lambda d: d.op("And", Plain.causal.func(d), near(d, size)))


def near(d, size):
    return d.op("Greater", d.keys, d.op("Sub", d.queries, size))


def grouped(size, rows=2 * ROWS):
    def tables(d):
        return dict(zip(("cos_cache", "sin_cache"), d.tables(rows), strict=True))

    return having(tables, local_window_size=size).but(layers=2)


def quartered(d):
    return d.op("Div", d.places, 4.0)


def growing_waves(d):
    gain = d.op("Max", d.op("Div", d.op("Log", d.op("Add", d.places, 1.0)), 9.0), 1.0)
    return [d.op("Mul", wave, gain) for wave in Plain.waves.func(d)]


def distant_scores(d, scores):
    return d.op("Mul", scores, d.op("Where", d.op("Greater", d.distance, 9000), 0.24, 0.25))


LOG_N = np.maximum(np.log(np.arange(1, ROWS + 1)) / np.log(2048), 1)
BUMP = 1 + 0.05 * (abs(np.arange(ROWS) - 3050) < 50)
# The original, what was rewritten in its place, and a threshold that tells them apart.
MUTANTS = {
    "log n queries": (on_queries(lambda d: d.row_of(LOG_N)), Plain, 2048),
    "a bump in a table": (on_queries(lambda d: d.row_of(BUMP)), Plain, 3100),
    "keys": (
        Plain.but(rotate_key=lambda d, x: d.op("Mul", d.rotate(x), d.beyond(5000, 1.05))),
        Plain,
        5000,
    ),
    "scores": (Plain.but(scale=distant_scores), Plain, 9000),
    "clamped rotation": (
        rotating_by(lambda d: d.op("Min", quartered(d), 1535.0)),
        rotating_by(quartered),
        6140,
    ),
    "amplitude": (Plain.but(waves=growing_waves), Plain, 8102),
    "no window": (window(4096), Plain, 4096),
    "a wider window": (window(4096), window(4097), 4096),
    "a narrower window attribute": (grouped(4096), grouped(4095), 4096),
}


def verified(folder, original, source=None, device="cpu", config=None, dtype=None):
    path = original().save(folder / "original.onnx")
    kvfuse.rewrite((source or original)().save(folder / "source.onnx"), folder / "out.onnx", dtype)
    if config:
        (folder / "config.json").write_text(json.dumps({"max_position_embeddings": config}))
    return kvfuse.verify(path, folder / "out.onnx", device)


def failures(result):
    return {(check.mode, check.stage) for check in result.checks if not check.passed}


@pytest.mark.parametrize("name", MUTANTS)
def test_what_differs_only_far_out_fails_in_every_mode(name, tmp_path):
    original, source, threshold = MUTANTS[name]
    result = verified(tmp_path, original, source, config=2 * threshold)
    assert failures(result) == {(mode, far.FAR) for mode in MODES}, str(result)
    assert result.far_lengths[-1] > threshold
    found = thresholds(ir.load(tmp_path / "original.onnx"))
    assert any(abs(each - threshold) <= 1 + threshold / 5000 for each in found), found


def test_it_shows_in_16_bits_too(tmp_path):
    result = verified(tmp_path, *MUTANTS["clamped rotation"][:2], dtype="bf16")
    assert failures(result) == {(mode, far.FAR) for mode in MODES}, str(result)


def test_a_threshold_past_the_configs_limit_is_passed_too(tmp_path):
    assert not verified(tmp_path, *MUTANTS["keys"][:2], config=512).passed


@pytest.mark.parametrize("decoder", [window(300), grouped(300, SHORT)], ids=["concat", "grouped"])
def test_a_right_rewrite_passes_at_the_configs_limit(decoder, tmp_path, device):
    result = verified(tmp_path, decoder, device=device, config=SHORT)
    assert (result.passed, result.skipped) == (True, {}), str(result)
    assert {300, SHORT} <= {*result.far_lengths}
    assert {check.mode for check in result.checks if check.stage == far.FAR} == MODES


def test_a_static_cache_is_checked_when_nearly_full(tmp_path):
    result = verified(tmp_path, Scattered, config=SHORT)
    assert (result.passed, result.far_lengths[-1]) == (True, SHORT), str(result)


def test_the_rounding_of_large_angles_is_not_blamed(tmp_path):
    """A third of each position times a frequency, against each position times a third of one."""
    original = rotating_by(lambda d: d.op("Div", d.places, 3.0))
    source = Plain.but(frequencies=lambda d: Plain.frequencies.func(d) / np.float32(3))
    result = verified(tmp_path, original, source, config=2**15)
    assert result.passed, str(result)
    assert result.limit == 1e-4 < result.worst()


def test_nor_is_that_of_a_sum_over_a_long_past(tmp_path):
    result = verified(tmp_path, grouped(-1, rows=2**17), config=2**17)
    assert (result.passed, result.far_lengths[-1]) == (True, 2**17), str(result)


@pytest.fixture
def buffers(monkeypatch):
    """Bounds under which two layers cannot each have SHORT slots. Lists the pasts of each step."""
    run, sizes = made_up_past._run, []

    def counted(session, cache, step, pasts, *rest):
        pasts = list(pasts)
        sizes.append(sum(step.past * Plain.kv_heads * Plain.size for _ in pasts))
        return run(session, cache, step, iter(pasts), *rest)

    monkeypatch.setattr(far, "MOST_HELD", SHORT * 2 * Plain.kv_heads * Plain.size)
    monkeypatch.setattr(made_up_past, "_run", counted)
    yield
    assert far.MOST_HELD * 0.98 < max(sizes) <= far.MOST_HELD


@pytest.mark.usefixtures("buffers")
@pytest.mark.parametrize("decoder", [window(300), grouped(300, SHORT)], ids=["concat", "grouped"])
def test_layers_share_a_past_that_would_be_too_large(decoder, tmp_path, device):
    result = verified(tmp_path, decoder, device=device, config=SHORT)
    assert (result.passed, result.skipped) == (True, {}), str(result)
    assert result.far_lengths[-1] == SHORT


@pytest.mark.usefixtures("buffers")
def test_a_shared_past_shows_a_wrong_model(tmp_path):
    result = verified(tmp_path, grouped(300, SHORT), grouped(301, SHORT))
    assert failures(result) == {(mode, far.FAR) for mode in MODES}, str(result)


@pytest.mark.usefixtures("buffers")
def test_position_ids_go_on_where_the_past_cannot_and_it_says_so(tmp_path):
    result = verified(tmp_path, on_queries(lambda d: d.beyond(100_000, 1.5)), Plain)
    assert failures(result) == {(mode, far.FAR) for mode in MODES}, str(result)
    assert list(result.skipped) == ["a past of over 512 tokens"]


def test_a_model_that_refuses_its_configs_limit_is_checked_at_its_own(tmp_path):
    result = verified(tmp_path, grouped(-1, SHORT), config=2 * SHORT)
    assert (result.passed, result.far_lengths[-1]) == (True, SHORT), str(result)
    assert "cannot run the original" in result.skipped["positions past 512"]
