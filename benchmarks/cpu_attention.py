"""One attention layer on the CPU, beside stock GroupQueryAttention with a shared buffer.

A step is the whole layer: bounds, rotary, the store and attention. The contenders take turns, each
on caches that have left the processor's caches, and a speed-up is the median over the turns of
stock fp32's time over the contender's. One thread is timed in CPU time, more by the wall clock.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

from fixtures import attention_layer as layer
from fixtures.attention_feeds import FP8, heads, paged, random_feed

SHAPES = {
    f"{count}/{kv}x{size}": (count, kv, size)
    for count, kv, size in [(9, 3, 64), (32, 8, 128), (16, 4, 256), (12, 12, 64)]
}
BASELINE = "stock fp32"
# The query's type, and the cache's.
CONTENDERS = {
    BASELINE: (np.float32, np.float32),
    "stock fp16": (np.float16, np.float16),
    "stock int8": (np.float32, np.int8),
    "fp32": (np.float32, np.float32),
    "fp16": (np.float16, np.float16),
    "fp8": (np.float32, FP8),
    "int8": (np.float32, np.int8),
    "paged fp16": (np.float16, np.float16),
}
_PAGE_SIZE = 16
_COLD_BYTES = 256 << 20  # read between two uses of one cache
_CACHES = ("past_key", "past_value")


class Contender:
    def __init__(self, name: str, shape: str, past: int, tokens: int) -> None:
        self.is_stock = name.startswith("stock")
        settings = heads(*SHAPES[shape], rotary_size=SHAPES[shape][2])
        self.feed = random_feed(
            settings, [past], tokens, past + tokens, *CONTENDERS[name], period=101
        )
        if name.startswith("paged"):
            self.feed = paged(self.feed, [tokens], _PAGE_SIZE)
        self.model = (layer.stock if self.is_stock else layer.fused)(self.feed, settings)
        self.output = np.empty_like(self.feed["query"])
        self.cache_bytes = sum(self.feed[name].nbytes for name in _CACHES)

    def stepper(self, copies: int, threads: int, isa: str) -> Callable[[], None]:
        session = layer.session(self.model, "plain" if self.is_stock else isa, threads)
        turns = []
        for _ in range(copies):
            caches = {name: self.feed[name].copy() for name in _CACHES}
            outputs = dict(zip(layer.OUTPUTS, [self.output, *caches.values()], strict=True))
            turns.append((layer.bind(session, {**self.feed, **caches}, outputs), caches))
        cycle, options = itertools.cycle(turns), ort.RunOptions()
        return lambda: session.run_with_iobinding(next(cycle)[0], options)


def measure(
    contenders: dict[str, Contender], threads: int, turns: int, isa: str
) -> dict[str, layer.Array]:
    copies = -(-_COLD_BYTES // sum(each.cache_bytes for each in contenders.values()))
    steps = {
        name: each.stepper(min(copies, turns), threads, isa) for name, each in contenders.items()
    }
    clock = time.thread_time if threads == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + turns):
        for name, step in steps.items():
            start = clock()
            step()
            times[name].append(clock() - start)
    for name, each in contenders.items():
        if not (np.isfinite(each.output).all() and each.output.any()):
            raise SystemExit(f"{name} gave no finite output")
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--decode", nargs="*", type=int, default=[8192, 16384], metavar="CONTEXT")
    parser.add_argument("--prefill", nargs="*", type=int, default=[128, 1024], metavar="TOKENS")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, len(os.sched_getaffinity(0))])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--isa", choices=["best", "portable", "avx2", "avx512"], default="best")
    parser.add_argument("--turns", type=int, default=9, help="of a decode; a prefill has fewer")
    args = parser.parse_args()

    others = [name for name in args.only if name != BASELINE]
    print(f"ORT {ort.__version__}; speed-ups over {BASELINE}\n")
    print("| heads | step | threads |", f"{BASELINE}, ms |", *(f"{name} |" for name in others))
    print("|---" * (4 + len(others)) + "|")
    cases = [(f"decode at {n}", n - 1, 1, args.turns) for n in args.decode]
    cases += [
        (f"prefill of {n}", 0, n, max(args.turns * 128 // max(n, 128), 3)) for n in args.prefill
    ]
    for shape, (title, past, tokens, turns) in itertools.product(args.shapes, cases):
        contenders = {name: Contender(name, shape, past, tokens) for name in [BASELINE, *others]}
        for threads in args.threads:
            times = measure(contenders, threads, turns, args.isa)
            cells = [shape, title, threads, f"{np.median(times[BASELINE]) * 1e3:.2f}"]
            cells += [f"{np.median(times[BASELINE] / times[name]):.2f}" for name in others]
            print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
