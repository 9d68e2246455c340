"""Checkpoints that differ in their weights, as the commits of one repository do."""

import shutil
from types import SimpleNamespace

import torch
import transformers

from fixtures.exports import checkpoint

TOKENS = 8
UNSAVEABLE = '{"temperature": 0.6, "top_p": 0.9, "top_k": 20, "length_penalty": 2.0}'


def write_version(folder, seed, dtype, family="tiny"):
    """A checkpoint of one layer, and transformers' greedy text from it."""
    shutil.copytree(checkpoint(family), folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").write_text(UNSAVEABLE)
    return SimpleNamespace(folder=folder, text=greedy_text(folder))


def greedy_text(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("Hi", return_tensors="pt").input_ids
    tokens = model.generate(ids, max_new_tokens=TOKENS, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(tokens) + "\n"
