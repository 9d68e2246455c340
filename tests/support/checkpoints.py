"""Tiny checkpoints to build, and transformers' float32 logits for them."""

import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvfuse
from fixtures.exports import checkpoint
from fixtures.families import WINDOW
from kvfuse.rewriting.building import build
from tests.support.graphs import assert_close

TOKENS = np.random.default_rng(0).integers(3, 100, 3 * WINDOW).tolist()


def copy_of(family, folder, **settings):
    """A seeded checkpoint, with these changes to its config."""
    shutil.copytree(checkpoint(family), folder)
    return configure(folder, **settings)


def configure(folder, **settings):
    """A setting of `...` is removed."""
    config = json.loads((folder / "config.json").read_text()) | settings
    kept = {name: value for name, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def tensors_of(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def store(folder, tensors, name="model.safetensors"):
    copies = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(copies, folder / name, {"format": "pt"})
    return folder


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def expected(model, tokens=TOKENS):
    """[tokens, vocabulary], in one pass. `model` may be its folder."""
    model = model if isinstance(model, torch.nn.Module) else load(model)
    return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


def built(folder, **options):
    build(folder, out := folder.with_name(f"{folder.name}-built"), **options)
    return out


def decoded(model, device="cpu", tokens=TOKENS):
    """[tokens, vocabulary]: from a prompt, and then a token at a time."""
    cache = kvfuse.KVCache(kvfuse.session(model, device), 1, len(tokens) + 3)
    steps = [tokens[:-3], *([token] for token in tokens[-3:])]
    return np.concatenate([cache.step(np.array([step]))[0] for step in steps])


def check(folder, reference=None, tolerance=1e-5, device="cpu", **options):
    """Builds a checkpoint, and holds it to what transformers makes of it, or of `reference`."""
    logits = decoded(out := built(folder, **options), device)
    assert_close(logits, expected(reference or folder), tolerance, "logits")
    return out
