"""Decode time of a seeded fp16 Llama: kvfuse by the wall clock, beside torch.compile's."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import kvfuse
from models.seeded import SHAPES, write_llama

_WARM_UP = 10
_TRACE_ROOM = 8  # cache slots
_FP16_BYTES = 2


def prepare(shape: str, folder: Path) -> Path:
    """The rewritten model, reused if `folder` has it."""
    path = folder / f"{shape}-fp16" / "model.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as original:
            print(kvfuse.rewrite(write_llama(original, shape, "fp16"), path), flush=True)
    return path


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(path: Path, args: argparse.Namespace) -> tuple[dict[str, float], Callable[[], object]]:
    """The times, and a function that runs one more decode step."""
    start = time.perf_counter()
    session = kvfuse.session(path, device=args.device)
    session_seconds = time.perf_counter() - start

    rng = np.random.default_rng(0)
    prompt = rng.integers(SHAPES[args.shape].vocabulary, size=(args.batch, args.context))
    token = prompt[:, -1:].copy()
    capacity = args.context + _WARM_UP + args.steps + _TRACE_ROOM
    cache = kvfuse.KVCache(session, batch=args.batch, capacity=capacity)
    first_prefill = seconds(lambda: cache.step(prompt))
    cache = kvfuse.KVCache(session, batch=args.batch, capacity=capacity)
    prefill = seconds(lambda: cache.step(prompt))

    def step() -> Any:
        return cache.step(token)

    for _ in range(_WARM_UP):
        logits = step()
    if not np.isfinite(logits).all() or not np.any(logits):
        sys.exit("kvfuse's logits are zero or not finite")
    steps = [1e6 * seconds(step) for _ in range(args.steps)]
    times = {
        "session_s": session_seconds,
        "first_prefill_ms": 1e3 * first_prefill,
        "prefill_ms": 1e3 * prefill,
        "decode_us": statistics.median(steps),
        "decode_us_min": min(steps),
        "decode_us_max": max(steps),
    }
    return times, step


def measure_peer(args: argparse.Namespace) -> dict[str, Any]:
    """In a process of its own, so that neither side disturbs the other."""
    options = [f"--{name}={getattr(args, name)}" for name in ("shape", "context", "batch")]
    command = [sys.executable, "-m", "benchmarks.torch_peer", *options]
    output = subprocess.check_output(command, cwd=Path(__file__).resolve().parent.parent, text=True)
    return dict(json.loads(output.splitlines()[-1]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--context", type=int, default=1024, help="tokens cached before decoding")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--folder", type=Path, help="keeps the rewritten model for later runs")
    parser.add_argument("--json", type=Path, help="also writes the figures there")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--trace", action="store_true", help="lists one step's kernels and copies")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.trace:  # before the session, so that torch loads the GPU libraries it was built with
        from . import trace
    step_bytes = _FP16_BYTES * SHAPES[args.shape].elements_per_step(args.batch, args.context)
    result = {name: getattr(args, name) for name in ("shape", "context", "batch")}

    def record(name: str, figures: dict[str, Any], note: str = "") -> None:
        """Each figure is out at once, so that a later failure loses nothing."""
        result[name] = figures
        time_us = figures["decode_us"]
        rate = step_bytes / time_us / 1e3
        print(f"{name:14}{time_us:9.1f} µs a step{rate:7.0f} GB/s  {note}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(result, indent=2) + "\n")

    print(f"{args.shape}, batch {args.batch}, context {args.context}: {step_bytes / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as scratch:
        ours, step = measure(prepare(args.shape, args.folder or Path(scratch)), args)
    note = (
        "{decode_us_min:.0f} to {decode_us_max:.0f}; session {session_s:.1f} s; "
        "prefill {prefill_ms:.1f} ms, the first {first_prefill_ms:.1f} ms"
    )
    record("kvfuse", ours, note.format(**ours))
    if args.trace:
        print(trace.describe(trace.trace_step(step)), flush=True)
    if not args.no_peer:
        peer = measure_peer(args)
        record("torch.compile", peer, f"torch {peer['torch']} on {peer['gpu']}")
        record("floor", {"decode_us": 1e6 * step_bytes / peer["read_bytes_per_s"]})
        print(f"kvfuse is {peer['decode_us'] / ours['decode_us']:.2f} times as fast as the peer")


if __name__ == "__main__":
    main()
