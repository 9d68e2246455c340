"""The host's share of a call: `KVCache.sample` for one step, beside a step inside a longer call."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import kvfuse

from . import gpu_decode

_RUN = 32


def measure(path: Path) -> None:
    cache = kvfuse.KVCache(gpu_decode.open_session(path), capacity=_RUN)
    ids = np.zeros((1, 1), np.int64)
    run = gpu_decode.microseconds(lambda: cache.sample(ids, _RUN), cache.reset)
    calls = gpu_decode.microseconds(lambda: [cache.sample(ids) for _ in range(_RUN)], cache.reset)
    print(
        f"A call of one step: {calls / _RUN:.0f} µs. A step in a call of {_RUN}: {run / _RUN:.0f}. "
        f"The host's share of a call: {(calls - run) / (_RUN - 1):.0f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=gpu_decode.CASES, default="8b-int4")
    parser.add_argument("--folder", type=Path, help="keeps the model for later runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(gpu_decode.prepare(gpu_decode.CASES[args.case], args.folder or Path(scratch)))


if __name__ == "__main__":
    main()
