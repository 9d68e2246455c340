"""The tables of docs/models.md: what fuses in each family's exports, and how exactly."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from tokenizers import Tokenizer

import kvfuse
from fixtures import exports
from fixtures.exporters import RECIPES
from fixtures.families import DESIGNED_FOR, FAMILIES, OTHERS
from kvfuse.cache.copying import CopyingCache
from kvfuse.format.ops import DOMAIN
from kvfuse.session import opening
from kvfuse.tools.comparison import PROMPT_TOKENS

Table = tuple[Sequence[str], Sequence[str]]  # families and exporters

TABLES = (
    (
        DESIGNED_FOR,
        (*exports.CONCAT_EXPORTERS, "transformers", "genai-fp32", "genai-fp16", "genai-int4"),
    ),
    (OTHERS, ("optimum", "dynamo23", "genai-fp32")),
)
TRAINED = ("openai-community/gpt2", "EleutherAI/pythia-14m")

_PROMPT = "The history of the printing press begins"
_GREEDY_TOKENS = 48


@dataclass
class Outcome:
    report: kvfuse.Report
    left_to_cpu: Counter[str]
    errors: dict[str, float] = field(default_factory=dict)  # by device
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"{self.report.fused_layers}/{self.report.layers}"]
        parts += [f"{error:.0e}".replace("e-0", "e-") for error in self.errors.values()]
        if self.left_to_cpu and self.report.fused_layers:
            parts.append(f"{self.left_to_cpu.total()} left")
        return " · ".join(parts) + (" **wrong**" if self.faults else "")


class Cell(NamedTuple):
    text: str
    notes: list[str]
    is_right: bool = True


def measure(original: Path, rewritten: Path, devices: Iterable[str]) -> Outcome:
    """Rewrites an export, and compares its logits with the original's on each device."""
    report = kvfuse.rewrite(original, rewritten)
    graph = ir.load(rewritten / "model.onnx").graph
    outcome = Outcome(report, Counter(node.op_type for node in graph if node.domain != DOMAIN))
    for device in devices if report.fused_layers else ():
        try:
            if device != "cpu":
                outcome.left_to_cpu = kvfuse.cpu_nodes(kvfuse.session(rewritten, device))
            verification = kvfuse.verify(original, rewritten, device)
        except kvfuse.Error as error:
            outcome.faults.append(f"on {device}: {error}")
            continue
        modes = ("copying", "in place")
        errors = [c.error for c in verification.checks if c.mode in modes and not c.length]
        outcome.errors[device] = max(errors, default=np.inf)
        if not verification.passed:
            outcome.faults.append(str(verification))
    return outcome


def cell(exporter: str, family: str, devices: Sequence[str]) -> Cell:
    if not exports.is_exported(exporter, family):
        failure = exports.recorded_failure(exporter, family)
        if failure is None:
            return Cell("not exported", [])
        return Cell("no export", [re.split(r"\n|, | : ", failure)[0].replace(family, "…")])
    with tempfile.TemporaryDirectory() as folder:
        outcome = measure(exports.folder_of(exporter, family), Path(folder), devices)
    refusals = [refusal.reason for refusal in outcome.report.declined[:1]]
    if outcome.left_to_cpu and outcome.report.fused_layers:
        refusals.append(f"left to the CPU: {', '.join(sorted(outcome.left_to_cpu))}")
    return Cell(str(outcome), refusals + outcome.faults, not outcome.faults)


def print_table(rows: Mapping[str, Mapping[str, Future[Cell]]]) -> bool:
    """Prints Markdown from cells by family and exporter; returns whether all logits were right."""
    exporters = next(iter(rows.values()))
    print("| family | " + " | ".join(exporters) + " |\n|---|" + "---|" * len(exporters))
    notes: dict[str, list[str]] = {}
    is_right = True
    for family, futures in rows.items():
        cells = {exporter: _awaited(future) for exporter, future in futures.items()}
        print(f"| {family} | " + " | ".join(c.text for c in cells.values()) + " |", flush=True)
        for exporter, found in cells.items():
            is_right &= found.is_right
            for note in found.notes:
                notes.setdefault(note, []).append(f"{family} ({exporter})")
    print("", *(f"- {', '.join(names)}: {note}" for note, names in notes.items()), "", sep="\n")
    return is_right


def _awaited(future: Future[Cell]) -> Cell:
    if error := future.exception():
        return Cell(
            "**failed**", ["".join(traceback.format_exception(error.__cause__ or error))], False
        )
    return future.result()


def print_tables(tables: Sequence[Table], devices: Sequence[str], jobs: int) -> bool:
    print(f"layers fused · logit error on {' · '.join(devices)}\n")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        started = [
            {f: {e: pool.submit(cell, e, f, devices) for e in exporters} for f in families}
            for families, exporters in tables
            if families and exporters
        ]
        results = [print_table(rows) for rows in started]
    return all(results)


def greedy(cache: Any, prompt: list[int]) -> list[int]:
    tokens = list(prompt)
    for step in range(_GREEDY_TOKENS):
        logits = cache.step(np.array([tokens[-1:] if step else prompt]))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def self_difference(new_cache: Callable[[], CopyingCache], vocabulary: int) -> float:
    """How much of a logit error is only float32's rounding."""
    ids = np.random.default_rng(0).integers(vocabulary, size=(1, PROMPT_TOKENS))
    whole, cache = new_cache().step(ids), new_cache()
    stepped = np.concatenate([cache.step(one) for one in np.hsplit(ids, PROMPT_TOKENS)], axis=1)
    return float(np.abs(stepped - whole).max() / np.abs(whole).max())


def check_trained(original: Path, devices: Sequence[str]) -> bool:
    """Whether the rewritten model gives the greedy tokens of the original under stock ORT."""
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    prompt, session = tokenizer.encode(_PROMPT).ids, opening.stock_session(original / "model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        outcome = measure(original, Path(folder), devices)
        print(f"{original.parent.name} ({original.name}): {outcome}", *outcome.faults, sep="\n")
        is_right = not outcome.faults
        for device in devices:
            cache = kvfuse.KVCache(kvfuse.session(folder, device), capacity=128)
            stock = CopyingCache(session, cache.layout)
            tokens = greedy(cache, prompt)
            is_same = tokens == greedy(stock, prompt)
            verdict = "the original's" if is_same else "NOT the original's"
            print(f"  {device}: {verdict} {_GREEDY_TOKENS} tokens: {tokenizer.decode(tokens)!r}")
            is_right &= is_same
    drift = self_difference(
        partial(CopyingCache, session, cache.layout), tokenizer.get_vocab_size()
    )
    print(f"  the original, given a prompt whole and then token by token, differs by {drift:.0e}")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a GPU to measure besides the CPU: gpu or gpu:N")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--exporters", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="parallel processes")
    parser.add_argument("--existing", action="store_true", help="use build/exports as it is")
    parser.add_argument("--trained", nargs="*", help=f"check greedy tokens instead, of {TRAINED}")
    arguments = parser.parse_args()
    devices = ["cpu", *filter(None, [arguments.device])]

    if arguments.trained is not None:
        originals = [exports.export("optimum", name) for name in arguments.trained or TRAINED]
        results = [check_trained(original, devices) for original in originals]
    else:
        chosen = {*arguments.families, *arguments.exporters}
        tables = [
            ([f for f in group if f in chosen], [e for e in by if e in chosen])
            for group, by in TABLES
        ]
        if not arguments.existing:
            exports.export_all((e, f) for families, by in tables for f in families for e in by)
        results = [print_tables(tables, devices, arguments.jobs)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
