"""Continues each line of a file on Ray Data actors, and prints one JSON object for each."""

import argparse
import json
from pathlib import Path

import numpy as np
import ray

import kvfuse


class Continue:
    """Each actor opens the model once, and decodes a batch of prompts together."""

    def __init__(self, model: Path, device: str, threads: int, tokens: int, rows: int) -> None:
        self.llm, self.tokens = kvfuse.LLM(model, device, threads, rows=rows), tokens

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self.llm.generate(batch["prompt"].tolist(), max_tokens=self.tokens)
        return batch | {"continuation": np.array([result.text for result in results], object)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a rewritten folder, at the same path on every node")
parser.add_argument("prompts", type=Path, help="a text file")
parser.add_argument("--tokens", type=int, default=20)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--actors", type=int, default=2)
parser.add_argument("--cpus", type=int, default=1, help="the threads of each actor")
parser.add_argument("--gpus", action="store_true", help="give each actor a GPU")
args = parser.parse_args()

ray.init(include_dashboard=False, log_to_driver=False)  # RAY_ADDRESS names a running cluster
lines = filter(str.strip, args.prompts.read_text("utf-8-sig").splitlines())
device = "gpu" if args.gpus else "cpu"
results = ray.data.from_items([{"prompt": line} for line in lines]).map_batches(
    Continue,
    fn_constructor_args=(args.model.resolve(), device, args.cpus, args.tokens, args.batch),
    batch_size=args.batch,
    compute=ray.data.ActorPoolStrategy(size=args.actors),
    num_cpus=0 if args.gpus else args.cpus,
    num_gpus=int(args.gpus),
)
for row in results.iter_rows():
    print(json.dumps(row))
