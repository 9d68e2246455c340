"""How well a model predicts a text: the figure by which to compare its quantised forms."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .. import store
from ..api import session
from ..cache import KVCache, arguments
from ..engine.text.tokenizer import Tokenizer, companions_folder
from ..format import paths
from ..format.errors import Error
from ..format.graph import Array
from ..format.layout import read_layout
from ..rewriting.lossy.sample_text import read_text

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

DEFAULT_CONTEXT = 1024

_STEP_TOKENS = 256  # bounds the memory that logits take


@dataclass(frozen=True)
class Perplexity:
    perplexity: float  # e to the mean loss, in nats a token
    tokens: int  # that were predicted
    context: int  # the most tokens in a window

    def __str__(self) -> str:
        return (
            f"Perplexity {self.perplexity:.3f} on {self.tokens} tokens, "
            f"in windows of up to {self.context}."
        )


def perplexity(
    model: paths.StrPath,
    text: paths.StrPath,
    device: str = "auto",
    context: int | None = None,
    tokens: int | None = None,
    tokenizer: paths.StrPath | None = None,
    options: "SessionOptions | None" = None,
) -> Perplexity:
    """Of any `model` that `generate` takes, on the UTF-8 file `text`, or on its first `tokens`.

    The text is cut into windows of `context` tokens, each read from an empty cache. Every token but
    the first is predicted once. `tokenizer` is a folder, if the model's own has none.
    """
    if context is not None and arguments.positive("context", context) < 2:
        raise Error("context must be 2 or more: one token to read, and one to predict")
    path = store.fused(store.find(model, prefers_checkpoint=True))
    reader = Tokenizer(companions_folder(path) if tokenizer is None else paths.as_path(tokenizer))
    ids = _token_ids(reader, paths.as_path(text), tokens)
    opened = session(path, device, options)
    longest = read_layout(opened.get_modelmeta().custom_metadata_map).longest
    if context and longest and context > longest:
        raise Error(f"context is {context}, and the model takes at most {longest} tokens")
    context = min(filter(None, (context or DEFAULT_CONTEXT, longest, len(ids))))
    cache = KVCache(opened, capacity=context)
    if cache.vocabulary and max(ids) >= cache.vocabulary:
        raise Error(f"the model has {cache.vocabulary} ids, and its tokenizer gives {max(ids)}")
    windows = _windows(ids, reader.lead(ids)[: context - 2], context)
    losses = np.concatenate([_losses(cache, window)[skip:] for window, skip in windows])
    if np.isnan(losses).any():
        raise Error("the model's logits are not finite")
    with np.errstate(over="ignore"):
        return Perplexity(float(np.exp(losses.mean(dtype=np.float64))), len(losses), context)


def _token_ids(tokenizer: Tokenizer, file: Path, most: int | None) -> list[int]:
    if most is not None:
        most = arguments.positive("tokens", most)
    ids = tokenizer.encode(read_text(file), chat=False)[:most]
    if len(ids) < 2:
        raise Error(f"perplexity needs 2 tokens or more of {file}, and got {len(ids)}")
    return ids


def _windows(ids: list[int], lead: list[int], context: int) -> Iterator[tuple[Array, int]]:
    """Each window, and how many of its predictions an earlier one has made.

    A later window starts as every text does, with `lead`, and then repeats one token.
    """
    yield np.array(ids[:context]), 0
    width = context - len(lead)
    for first in range(context - 1, len(ids) - 1, width - 1):
        yield np.array(lead + ids[first : first + width]), len(lead)


def _losses(cache: KVCache, window: Array) -> Array:
    """Of each token but the first, in nats."""
    cache.reset()
    inputs, targets, losses = window[:-1], window[1:], []
    for first in range(0, len(inputs), _STEP_TOKENS):
        step = slice(first, first + _STEP_TOKENS)
        logits = cache.step(inputs[None, step])[0].astype(np.float32)
        with np.errstate(invalid="ignore"):
            logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), targets[step]]
        losses.append(np.log(np.exp(logits, out=logits).sum(axis=1)) - chosen)
    return np.concatenate(losses)
