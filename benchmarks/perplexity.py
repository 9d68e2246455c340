"""Perplexity with an fp8 cache or quantised weights, beside the original's on stock ONNX Runtime.

The texts are in the public domain, from Project Gutenberg, with their lines rejoined. The
calibrated row is fitted to the start of "Workshop on Electronic Texts: Proceedings" (Library of
Congress, 1992, edited by James Daly). The first two chapters of Lewis Carroll's "Alice's
Adventures in Wonderland" are scored, as one sequence.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import kvfuse
from fixtures.exports import EXPORTERS, SMOLLM2, export
from kvfuse.cache.copying import CopyingCache
from kvfuse.engine.text.tokenizer import Tokenizer
from kvfuse.format.graph import Array
from kvfuse.session.opening import stock_session

_TEXTS = Path(__file__).with_name("texts")
_STEP_TOKENS = 256
_FORMS: dict[str, dict[str, Any]] = {
    "fp8 cache": {"kv_cache": "fp8"},
    "fp8 cache, calibrated": {"kv_cache": "fp8", "calibrate": _TEXTS / "workshop.txt"},
    **{f"{kind} weights": {"quantize": kind} for kind in ("int8", "fp8", "int4")},
}


def log_probabilities(cache: kvfuse.KVCache | CopyingCache, tokens: Array) -> Array:
    """Of the whole vocabulary, after each token."""
    parts = []
    for first in range(0, len(tokens), _STEP_TOKENS):
        logits = cache.step(tokens[None, first : first + _STEP_TOKENS])[0].astype(np.float32)
        logits -= logits.max(axis=1, keepdims=True)
        parts.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
    return np.concatenate(parts)


def print_row(name: str, scores: Array, original: Array, targets: Array, note: str) -> None:
    losses, before = (-x[np.arange(len(targets)), targets] for x in (scores, original))
    change = losses - before
    divergence = np.mean([np.exp(p) @ (p - q) for p, q in zip(original, scores, strict=True)])
    print(
        f"| {name} | {np.exp(losses.mean()):.3f} "
        f"| {np.expm1(change.mean()):+.2%} ± {change.std() / len(change) ** 0.5:.2%} "
        f"| {divergence:.4f} | {np.mean(scores.argmax(1) == original.argmax(1)):.1%} | {note} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=SMOLLM2)
    parser.add_argument("--exporter", choices=EXPORTERS, default="optimum")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--forms", nargs="+", choices=_FORMS, default=list(_FORMS))
    args = parser.parse_args()

    source = export(args.exporter, args.source)
    text = (_TEXTS / "alice.txt").read_text("utf-8")
    tokens = np.array(Tokenizer(source).encode(text, chat=False)[: args.tokens + 1])
    inputs, targets = tokens[:-1], tokens[1:]
    print(f"{args.source}, {len(targets)} tokens, {args.device}, ORT {ort.__version__}\n")
    figures = "Perplexity | Change, ± one standard error | KL divergence | Same top token"
    print(f"| Form | {figures} | The rewrite's own figures | MB |")
    print("|---" * 7 + "|")
    original = None
    for name in args.forms:
        with tempfile.TemporaryDirectory() as folder:
            damage = kvfuse.rewrite(source, folder, **_FORMS[name]).damage
            assert damage is not None
            # This calibration text holds the built-in one, on which the rewrite measures.
            own = f"{damage.kl_divergence:.4f}, {damage.same_top_token:.1%}"
            size = sum(file.stat().st_size for file in Path(folder).glob("model.onnx*"))
            note = f"{'' if 'calibrate' in _FORMS[name] else own} | {size / 1e6:.0f}"
            cache = kvfuse.KVCache(kvfuse.session(folder, args.device), capacity=len(inputs))
            if original is None:
                stock = CopyingCache(stock_session(source / "model.onnx"), cache.layout)
                original = log_probabilities(stock, inputs)
                print_row("the original's", original, original, targets, " | ")
            print_row(name, log_probabilities(cache, inputs), original, targets, note)


if __name__ == "__main__":
    main()
