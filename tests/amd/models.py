"""Rewritten models of the benchmarks' sizes. One layer has every kernel that the model has."""

import dataclasses

import kvfuse
from benchmarks import sparse_cases
from models.seeded import SHAPES, write_llama
from tests.ops.attention_models import AttentionModel
from tests.ops.layers import Layer
from tests.ops.paged import PagedModel

_HEADS_OF_8B = {"heads": 32, "kv_heads": 8, "size": 128}
PLAIN = AttentionModel([Layer(**_HEADS_OF_8B)])
MASKED = AttentionModel([Layer(**_HEADS_OF_8B)], lengths="width")
PAGED = PagedModel(
    [
        Layer(**_HEADS_OF_8B, packed=True, rotary=128),
        Layer(**_HEADS_OF_8B, packed=True, rotary=128, cache="fp8", scales="tensor"),
    ]
)


def sparse(folder):
    """No kernel depends on the context or on the vocabulary, so those are short."""
    folder.mkdir()
    cases = sparse_cases.cases(sparse_cases.Sizes(vocabulary=1024, contexts=(1 << 14,) * 3))
    by_name = {case.name: case for case in cases}
    return [case.save(folder / f"{number}.onnx") for number, case in enumerate(by_name.values())]


def one_layer(folder, shape, dtype="fp16", bits=0, kv_cache=None, vocabulary=256):
    shape = dataclasses.replace(SHAPES[shape], layers=1, vocabulary=vocabulary, positions=256)
    original = write_llama(folder / "original", shape, dtype, bits=bits)
    kvfuse.rewrite(original, folder / "model.onnx", kv_cache=kv_cache)
    original.with_suffix(".onnx.data").unlink()
    return folder / "model.onnx"
