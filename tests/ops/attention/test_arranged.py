"""Decode stores several rows in the order in which a quantised projection reads them."""

import numpy as np
import pytest

from kvfuse.format import codes
from tests.simulator.trace import launching
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.paged import PagedModel, PagedSequences
from tests.support.ops.sequences import start

# The bits and block of each layer's projection. Each pair has an order of its own.
FORMATS = {
    Layer(heads=4, kv_heads=1): (4, 32),
    Layer("bf16", heads=2, kv_heads=2, size=128): (4, 16),
    Layer(heads=1, kv_heads=1, size=256): (8, 32),
}


class Projected(AttentionModel):
    """By the identity, so that the result is still attention's."""

    def result(self, graph, layer, output):
        (bits, block), width = FORMATS[layer], layer.widths[0]
        identity = (np.eye(width, dtype=np.uint8) + (1 << bits - 1)).reshape(width, -1, block)
        return graph.op(
            "com.microsoft:MatMulNBits",
            output,
            graph.constant(codes.pack(identity, bits), "uint8"),
            graph.constant(np.ones(identity.shape[:2]), layer.dtype),
            K=width,
            N=width,
            bits=bits,
            block_size=block,
        )


class ProjectedPages(PagedModel):
    result = Projected.result


ALL, FIRST = Projected(list(FORMATS)), Projected(list(FORMATS)[:1])
PAGED = ProjectedPages(list(FORMATS)[:1])


@pytest.mark.parametrize(
    ("lengths", "tokens"),
    [([9], 1), ([300, 5], 1), ([0, 40, 7], 2), ([*range(19)], 1), ([3] * 5, 4)],
)
def test_no_kernel_arranges_what_decode_makes(gpu, lengths, tokens):
    rows = start(ALL, gpu, lengths, 310)
    with launching(gpu, decode=len(FORMATS), arrange=0, arrange_lines=0):
        rows.step(tokens)


def test_a_prompt_is_arranged_as_ever(gpu):
    with launching(gpu, decode=0, arrange_lines=1):
        start(FIRST, gpu, [0], 310).step(300)


@pytest.mark.parametrize(
    ("counts", "arranged"), [([1, 1, 1], 0), ([2, 0, 5], 0), ([7, 6, 8], 0), ([1, 300, 1], 1)]
)
def test_packed_rows_unless_one_is_a_prompt(gpu, counts, arranged):
    rows = PagedSequences(PAGED, gpu, [300, 0, 31], 16, 20)
    with launching(gpu, arrange=0, arrange_lines=arranged):
        rows.step(counts)
