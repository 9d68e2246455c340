"""CPU decode time of each export before and after the rewrite, as a Markdown table.

The two models take turns, so that a busy machine slows both. Each runs at its best: with one buffer
as past and present if it can, and otherwise with each present handed back as the past, uncopied.
One thread is timed in CPU time, more by the wall clock.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

import kvfuse
from kvfuse.graph_passes.layout import Layout
from kvfuse.runtime import run_options
from kvfuse.signature import Signature, read_layout
from kvfuse.slots import SharedSlots
from models.exports import EXPORTERS, GENAI_EXPORTERS, SMOLLM2, export

_WARM_UP = 3
_STEPS_A_TURN = 4
_PERIOD = 101  # slots, after which the noise repeats


class Decoder:
    """Decodes from `context` tokens on. The cache starts as noise: a prefill would take minutes."""

    def __init__(
        self,
        session: Any,
        layout: Layout,
        context: int,
        steps: int,
        in_place: bool,
        clock: Callable[[], float],
    ) -> None:
        self._session, self._caches, self._in_place = session, layout.caches, in_place
        self._clock = clock
        self._signature = Signature(session)
        self._slots: Any = SharedSlots(np.array([[context]]), np.ones((1, context), np.int64))
        self._options = run_options()
        self._binding = session.io_binding()
        self._binding.bind_output(self._signature.logits.name)
        self.logits: Any = None
        self.seconds: list[float] = []
        self._buffers = []
        random = np.random.default_rng(0)
        for cache in layout.caches:
            dtype = self._signature.inputs[cache.past].type.numpy()
            noise = random.standard_normal((1, cache.heads, _PERIOD, cache.head_size)).astype(dtype)
            slots = np.arange(context + (steps if in_place else 0)) % _PERIOD
            buffer = ort.OrtValue.ortvalue_from_numpy(noise.take(slots, axis=2))
            self._buffers.append(buffer)
            self._binding.bind_ortvalue_input(cache.past, buffer)
            self._binding.bind_ortvalue_output(cache.present, buffer)

    def step(self) -> None:
        start = self._clock()
        binding = self._binding
        step = self._slots.plan(np.array([[42]]), None)
        feed = self._signature.feed(step)
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        if not self._in_place:
            for cache, buffer in zip(self._caches, self._buffers, strict=True):
                binding.bind_ortvalue_input(cache.past, buffer)
                binding.bind_output(cache.present)
        self._session.run_with_iobinding(binding, self._options)
        outputs = binding.get_outputs_as_ortvaluevector()
        self.logits = outputs[0].numpy()
        if not self._in_place:
            self._buffers = binding.get_outputs()[1:]
        self._slots = step.after
        self.seconds.append(self._clock() - start)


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
        steps = _WARM_UP + args.turns * _STEPS_A_TURN
        before = Decoder(original, layout, context, steps, exporter in GENAI_EXPORTERS, clock)
        after = Decoder(rewritten, layout, context, steps, in_place=True, clock=clock)
        before.step()
        after.step()
        # Only now: a model with int8 activations drifts apart from there on noise.
        if not np.corrcoef(before.logits.ravel(), after.logits.ravel())[0, 1] > 0.98:
            raise SystemExit(f"{exporter}, context {context}: the two models' logits disagree")
        for count in (_WARM_UP - 1, *[_STEPS_A_TURN] * args.turns):
            for decoder in (before, after):
                for _ in range(count):
                    decoder.step()
        old, new = (1e3 * statistics.median(one.seconds[_WARM_UP:]) for one in (before, after))
        row += [f"{old:.1f}", f"{new:.1f}", f"{old / new:.2f}x"]
    return row


def _options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise one session's idle threads would spin through the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2, help="a Hugging Face id or a tiny family")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 8000])
    parser.add_argument("--turns", type=int, default=8, help=f"of {_STEPS_A_TURN} steps each")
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
