"""Products on matrix units in every format, at sizes that fit no tile or step, against float64."""

import ml_dtypes
import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import codes, ops
from tests.simulator.trace import launching, taking_a_taller_tile
from tests.support.buffers import Buffers
from tests.support.graphs import TOLERANCES, TYPES, assert_close, open_session, typed

NO_BLAS = (("ep.kvfuse.blas", "off"),)
# The type, the format, its bits, block and zero points, the depth and the width.
FORMS = [
    ("fp16", None, 16, 0, None, 584, 70),
    ("fp16", "int", 4, 32, None, 1024, 600),
    ("fp16", "int", 4, 32, "codes", 1120, 45),  # rows of scales start between words
    ("bf16", "int", 4, 128, "codes", 1152, 40),
    ("fp16", "int", 4, 96, "numbers", 776, 33),  # blocks straddle steps, and runs are one chunk
    ("fp16", "int", 8, 1024, "codes", 1024, 38),  # one block a row
    ("bf16", "fp8", 8, 128, None, 640, 300),
    ("bf16", "mxfp4", 4, 32, None, 736, 50),
]


def quantised(random, dtype, kind, bits, block, zeros, depth, width):
    """The node's inputs after x, and the numbers that they stand for."""
    shape = width, -(-depth // block)
    drawn = random.integers(1 << bits, size=(*shape, block), dtype=np.uint8)
    scales = typed(random.uniform(0.5, 1.5, shape) / (1 << bits), dtype)
    inputs = {}
    if kind == "fp8":
        drawn[drawn & 127 == 127] = 0  # NaN
        numbers = drawn.view(ml_dtypes.float8_e4m3fn).astype(float)
    elif kind == "mxfp4":
        numbers = drawn.view(ml_dtypes.float4_e2m1fn).astype(float)
        scales = random.integers(120, 125, shape, np.uint8).view(ml_dtypes.float8_e8m0fnu)
    else:
        points = np.full(shape, 1 << bits - 1)
        if zeros == "codes":
            points = random.integers(1 << bits, size=shape, dtype=np.uint8)
            inputs["zeros"] = codes.pack(points, bits)
        elif zeros:
            inputs["zeros"] = points = random.uniform(0, 1 << bits, shape).astype(np.float32)
        numbers = drawn.astype(float) - points[..., None]
    weight = (numbers * scales.astype(float)[..., None]).reshape(width, -1)[:, :depth]
    scales = scales.view(np.uint8) if kind == "mxfp4" else scales
    return {"codes": codes.pack(drawn, bits), "scales": scales} | inputs, weight


class Product:
    def __init__(self, folder, device, dtype, kind, bits, block, zeros, depth, width):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        settings = {"in_features": depth, "out_features": width, "widths": (width,)}
        if kind:
            inputs, self.weight = quantised(
                self.random, dtype, kind, bits, block, zeros, depth, width
            )
            settings |= {"format": kind, "bits": bits, "block_size": block}
        else:
            inputs = {"weight": typed(self.random.normal(0, 0.1, (width, depth)), dtype)}
            self.weight = inputs["weight"].astype(float)
        graph = OpGraph(x=TYPES[dtype].numpy())
        for name, array in inputs.items():
            graph.constant(name, array)
        graph.add(ops.PROJECT, ["x", *inputs], {"y": TYPES[dtype].numpy()}, **settings)
        self.session = open_session(graph.save(folder / "model.onnx"), device, NO_BLAS)

    def check(self, rows):
        width, depth = self.weight.shape
        x = typed(self.random.normal(size=(1, rows, depth)), self.dtype)
        buffers = Buffers(self.session)
        buffers.feed("x", x)
        buffers.expect("y", (1, rows, width), x.dtype)
        buffers.run()
        expected = x.astype(float) @ self.weight.T
        assert_close(buffers["y"], expected, TOLERANCES[self.dtype], f"{rows} rows")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_format_and_height_of_tile(gpu, form, tmp_path, pytestconfig):
    product = Product(tmp_path, gpu, *form)
    on_hardware = (9, *range(16, 129, 16), 200, 1000, 9000)
    for rows in (1, 7, 17, 70, *(on_hardware if pytestconfig.getoption("--gpu") else ())):
        with launching(gpu, project_staged=int(rows > 16)):
            product.check(rows)


@pytest.mark.parametrize(("rows", "cuts"), [(17, 1), (512, 0), (520, 1)])
def test_tiles_that_would_leave_blocks_idle_are_cut(gpu, rows, cuts, tmp_path):
    """512 rows are a tile for each of the simulator's 8 multiprocessors."""
    product = Product(tmp_path, gpu, "fp16", "int", 4, 32, None, 8192 if cuts else 512, 100)
    with launching(gpu, project_staged=1, finish_stripes=cuts):
        product.check(rows)


@pytest.mark.parametrize("width", [250, 251])
def test_tall_tiles_with_widths_whose_pairs_cannot_be_joined(gpu, width, tmp_path):
    product = Product(tmp_path, gpu, "fp16", "int", 4, 32, None, 256, width)
    with taking_a_taller_tile(gpu, than=lambda: product.check(17)):
        product.check(500)
