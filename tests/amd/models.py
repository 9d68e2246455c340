"""Rewritten models with the benchmarks' kernels, but few layers and a short vocabulary."""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir

from benchmarks import attention_cases, attention_chain, sparse_cases
from fixtures.op_graphs import OpGraph
from fixtures.seeded import SHAPES, write_llama
from kvfuse.format import files, ops
from kvfuse.graph_passes.convert.fp8_cache import Fit
from kvfuse.graph_passes.pipeline import convert_model, rewrite_model
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.paged import PagedModel

_VOCABULARY = 1 << 14
_SHAPES = ("smollm2-135m", "llama-3.2-1b", "llama-3.1-8b")
_OTHER_FORMS = ({"dtype": "bf16"}, {"bits": 4, "has_fp8_cache": True})
_HEADS_OF_8B = {"heads": 32, "kv_heads": 8, "size": 128}
_MASKED = AttentionModel([Layer(**_HEADS_OF_8B)], lengths="width")
_PAGED = PagedModel(
    [
        Layer(**_HEADS_OF_8B, packed=True, rotary=128),
        Layer(**_HEADS_OF_8B, packed=True, rotary=128, cache="fp8", scales="tensor"),
    ]
)


def of_benchmarks(folder):
    paths = (folder / str(number) / "model.onnx" for number in itertools.count())

    def new_path():
        path = next(paths)
        path.parent.mkdir()
        return path

    llamas = [*((shape, {}) for shape in _SHAPES), (_SHAPES[-1], {"bits": 4})]
    llamas += itertools.product(_SHAPES, _OTHER_FORMS)
    sizes = sparse_cases.Sizes(vocabulary=1024, contexts=(1 << 14,) * 3)
    sparse = {case.name: case for case in sparse_cases.cases(sizes)}
    heads = {case._replace(batch=1, context=0) for case in attention_cases.DECODE}
    chains = itertools.product(heads, attention_chain.CACHE_TYPES, (False, True))
    return [
        *(_llama(new_path(), shape, **form) for shape, form in llamas),
        *(case.save(new_path()) for case in sparse.values()),
        *(_chain(new_path(), *form) for form in chains),
        _draft_head(new_path()),
        _int4_product(new_path()),
        _MASKED.rewritten,
        _PAGED.rewritten,
    ]


def _llama(path, shape, dtype="fp16", bits=0, has_fp8_cache=False):
    """Two layers, as the last has kernels of its own."""
    shape = dataclasses.replace(SHAPES[shape], layers=2, vocabulary=_VOCABULARY, positions=256)
    original = write_llama(path.parent / "original", shape, dtype, bits=bits)
    model = files.load(original)
    files.open_external_data(original, model)
    report = rewrite_model(model)
    if has_fp8_cache:  # no kernel depends on the scales, and fitting them is slow
        ones = np.ones((shape.kv_heads, shape.head_size), np.float32)
        appends = filter(ops.APPEND.matches, model.graph)
        convert_model(model, report, None, dict.fromkeys(appends, Fit(ones, ones, ones)))
    files.save(model, path)
    original.with_suffix(".onnx.data").unlink()
    return path


def _chain(path, case, cache, paged):
    ir.save(attention_chain.chain_model(case, cache, paged, layers=1), path)
    return path


def _draft_head(path):
    weight = np.zeros((_VOCABULARY, 5120), ir.DataType.BFLOAT16.numpy())
    return _product(path, np.float32, 5120, {"weight": weight})


def _int4_product(path):
    codes = np.zeros((14336, 128, 16), np.uint8)
    weights = {"codes": codes, "scales": np.ones(codes.shape[:2], np.float16)}
    return _product(path, np.float16, 4096, weights, bits=4, block_size=32)


def _product(path, dtype, width, weights, **settings):
    graph = OpGraph(x=dtype)
    for name, array in weights.items():
        graph.constant(name, array)
    settings |= {"in_features": width, "out_features": len(array), "widths": [len(array)]}
    graph.add(ops.PROJECT, ["x", *weights], {"y": dtype}, **settings)
    return graph.save(path)
