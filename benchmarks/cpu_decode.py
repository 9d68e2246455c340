"""CPU decode time of each export before and after the rewrite, as a Markdown table.

The two models take turns, so that a busy machine slows both. Each runs at its best: with one buffer
as past and present if it can, and otherwise with each present handed back as the past, uncopied.
One thread is timed in CPU time, more by the wall clock.
"""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import onnxruntime as ort

import kvfuse
from fixtures.exports import EXPORTERS, GENAI_EXPORTERS, SMOLLM2, export
from kvfuse.format.layout import read_layout
from kvfuse.tools import timing
from kvfuse.tools.timed_decoding import BoundDecoder


def measure(exporter: str, args: argparse.Namespace) -> list[str]:
    """A table row: for each context, the median times and their ratio."""
    source = export(exporter, args.source)
    original = ort.InferenceSession(
        source / "model.onnx", _options(args.threads), providers=["CPUExecutionProvider"]
    )
    with tempfile.TemporaryDirectory() as folder:
        kvfuse.rewrite(source, folder)
        rewritten = kvfuse.session(folder, "cpu", _options(args.threads))
    layout = read_layout(rewritten.get_modelmeta().custom_metadata_map)
    row, clock = [exporter], time.thread_time if args.threads == 1 else time.perf_counter
    for context in args.contexts:
        steps = 1 + timing.steps_of(args.turns)
        before = BoundDecoder(original, layout, context, steps, exporter in GENAI_EXPORTERS)
        after = BoundDecoder(rewritten, layout, context, steps, in_place=True)
        before.step()
        after.step()
        # Only now: a model with int8 activations drifts apart from there on noise.
        if not np.corrcoef(before.logits.ravel(), after.logits.ravel())[0, 1] > 0.98:
            raise SystemExit(f"{exporter}, context {context}: the two models' logits disagree")
        old, new = timing.median_milliseconds([before.step, after.step], args.turns, clock)
        row += [f"{old:.1f}", f"{new:.1f}", f"{old / new:.2f}x"]
    return row


def _options(threads: int) -> Any:
    options = timing.turn_taking_options()
    options.intra_op_num_threads = threads
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2, help="a Hugging Face id or a tiny family")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 8000])
    parser.add_argument("--turns", type=int, default=8, help=f"of {timing.STEPS_A_TURN} steps each")
    parser.add_argument("--threads", type=int, default=0, help="0 leaves the choice to ORT")
    args = parser.parse_args()

    columns = ["Export"]
    for context in args.contexts:
        columns += [f"Context {context}: before", "after", "speed-up"]
    print(f"{args.source}, ONNX Runtime {ort.__version__}: median ms a token\n")
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for exporter in args.exporters:
        print(f"| {' | '.join(measure(exporter, args))} |", flush=True)


if __name__ == "__main__":
    main()
