"""genai's exports with recurrent layers and experts, on the CPU: rewritten, and under genai.

Each has four layers of real widths, with seeded weights. The two take turns, on one thread, and are
timed in CPU time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import kvfuse
from fixtures.exports import GENAI_EXPORTERS, export
from fixtures.families import REAL_WIDTHS
from kvfuse.tools import timing

from .cpu_weights import Genai, Ours

_CONTEXT, _TURNS = 128, 8


def measure(exporter: str, family: str) -> list[float]:
    source, capacity = export(exporter, family), _CONTEXT + timing.steps_of(_TURNS) + 2
    with tempfile.TemporaryDirectory() as folder:
        kvfuse.rewrite(source, folder)
        models = Ours(Path(folder), 1, capacity), Genai(source, 1, capacity)
        for model in models:
            model.prompt(_CONTEXT)
        return timing.median_milliseconds([m.step for m in models], _TURNS, time.thread_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=REAL_WIDTHS, default=list(REAL_WIDTHS))
    parser.add_argument(
        "--exporters", nargs="+", choices=GENAI_EXPORTERS, default=["genai-fp32", "genai-int4-cpu"]
    )
    args = parser.parse_args()
    print("| Layers of | Export | kvfuse, ms a token | genai | Speed-up |\n" + "|---" * 5 + "|")
    for family in args.families:
        for exporter in args.exporters:
            ours, peer = measure(exporter, family)
            print(
                f"| {family} | {exporter} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
