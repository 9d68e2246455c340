"""Writes a folder of small rewritten models, with whichever kvfuse is first on PYTHONPATH.

`python -m tests.released.write NAME`; see README.md.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

import kvfuse
from fixtures.exports import export

CALIBRATION = Path(__file__).parents[2] / "benchmarks" / "texts" / "workshop.txt"
RECIPES = {
    "float32": ("optimum", "mistral", {}),
    "bf16": ("dynamo23", "gemma2", {"dtype": "bf16"}),
    "fp8": ("genai-fp32", "qwen3", {"kv_cache": "fp8", "calibrate": CALIBRATION}),
    "fp8-unscaled": ("optimum", "gpt2", {"kv_cache": "fp8", "dtype": "fp16"}),
    "int4": ("genai-int4", "tiny", {}),
    "longrope": ("genai-fp32", "phi3-longrope", {}),
}
PROMPT = "Hello there"
TOKENS = 30  # past the window, and past LongRoPE's switch


def last_logits(session, tokens, heads, head_size):
    ids = np.array([tokens])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": [range(ids.size)]}
    inputs = {
        value.name: np.array(feed[value.name])
        if value.name in feed
        else np.zeros((1, heads, 0, head_size), "f2" if "16" in value.type else "f4")
        for value in session.get_inputs()
    }
    return session.run(["logits"], inputs)[0][0, -1].astype(np.float32)


def write(folder, exporter, family, options):
    from tokenizers import Tokenizer

    source = export(exporter, family)
    with tempfile.TemporaryDirectory() as scratch:
        kvfuse.rewrite(source, scratch, **options)
        # The library is a build product, and genai's config would not load without it.
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("genai_config.json", "*.so"))
    cache = kvfuse.KVCache(kvfuse.session(folder, "cpu")).layout.caches[0]
    original = ort.InferenceSession(source / "model.onnx")
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROMPT).ids
    logits = []
    for length in range(1, TOKENS + 1):
        logits.append(last_logits(original, tokens[:length], cache.heads, cache.head_size))
        if length == len(tokens) < TOKENS:
            tokens.append(int(logits[-1].argmax()))
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)


if __name__ == "__main__":
    for name, recipe in RECIPES.items():
        write(Path(__file__).parent / sys.argv[1] / name, *recipe)
