"""`generate` on the CPU through optimum and through kvfuse.optimum, as a Markdown table.

Both classes get the same export and the same prompt, and must give the same tokens. A streamer
notes when each token comes, which splits the call into its prompt and its decoding. One thread
is timed in CPU time, more by the wall clock.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from fixtures.exports import SMOLLM2, export, optimum_packages


class Clock:
    """A streamer. It is given the prompt first, and then each token."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(self._now())

    def end(self) -> None:
        pass


def measure(
    model: Any, ids: Any, tokens: int, now: Callable[[], float]
) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds of the whole call, of the prompt and of the median token."""
    clock, start = Clock(now), now()
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    output = model.generate(ids, attention_mask=ids.new_ones(ids.shape), streamer=clock, **options)
    whole = now() - start
    prompt, *steps = (later - earlier for earlier, later in pairwise(clock.times))
    return output[0, -tokens:].tolist(), [whole, prompt, statistics.median(steps)]


def compare(source: Path, contexts: list[int], tokens: int, threads: int) -> None:
    import onnxruntime
    import optimum.onnxruntime
    import torch
    import transformers

    import kvfuse.optimum

    def options() -> Any:
        result = onnxruntime.SessionOptions()
        result.intra_op_num_threads = threads
        return result

    torch.set_num_threads(1)  # it only picks the token, and its idle threads would spin
    now = time.process_time if threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        kvfuse.rewrite(source, folder)
        ours = kvfuse.optimum.ORTModelForCausalLM.from_pretrained(
            folder, device="cpu", session_options=options()
        )
    theirs = optimum.onnxruntime.ORTModelForCausalLM.from_pretrained(
        source, session_options=options()
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text = torch.tensor(
        tokenizer(Path(argparse.__file__).read_text("utf-8"), verbose=False).input_ids
    )
    for model in (theirs, ours):
        measure(model, text[None, :8], 3, now)

    print(f"{tokens} new tokens on {threads or os.cpu_count()} threads\n")
    print("| Context | Time of | optimum | kvfuse.optimum | Speed-up |\n|---|---|---|---|---|")
    for context in contexts:
        (expected, before), (actual, after) = (
            measure(model, text[None, :context], tokens, now) for model in (theirs, ours)
        )
        if actual != expected:
            raise SystemExit(f"context {context}: the two classes gave different tokens")
        for what, old, new in zip(
            ("the call", "its prompt", "a token"), before, after, strict=True
        ):
            print(
                f"| {context} | {what} | {old:.3g} s | {new:.3g} s | {old / new:.1f}x |", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2, help="a Hugging Face id or a tiny family")
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 8000])
    parser.add_argument("--tokens", type=int, default=128, help="to generate")
    parser.add_argument("--threads", type=int, default=0, help="0 leaves the choice to ORT")
    args = parser.parse_args()
    sys.path.insert(0, str(optimum_packages()))
    compare(export("optimum", args.source), args.contexts, args.tokens, args.threads)


if __name__ == "__main__":
    main()
