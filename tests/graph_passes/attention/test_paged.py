"""PagedAttention. ORT has no CPU kernel for it, so the same model's dense export is the oracle."""

import runpy
import sys

import numpy as np
import pytest

import kvfuse
from fixtures.exports import checkpoint, export
from kvfuse.format import files
from tests.support.buffers import Buffers, poison
from tests.support.graphs import assert_close, open_session
from tests.support.passes.comparing import Rewritten
from tests.support.passes.decoders import Decoder

FAMILY, PAGE_SIZE, HEADS = "qwen3", 16, (2, 16)
PAGES = np.array([[3, 0], [1, 4]], np.int32)


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("paged"), tmp_path_factory.mktemp("rewritten")
    options = ["-p", "fp16", "-e", "cuda", "-i", checkpoint(FAMILY), "-o", source, "-c", source]
    with pytest.MonkeyPatch.context() as patch:
        arguments = ["", *map(str, options), "--extra_options", "use_paged_attention=true"]
        patch.setattr(sys, "argv", arguments)
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    report = kvfuse.rewrite(source, folder)
    assert (report.fused_layers, report.layers, report.declined) == (2, 2, [])
    return folder / "model.onnx"


def _dense_logits(ids):
    session = open_session(export("genai-fp32", FAMILY) / "model.onnx", "bodies")
    feeds = {v.name: np.zeros((1, HEADS[0], 0, HEADS[1]), "f") for v in session.get_inputs()}
    feeds |= {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
    return session.run(["logits"], feeds)[0][0]


def test_genais_paged_export_gives_the_dense_exports_logits(paged, backend):
    ids = np.random.default_rng(0).integers(100, size=(2, 24))
    expected = [_dense_logits(row) for row in ids]
    session = open_session(paged, backend)
    if backend.startswith("gpu"):
        assert kvfuse.cpu_nodes(session) == {}
    buffers, lengths = Buffers(session), np.zeros(2, np.int32)
    for value in session.get_inputs():
        if value.name.startswith("past_key_values"):
            buffers.feed(value.name, poison((5, PAGE_SIZE, *HEADS), np.float16))
            buffers.share(value.name.replace("past_key_values", "present"), value.name)
        elif value.name == "attention_metadata":
            buffers.feed(value.name, np.zeros(value.shape, np.int32))
    for counts in ([15, 3], [1, 1], [1, 0], [4, 18]):
        spans = [slice(start, start + count) for start, count in zip(lengths, counts, strict=True)]
        buffers.feed("input_ids", np.concatenate([ids[0, spans[0]], ids[1, spans[1]]]))
        buffers.feed("block_table", PAGES)
        buffers.feed("cumulative_sequence_lengths", np.cumsum([0, *counts], dtype=np.int32))
        buffers.feed("past_sequence_lengths", lengths)
        wanted = np.concatenate([expected[0][spans[0]], expected[1][spans[1]]])
        buffers.expect("logits", wanted.shape, np.float16)
        buffers.run()
        assert_close(buffers["logits"], wanted, 2e-2, f"{counts} from {lengths}")
        lengths += counts


def test_the_head_norms_before_it_are_taken_in(paged):
    assert {node.domain for node in files.load(paged).graph} == {"ai.kvfuse"}


class Paged(Decoder):
    slot_mapping, outputs = False, 3

    def settings(self):
        return {}

    def build(self):
        qkv = self.input("qkv", "fp16", ["tokens", 8 * self.size])
        shape = ["pages", PAGE_SIZE, *HEADS]
        caches = [self.input(name, "fp16", shape) for name in ("keys", "values")]
        lengths = [self.input(name, "int32", [name]) for name in ("offsets", "past")]
        table = self.input("table", "int32", ["batch", "most"])
        slots = self.input("slots", "int32", ["tokens"]) if self.slot_mapping else None
        results = self.op(
            "com.microsoft:PagedAttention",
            *(qkv, None, None, *caches, *lengths, table, None, None, slots),
            outputs=self.outputs,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            **self.settings(),
        )
        for index, value in enumerate(results if self.outputs > 1 else [results]):
            self.output(value, f"output{index}", "fp16", shape if index else ["tokens", 64])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"slot_mapping": True}, "slot_mapping"),
        ({"outputs": 1}, "key_cache_out"),
        ({"settings": lambda d: {"kv_cache_layout": "LATENT"}}, "LATENT"),
        ({"settings": lambda d: {"rotary_offset": 8}}, "rotary_offset"),
        ({"settings": lambda d: {"k_cache_dtype": "int4"}}, "int4"),
    ],
)
def test_declined(changes, reason):
    Rewritten(Paged.but(**changes)).assert_declined("PagedAttention", reason)
