"""A model on the CPU in each format of weights, beside onnxruntime-genai and the memory's speed.

All take turns, so that a busy machine slows them alike. One thread is timed in CPU time, more by
the wall clock. A step includes choosing the likeliest token, and a prompt gives every token's
logits. Memory is the peak of a process that opens the model and decodes, above weights and cache.
"ORT's products" are the same file with the dense ops left to their function bodies.
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import kvfuse
from fixtures.exports import SMOLLM2, checkpoint, export
from kvfuse.tools import timing

FORMATS: dict[str, dict[str, Any]] = {
    "fp32": {"dtype": "fp32"},
    "fp16": {"dtype": "fp16"},
    "bf16": {"dtype": "bf16"},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
    "int4": {"quantize": "int4"},
}
PEERS = ("genai-fp32", "genai-int4-cpu")
_READ_BYTES = 512 << 20
_DENSE_OPS = re.compile(r"^(Project|Embed|Norm|Pointwise)(_\d+)?$")
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Ours:
    def __init__(self, folder: Path, threads: int, capacity: int, as_bodies: bool = False) -> None:
        options = timing.turn_taking_options()
        options.intra_op_num_threads = threads
        opened = _with_dense_bodies if as_bodies else partial(kvfuse.session, device="cpu")
        self._session, self._capacity = opened(folder, options=options), capacity

    def prompt(self, tokens: int) -> None:
        self.cache = kvfuse.KVCache(self._session, capacity=self._capacity)
        self._logits = self.cache.step(_prompt(tokens)[None])

    def step(self) -> None:
        self._logits = self.cache.step(self._logits[:, -1:].argmax(-1))


class Genai:
    def __init__(self, folder: Path, threads: int, capacity: int) -> None:
        self._genai = import_module("onnxruntime_genai")
        options = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
        config = self._genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = self._genai.Model(config)
        self._settings = self._genai.GeneratorParams(self._model)
        self._settings.set_search_options(do_sample=False, min_length=capacity, max_length=capacity)

    def prompt(self, tokens: int) -> None:
        self._generator = self._genai.Generator(self._model, self._settings)
        self._generator.append_tokens(_prompt(tokens))

    def step(self) -> None:
        self._generator.generate_next_token()


def _with_dense_bodies(folder: Path, options: Any) -> Any:
    """The library knows ops by their names."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        node.op_type = _DENSE_OPS.sub(r"Inlined\g<0>", node.op_type)
    for function in model.functions:
        function.name = _DENSE_OPS.sub(r"Inlined\g<0>", function.name)
    options.add_session_config_entry(_DATA_FOLDER, str(folder))
    options.register_custom_ops_library(kvfuse.library_path())
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _prompt(tokens: int) -> Any:
    return np.random.default_rng(0).integers(3, 200, tokens)


def memory_readers(threads: int, folder: Path) -> list[Callable[[], None]]:
    """Each reads _READ_BYTES, in its own number of streams for each thread."""
    library, source = folder / "read_memory.so", Path(__file__).with_name("read_memory.cpp")
    flags = "-O2", "-march=native", "-shared", "-fPIC"
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).read_memory
    function.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
    first, *others = np.array_split(np.ones(_READ_BYTES, np.uint8), threads)
    pool = ThreadPoolExecutor(threads)

    def read(streams: int) -> None:
        jobs = [pool.submit(function, x.ctypes.data, len(x) // 64, streams) for x in others]
        function(first.ctypes.data, len(first) // 64, streams)
        for job in jobs:
            job.result()

    return [partial(read, streams) for streams in (1, 7, 13)]


def megabytes_beyond(folder: Path, threads: int, context: int) -> float:
    model = Ours(folder, threads, context + 8)
    model.prompt(context)
    for _ in range(8):
        model.step()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    held = _bytes_a_step(model, context + 8)
    return (int(peak) * 1024 - held) / 1e6


def _bytes_a_step(model: Ours, context: int) -> int:
    return model.cache.layout.weight_bytes + context * model.cache.bytes_per_token


def measure(folders: dict[str, Path], threads: int, args: argparse.Namespace) -> None:
    clock = time.thread_time if threads == 1 else time.perf_counter
    capacity = max(args.context, *args.prompts) + timing.steps_of(args.turns) + 2
    ours = {name: Ours(folder, threads, capacity) for name, folder in folders.items()}
    peers = {
        f"genai: {each}": Genai(export(each, args.source), threads, capacity) for each in PEERS
    }
    bodies = {
        f"ORT's products: {name}": Ours(folders[name], threads, capacity, as_bodies=True)
        for name in (args.formats[0], PEERS[-1])
    }
    models: dict[str, Ours | Genai] = {**ours, **bodies, **peers}
    prompts: list[list[float]] = []
    for tokens in args.prompts:
        turns = [[_milliseconds(m, tokens, clock) for m in models.values()] for _ in range(5)]
        prompts.append(list(np.median(turns, axis=0)))
    for model in models.values():
        model.prompt(args.context)
    steps = [model.step for model in models.values()] + memory_readers(threads, args.folder)
    times = timing.median_milliseconds(steps, args.turns, clock)
    bandwidth, peer = _READ_BYTES / min(times[len(models) :]) / 1e6, times[len(models) - 1]

    columns = ["Weights", "MB a step", "ms a token", "Of bandwidth", f"To {next(iter(ours))}"]
    columns += ["To genai's int4", *(f"Prompt of {n}, ms" for n in args.prompts), "Memory, MB"]
    print(f"\n{threads} thread(s); the memory gave {bandwidth:.1f} GB/s\n")
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for index, (name, ms) in enumerate(zip(models, times, strict=False)):
        size = share = memory = ""
        if name in ours:
            read = _bytes_a_step(ours[name], args.context) / 1e6
            size, share = f"{read:.0f}", f"{read / ms / bandwidth:.0%}"
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                job = fresh.submit(megabytes_beyond, folders[name], threads, args.context)
                memory = f"{job.result():.0f}"
        ratios = f"{times[0] / ms:.2f}x", f"{peer / ms:.2f}x"
        row = name, size, f"{ms:.1f}", share, *ratios, *(f"{each[index]:.0f}" for each in prompts)
        print(f"| {' | '.join(row)} | {memory} |", flush=True)


def _milliseconds(model: Ours | Genai, tokens: int, clock: Callable[[], float]) -> float:
    start = clock()
    model.prompt(tokens)
    return 1e3 * (clock() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2, help="a Hugging Face id or a tiny family")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--prompts", nargs="+", type=int, default=[16, 128])
    parser.add_argument("--turns", type=int, default=8, help=f"of {timing.STEPS_A_TURN} steps each")
    parser.add_argument("--folder", type=Path, help="keeps the built models for another run")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or Path(scratch)
        folders = {name: args.folder / name for name in (*args.formats, PEERS[-1])}
        for name in (name for name, folder in folders.items() if not folder.exists()):
            if name in FORMATS:
                kvfuse.build(checkpoint(args.source), folders[name], **FORMATS[name])
            else:
                kvfuse.rewrite(export(name, args.source), folders[name])
        for threads in args.threads:
            measure(folders, threads, args)


if __name__ == "__main__":
    main()
