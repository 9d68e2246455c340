"""A seeded decoder with DeepSeek-V4.1's indexer arrangement, written in kvfuse's ops."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from kvfuse.graph_passes import files, ops
from kvfuse.graph_passes.layout import METADATA_KEY, STATES, Layout

from .checkpoints import write_tokenizer
from .op_graphs import OpGraph
from .seeded import NORM_EPSILON
from .sparse_weights import SparseShape, Weights, frequencies, seeded_weights

_CACHES = {"qkv": ("key", "value"), "index": ("index_key", "index_value")}


def write_sparse_decoder(folder: Path, shape: SparseShape, weights: Weights) -> Path:
    """Writes the model, its Markov head, and a tokenizer with one token a character."""
    model = _Decoder(shape, weights).model()
    model.metadata_props[METADATA_KEY] = Layout.of(model, unfused_layers=0).to_json()
    files.save(model, folder / "model.onnx")
    files.save(_MarkovHead(shape, weights).model(), folder / files.HEAD_FILE)
    write_tokenizer(folder, shape.vocabulary)
    return folder


class _Weighted(OpGraph):
    def __init__(self, shape: SparseShape, weights: Weights, **inputs: Any) -> None:
        super().__init__(**inputs)
        self.shape, self.weights, self.dtype = shape, weights, weights["embedding"].dtype
        self.onnx_type = int(ir.DataType.from_numpy(self.dtype))

    def weight(self, name: str) -> str:
        self.constant(name, self.weights[name])
        return name

    def project(self, x: str, name: str, *widths: int, result: str = "") -> list[str]:
        """With an RMS norm first, if the matrix has one."""
        outputs, inputs = self.weights[name].shape
        parts = [result] if result else [f"_{name}.{i}" for i in range(len(widths) or 1)]
        gain = self.weight(f"{name}.norm") if f"{name}.norm" in self.weights else ""
        self.add(
            ops.PROJECT,
            [x, self.weight(name), "", "", "", gain],
            dict.fromkeys(parts, self.dtype),
            **{"in_features": inputs, "out_features": outputs, "widths": widths or (outputs,)},
            **{"norm": "rms" if gain else "", "epsilon": NORM_EPSILON},
        )
        return parts


class _Decoder(_Weighted):
    def __init__(self, shape: SparseShape, weights: Weights) -> None:
        sizes = {"qkv": shape.head_size, "index": shape.index_size}
        pasts = {
            f"past_key_values.{layer}.{name}": sizes[part]
            for layer in range(len(shape.layers))
            for part, names in _CACHES.items()
            for name in names
        }
        caches = dict.fromkeys(pasts, weights["embedding"].dtype)
        super().__init__(shape, weights, input_ids=np.int64, attention_mask=np.int64, **caches)
        self.declare("input_ids", "batch", "tokens")
        self.declare("attention_mask", "batch", "total")
        for name, size in pasts.items():
            self.declare(name, "batch", 1, "past", size)

        self._describe_rows()
        self.add(
            ops.LOCATE,
            ["input_ids", "attention_mask", *[""] * 8, *pasts],
            {"_spans": np.int32, "_slots": np.int64, "_occupied": bool},
            mask_counts=1,
        )
        for part, size in sizes.items():
            self.constant(f"{part}.frequencies", frequencies(size))
            angles = dict.fromkeys([f"_{part}.cos", f"_{part}.sin"], np.float32)
            self.add(ops.ROTARY_ANGLES, ["_slots", f"{part}.frequencies"], angles)
        # A request's part of a cache is one page, and `occupied` has the shape [pages, page size].
        self._pages = ["_requests", "_table", "_occupied"]
        lists = {f"_window.{name}": np.int32 for name in ops.WINDOW_SLOTS.outputs}
        self.add(ops.WINDOW_SLOTS, [*self._pages, "", "_positions"], lists, window=shape.window)

        x, self._candidates = "_embedded", ""
        self.add(
            ops.EMBED,
            ["input_ids", self.weight("embedding")],
            {x: self.dtype},
            **{"in_features": shape.hidden, "out_features": shape.vocabulary, "to": self.onnx_type},
        )
        for layer in range(len(shape.layers)):
            x = self._layer(x, layer)
        self.project(x, "head", result="logits")
        self.declare(STATES, "batch", "tokens", shape.hidden)
        self.declare("logits", "batch", "tokens", shape.vocabulary)

    def _describe_rows(self) -> None:
        """Each token's request, position and end, in standard nodes that need only the inputs."""
        for name, value in {"0": 0, "1": 1, "[0]": [0], "[1]": [1]}.items():
            self.constant(name, np.array(value, np.int64))
        step, int32 = self.standard, ir.DataType.INT32
        step("Shape", ["input_ids"], "_shape", np.int64)
        step("Expand", ["1", "_shape"], "_ones", np.int64)
        step("CumSum", ["_ones", "0"], "_rows", np.int64, exclusive=1)
        step("Cast", ["_rows"], "_requests", np.int32, to=int32)
        step("Slice", ["_requests", "[0]", "[1]", "[1]"], "_table", np.int32)
        step("ReduceSum", ["attention_mask", "[1]"], "_totals", np.int64)
        step("ReduceSum", ["_ones", "[1]"], "_counts", np.int64)
        step("Sub", ["_totals", "_counts"], "_earlier", np.int64)
        step("Max", ["_earlier", "0"], "_starts", np.int64)  # a first prompt may be padded
        step("CumSum", ["_ones", "1"], "_columns", np.int64, exclusive=1)
        step("Add", ["_starts", "_columns"], "_positions", np.int64)
        step("Add", ["_positions", "1"], "_long_ends", np.int64)
        step("Cast", ["_long_ends"], "_ends", np.int32, to=int32)

    def _layer(self, x: str, layer: int) -> str:
        shape, own = self.shape, f"_{layer}."
        lists = {own + name: np.int32 for name in ops.PACK_SLOTS.outputs}
        self.add(ops.PACK_SLOTS, [self._select(x, layer), *self._pages], lists)
        parts = self.project(x, f"{layer}.qkv", *shape.widths["qkv"])
        stored = self._append(layer, "qkv", parts, shape.heads, shape.head_size)
        self.add(
            ops.SLOT_ATTENTION,
            [*stored, own + "slots", own + "offsets", "_window.slots", "_window.offsets"],
            {own + "mixed": self.dtype},
            **{"num_heads": shape.heads, "kv_num_heads": 1, "head_size": shape.head_size},
            scale=shape.head_size**-0.5,
        )
        update = self.project(own + "mixed", f"{layer}.out")
        x = self._pointwise("Add x0 x1", [*update, x], own + "attended")
        parts = self.project(x, f"{layer}.up", *shape.widths["up"])
        gated = self._pointwise("Sigmoid x0;Mul x0 t0;Mul t1 x1", parts, own + "gated")
        result = STATES if layer + 1 == len(shape.layers) else own + "result"
        return self._pointwise("Add x0 x1", [*self.project(gated, f"{layer}.down"), x], result)

    def _select(self, x: str, layer: int) -> str:
        shape, own, kind = self.shape, f"_{layer}.", self.shape.layers[layer]
        query, key, weights = self.project(x, f"{layer}.index", *shape.widths["index"])
        heads, size = shape.index_heads, shape.index_size
        # Append stores keys and values together; these values are never read.
        query, keys, _ = self._append(layer, "index", [query, key, key], heads, size)
        scored, settings = [query, weights, keys, "_ends"], {"num_heads": heads, "head_size": size}
        logits, blocks = own + "logits", {"block_size": shape.block_size}
        if kind == "consumer":
            scored += ["", "", "", self._candidates]
            results = {logits: np.float32, own + "tokens": np.int32}
            self.add(ops.CANDIDATE_LOGITS, scored, results, **settings, **blocks)
            ranked = [logits, "", own + "tokens"]
        else:
            self.add(ops.INDEXER_LOGITS, scored, {logits: np.float32}, **settings)
            ranked = [logits, "_ends"]
        if kind == "source":
            self._candidates, blocks["count"] = own + "candidates", shape.candidate_blocks
            self.add(ops.CANDIDATE_BLOCKS, ranked, {self._candidates: np.int32}, **blocks)
        most = shape.candidate_blocks * shape.block_size if kind == "consumer" else shape.top_k
        best = {own + "best": np.float32, own + "chosen": np.int64}
        self.add(ops.SELECT_TOP, ranked, best, k=min(shape.top_k, most), sorted=0)
        return own + "chosen"

    def _append(self, layer: int, part: str, qkv: list[str], heads: int, size: int) -> list[str]:
        pasts = [f"past_key_values.{layer}.{name}" for name in _CACHES[part]]
        presents = [f"present.{layer}.{name}" for name in _CACHES[part]]
        results = [f"_{layer}.{part}.query", *presents]
        self.add(
            ops.APPEND,
            [*qkv, *pasts, "_spans", "_occupied", f"_{part}.cos", f"_{part}.sin"],
            dict.fromkeys(results, self.dtype),
            **{"num_heads": heads, "kv_num_heads": 1, "head_size": size, "rotary_size": size},
        )
        for name in presents:
            self.declare(name, "batch", 1, "capacity", size)
        return results

    def _pointwise(self, formula: str, inputs: list[str], result: str) -> str:
        self.add(ops.POINTWISE, inputs, {result: self.dtype}, formula=formula, to=self.onnx_type)
        return result


class _MarkovHead(_Weighted):
    def __init__(self, shape: SparseShape, weights: Weights) -> None:
        inputs = {"state": weights["embedding"].dtype, "anchors": np.int64}
        noise = {"temperatures": np.float32, "seeds": np.int64, "positions": np.int64}
        super().__init__(shape, weights, **inputs, **noise)
        self.standard("Add", ["state", self.weight("draft.steps")], "_steps", self.dtype)
        base = self.project("_steps", "draft.head")
        matrices = self.weight("draft.embedding"), self.weight("draft.projection")
        self.add(
            ops.MARKOV_SAMPLE,
            [*base, "anchors", *matrices, *noise],
            {"tokens": np.int64, "_logits": self.dtype},
            steps=shape.draft_tokens,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_sparse_decoder(parser.parse_args().folder, SparseShape(), seeded_weights(SparseShape()))
