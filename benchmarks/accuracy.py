"""Logit error of each export after the rewrite, as a Markdown table. Exits with 1 on a mismatch."""

import argparse
import sys
import tempfile

import kvfuse
from fixtures.exports import EXPORTERS, SMOLLM2, export

_MODES = ("copying", "in place", "no library")
_COLUMNS = ("Export", "Layers fused", *map(str.capitalize, _MODES), "Original's own", "Limit")


def _near_error(result: kvfuse.Verification, mode: str) -> float:
    """Far positions have limits of their own."""
    errors = (check.error for check in result.checks if check.mode == mode and not check.length)
    return max(errors, default=float("inf"))


def measure(source: str, variant: str, device: str) -> tuple[list[str], kvfuse.Verification]:
    """A table row. `variant` is an exporter, or exporter:dtype."""
    exporter, _, dtype = variant.partition(":")
    original = export(exporter, source)
    with tempfile.TemporaryDirectory() as rewritten:
        report = kvfuse.rewrite(original, rewritten, dtype or None)
        result = kvfuse.verify(original, rewritten, device)
    return [
        exporter + (f", `--dtype {dtype}`" if dtype else ""),
        f"{report.fused_layers} of {report.layers}",
        *(f"{_near_error(result, mode):.1e}" for mode in _MODES),
        f"{result.own_error:.1e}" if result.own_error else "",
        f"{result.limit:.1e}" + ("" if result.passed else " **missed**"),
    ], result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2, help="a Hugging Face id or a tiny family")
    parser.add_argument(
        "--exporters",
        nargs="+",
        default=[*EXPORTERS, "optimum:fp16", "optimum:bf16"],
        help="each an exporter, or exporter:dtype to rewrite with that --dtype",
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    print(f"{args.source} on {args.device}: the largest logit error over the largest logit\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}", flush=True)
    mismatches = []
    for variant in args.exporters:
        row, result = measure(args.source, variant, args.device)
        print(f"| {' | '.join(row)} |", flush=True)
        if not result.passed or result.skipped:
            mismatches.append(f"\n{variant}\n{result}")
    if mismatches:
        sys.exit("\n".join(mismatches))


if __name__ == "__main__":
    main()
