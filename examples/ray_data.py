"""Continues each line of a file on Ray Data actors, and prints one JSON object for each."""

import argparse
import json
from pathlib import Path

import numpy as np
import ray
from tokenizers import Tokenizer

import kvfuse


class Continue:
    """Each actor opens the model once, and decodes a batch of prompts together."""

    def __init__(self, model: Path, device: str, tokens: int) -> None:
        self.session, self.tokens = kvfuse.session(model, device), tokens
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.tokenizer.enable_padding(direction="left")  # each last token is in the last column

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        prompts = self.tokenizer.encode_batch(batch["prompt"].tolist())
        cache = kvfuse.KVCache(self.session, len(prompts), len(prompts[0]) + self.tokens)
        logits = cache.step([row.ids for row in prompts], [row.attention_mask for row in prompts])
        tokens = [logits[:, -1:].argmax(axis=-1)]
        while len(tokens) < self.tokens:
            tokens.append(cache.step(tokens[-1]).argmax(axis=-1))
        texts = self.tokenizer.decode_batch(np.hstack(tokens).tolist())
        return batch | {"continuation": np.array(texts, object)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a rewritten folder, at the same path on every node")
parser.add_argument("prompts", type=Path, help="a text file")
parser.add_argument("--tokens", type=int, default=20)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--actors", type=int, default=2)
parser.add_argument("--gpus", action="store_true", help="give each actor a GPU")
args = parser.parse_args()

ray.init(include_dashboard=False, log_to_driver=False)  # RAY_ADDRESS names a running cluster
lines = filter(str.strip, args.prompts.read_text("utf-8-sig").splitlines())
results = ray.data.from_items([{"prompt": line} for line in lines]).map_batches(
    Continue,
    fn_constructor_args=(args.model.resolve(), "gpu" if args.gpus else "cpu", args.tokens),
    batch_size=args.batch,
    compute=ray.data.ActorPoolStrategy(size=args.actors),
    num_cpus=0 if args.gpus else 1,
    num_gpus=int(args.gpus),
)
for row in results.iter_rows():
    print(json.dumps(row))
