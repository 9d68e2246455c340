"""How long a GPU's first session takes with no kernel cached: compile, load and known-answer check.

Each is a process of its own. It opens the form that `LLM` does, and answers a prompt, which
compiles the tiles for its length. The models have two layers, as more would only repeat their
kernels, and a short vocabulary.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import kvfuse
from fixtures.seeded import SHAPES, write_llama
from fixtures.seeded_checkpoints import CONFIGS, write_model

CASES = {"llama-3.2-1b": "fp16", "llama-3.1-8b": "int4", "qwen3.5-4b": "int4"}
_VOCABULARY = 1 << 14
_OPEN_TWICE = """
import os, sys, time, kvfuse, onnxruntime
from kvfuse.engine import engine, limits, requests
from kvfuse.engine.storage.paged import PagedStorage
from kvfuse.graph_passes.convert import paging, sampling
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-int(sys.argv[2]) :])
for _ in range(2):
    start, cpu = time.perf_counter(), time.process_time()
    session = kvfuse.session(sys.argv[1], "gpu", samples="paged requests")
    opened = time.perf_counter()
    with engine.Engine(PagedStorage(session, limits.Limits(cache_tokens=4096))) as running:
        running.submit(requests.Request(range(int(sys.argv[3])), max_tokens=8)).result()
    print(opened - start, time.perf_counter() - start, time.process_time() - cpu)
"""


def write(shape: str, folder: Path) -> Path:
    path = folder / shape / "model.onnx"
    if path.exists():
        return path
    if shape in CONFIGS:
        sizes = {"vocab_size": _VOCABULARY, "num_hidden_layers": 2, "full_attention_interval": 2}
        return write_model(path, CONFIGS[shape] | sizes, CASES[shape])
    small = dataclasses.replace(SHAPES[shape], layers=2, vocabulary=_VOCABULARY)
    with tempfile.TemporaryDirectory() as original:
        kvfuse.rewrite(
            write_llama(original, small, "fp16", bits=4 * (CASES[shape] == "int4")), path
        )
    return path


def row(path: Path, cores: int, prompt: int) -> str:
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, in the driver's.
        variables = os.environ | {"KVFUSE_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", _OPEN_TWICE, str(path), str(cores), str(prompt)]
        *first, _, second, _ = map(float, subprocess.check_output(command, env=variables).split())
        kernels = len(list(Path(cache).glob("kernels/*.kernel")))
    name = f"{path.parent.name} {CASES[path.parent.name]}"
    times = " | ".join(f"{seconds:.1f}" for seconds in (*first, second))
    return f"| {name} | {kernels} | {cores} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="*", type=int, default=[len(os.sched_getaffinity(0)), 4])
    parser.add_argument("--prompt", type=int, default=32, help="its tokens")
    parser.add_argument("--folder", type=Path, help="keeps the models for later runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(len(CASES)) as pool:
            paths = list(pool.map(write, CASES, [args.folder or Path(scratch)] * len(CASES)))
        print("| Model | Kernels | Cores | Open, s | Answered, s | CPU time, s | Again, s |")
        print("|---" * 7 + "|")
        for cores in args.cores:
            for path in paths:
                print(row(path, cores, args.prompt), flush=True)


if __name__ == "__main__":
    main()
