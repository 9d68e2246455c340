"""The time and private memory of a build. Each runs in a process of its own."""

import argparse
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

from fixtures import exports
from fixtures.hollow import write_hollow
from fixtures.seeded import SHAPES
from kvfuse.rewriting.building import build

_SAMPLE_SECONDS = 0.005
_FORMS = ("bf16", "awq", "gptq")


def _private_bytes() -> int:
    """Mapped files are left out: the kernel drops their pages when it needs the room."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def _build(source: Path, dtype: str | None) -> tuple[int, float, int]:
    """The model's bytes, CPU seconds, and the most private memory that was seen."""
    samples, ended = [_private_bytes()], threading.Event()

    def watch() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            samples.append(_private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as destination:
        start = time.thread_time()
        build(source, destination, dtype)
        seconds = time.thread_time() - start
        ended.set()
        return Path(destination, "model.onnx.data").stat().st_size, seconds, max(samples)


def print_row(name: str, source: Path, dtype: str | None) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        size, seconds, peak = pool.apply(_build, (source, dtype))
    print(f"| {name} | {size / 1e9:.2f} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--forms", nargs="*", choices=_FORMS, default=_FORMS)
    parser.add_argument("--dtype")
    options = parser.parse_args()
    print("| checkpoint | GB written | CPU seconds | private GB |\n|---|" + "---:|" * 3)
    print_row("SmolLM2-135M", exports.checkpoint(exports.SMOLLM2), options.dtype)
    for form in options.forms:
        with tempfile.TemporaryDirectory() as folder:
            write_hollow(Path(folder), SHAPES[options.shape], form)
            print_row(f"{options.shape}, {form}", Path(folder), options.dtype)


if __name__ == "__main__":
    main()
