"""A small projection that alone reads one token's attention merges the splits itself."""

import functools
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.simulator.rocm import simulates
from tests.simulator.trace import tracing
from tests.support.graphs import open_session
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.paged import PagedModel, PagedSequences
from tests.support.ops.sequences import attend_to_a_sink_and_its_tail, both_ways, start


class Projected(AttentionModel):
    """By the identity, so that the result is still attention's."""

    def result(self, graph, layer, output):
        identity = graph.constant(np.eye(layer.heads * layer.size), layer.dtype)
        return graph.op("MatMul", output, identity)


class ProjectedPages(PagedModel):
    result = Projected.result


@functools.cache
def merging_kernels(model, gpu):
    """The names of the projections whose input is splits, from the source that is compiled."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KVFUSE_CACHE=cache):
        open_session(model.rewritten, gpu)
        (source,) = Path(cache).glob("kernels/*.hip")
        return set(re.findall(r"(\w+)\(\w+ p\) \{ .*Splits<", source.read_text()))


@contextmanager
def merging(model, gpu, steps=1):
    """Asserts that so many of the block's steps leave every layer's splits to its projection."""
    if not simulates(gpu):
        yield
        return
    with tracing() as trace:
        yield
    merged = [name for name in trace.kernels() if name in merging_kernels(model, gpu)]
    assert len(merged) == steps * len(model.layers)


GROUPED = Projected(
    [
        Layer(heads=1, kv_heads=1),
        Layer(heads=1, kv_heads=1, window=150, sinks="learned", cache="fp8", scales="channel"),
        Layer("bf16", heads=2, kv_heads=1, bias=(True, True)),
    ]
)
MASKED = Projected([Layer("fp32", heads=1, kv_heads=1)], "width", extras=())
SINGLE = Projected([Layer(heads=1, kv_heads=1)])
# Heads of more than 128 channels take several blocks each.
WIDE = Projected(
    [Layer(heads=1, kv_heads=1, size=256), Layer("bf16", heads=1, kv_heads=1, size=192, window=99)]
)
PAGED = ProjectedPages(
    [Layer(heads=2, kv_heads=1), Layer(heads=1, kv_heads=1, cache="fp8", scales="channel")]
)


@both_ways
@pytest.mark.parametrize("length", [0, 127, 300, 4000])
def test_any_count_of_splits(gpu, length, in_place):
    rows = start(GROUPED, gpu, [length], length + 6, in_place)
    with merging(GROUPED, gpu, steps=3):
        for tokens in (1, 1, 2, 1):
            rows.step(tokens)


@pytest.mark.parametrize("length", [0, 700])
def test_wide_heads(gpu, length):
    rows = start(WIDE, gpu, [length], length + 4)
    with merging(WIDE, gpu, steps=2):
        for tokens in (1, 2, 1):
            rows.step(tokens)


@pytest.mark.parametrize("page_size", [5, 16])
def test_one_token_of_any_paged_row(gpu, page_size):
    rows = PagedSequences(PAGED, gpu, [600, 0, 31], page_size, 610 // page_size)
    with merging(PAGED, gpu, steps=4):
        for counts in ([1, 0, 0], [0, 1, 0], [1, 1, 1], [0, 0, 1], [1, 0, 0]):
            rows.step(counts)


def test_a_shorter_row_in_the_same_buffers(gpu):
    rows = start(GROUPED, gpu, [600], 700)
    for length in (600, 20, 400):
        rows.restart([length])
        with merging(GROUPED, gpu):
            rows.step(1)


def test_splits_that_are_all_padding(gpu):
    rows = start(MASKED, gpu, [0], 400)
    rows.step(300, np.arange(300)[None] > 270)
    for is_real in (1, 0, 1):
        with merging(MASKED, gpu):
            rows.step(1, [[is_real]])


def test_splits_of_very_different_weight(gpu):
    with merging(SINGLE, gpu):
        attend_to_a_sink_and_its_tail(SINGLE, gpu)


def test_a_bad_length_leaves_no_count_to_follow(gpu):
    rows = start(GROUPED, gpu, [300], 400)
    assert "seqlens_k" in rows.refuse(1, seqlens_k=[400])
    with merging(GROUPED, gpu):
        rows.step(1)
