"""Over a long cache, one block sums all the values of a wide head, to read its keys once."""

import re

import pytest

from tests.simulator.trace import tracing
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import start

WIDE = AttentionModel(
    [
        Layer("fp16", heads=8, kv_heads=2, size=256, sinks="learned"),
        Layer("fp16", heads=6, kv_heads=3, size=192, cache="fp8", scales="channel"),
    ]
)


def test_long_and_short_rows(gpu, pytestconfig):
    capacity = 20000 if pytestconfig.getoption("--gpu") else 1024
    rows = start(WIDE, gpu, [capacity // 3, 2], capacity)
    for tokens in (1, 2, 1):
        rows.step(tokens)


@pytest.mark.simulator
def test_a_long_cache_has_kernels_of_its_own():
    def decoders(capacity):
        rows = start(WIDE, "gpu:1", [3, 2], capacity)
        with tracing() as trace:
            rows.step(1)
        return {*re.findall(r"decode_\d+", " ".join(trace.details("launch", "replayed")))}

    assert len(decoders(64) | decoders(1024)) == 4
