"""Continues several prompts at once, greedily: python examples/batch.py EXPORT PROMPT..."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import kvfuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("export", type=Path, help="a folder with model.onnx and tokenizer.json")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--tokens", type=int, default=20)
parser.add_argument("--device", default="auto")
args = parser.parse_args()

tokenizer = Tokenizer.from_file(str(args.export / "tokenizer.json"))
tokenizer.enable_padding(direction="left")  # so that each row's last token is in the last column
prompts = tokenizer.encode_batch(args.prompts)

with tempfile.TemporaryDirectory() as folder:
    kvfuse.rewrite(args.export, folder)
    session = kvfuse.session(folder, args.device)
cache = kvfuse.KVCache(session, batch=len(prompts), capacity=len(prompts[0]) + args.tokens)

logits = cache.step([each.ids for each in prompts], [each.attention_mask for each in prompts])
tokens = [logits[:, -1:].argmax(axis=-1)]
while len(tokens) < args.tokens:
    tokens.append(cache.step(tokens[-1]).argmax(axis=-1))

for prompt, row in zip(args.prompts, np.hstack(tokens).tolist(), strict=True):
    print(repr(prompt + tokenizer.decode(row)))
