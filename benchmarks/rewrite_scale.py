"""How the time and memory of a rewrite grow with the model. Each runs in a process of its own."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import kvfuse
from fixtures import exports, seeded
from fixtures.families import DEPTHS


class Cost(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    report: kvfuse.Report


def _rewrite(source: Path, destination: Path, dtype: str | None) -> Cost:
    start = time.process_time()
    report = kvfuse.rewrite(source, destination, dtype)
    seconds = time.process_time() - start
    # getrusage's peak would start at the parent's.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return Cost(seconds, int(peak) * 1024, report)


def cost(source: Path, destination: Path, dtype: str | None = None) -> Cost:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_rewrite, (source, destination, dtype))


def print_row(name: str, folder: Path, dtype: str | None = None) -> None:
    size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    with tempfile.TemporaryDirectory() as destination:
        seconds, peak, report = cost(folder, Path(destination), dtype)
    cells = [name, f"{size / 1e9:.2f}", report.nodes_before]
    cells += [f"{report.fused_layers}/{report.layers}", f"{seconds:.1f}", f"{peak / 1e9:.2f}"]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def smollm2() -> None:
    print_row("SmolLM2-135M, optimum", exports.export("optimum", exports.SMOLLM2))


def large() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seeded.write_llama(folder, "llama-3.2-1b")
        print_row("Llama-3.2-1B shape, genai's form", Path(folder))
        print_row("the same, to fp16", Path(folder), "fp16")


def deep() -> None:
    sources = {layers: f"llama3-{layers}-layers" for layers in DEPTHS}
    exports.export_all(("optimum", source) for source in sources.values())
    for layers, source in sources.items():
        print_row(f"tiny Llama, {layers} layers, optimum", exports.export("optimum", source))


def main() -> None:
    cases = {case.__name__: case for case in (smollm2, large, deep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    chosen = parser.parse_args().cases
    print("| model | GB | nodes | layers fused | CPU seconds | peak GB |\n|---|" + "---:|" * 5)
    for name in chosen:
        cases[name]()


if __name__ == "__main__":
    main()
