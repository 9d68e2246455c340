"""Continuous batching: a waiting prompt takes a row of the cache as soon as one is free."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import kvfuse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("export", type=Path, help="a folder with model.onnx and tokenizer.json")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--tokens", type=int, default=20, help="to add to each prompt")
parser.add_argument("--rows", type=int, default=4)
parser.add_argument("--device", default="auto")
args = parser.parse_args()

tokenizer = Tokenizer.from_file(str(args.export / "tokenizer.json"))
with tempfile.TemporaryDirectory() as folder:
    kvfuse.rewrite(args.export, folder)
    session = kvfuse.session(folder, args.device)
cache = kvfuse.KVCache(session, batch=args.rows, capacity=16)

waiting = list(args.prompts)
active: dict[int, tuple[str, list[int]]] = {}  # by row: the prompt, and its answer so far
while waiting or active:
    if waiting and len(active) < args.rows:  # one prompt a round, so that decoding goes on
        row, prompt = min({*range(args.rows)} - {*active}), waiting.pop(0)
        ids = tokenizer.encode(prompt).ids
        cache.grow(len(ids) + args.tokens)
        active[row] = prompt, [cache.step([ids], rows=[row])[0, -1].argmax()]

    ids, mask = np.zeros((2, args.rows, 1), np.int64)
    for row, (prompt, answer) in list(active.items()):
        if len(answer) < args.tokens:
            ids[row], mask[row] = answer[-1], 1
        else:
            print(repr(prompt + tokenizer.decode(answer)))
            cache.reset(row)
            del active[row]
    logits = cache.step(ids, mask)
    for row, (_, answer) in active.items():
        answer.append(logits[row, 0].argmax())
