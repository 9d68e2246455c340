"""The sizes and seeded weights of a sparse decoder. It is not DeepSeek's checkpoint."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from .seeded import Array

Weights = dict[str, Array]


@dataclass(frozen=True)
class SparseShape:
    """A "consumer" layer chooses among the candidates of the last "source" layer before it."""

    layers: tuple[str, ...] = ("plain", "source", "consumer", "consumer")
    hidden: int = 64
    heads: int = 4  # which share one KV head
    head_size: int = 16
    mlp: int = 128
    vocabulary: int = 256
    index_heads: int = 8
    index_size: int = 16
    top_k: int = 6
    block_size: int = 4
    candidate_blocks: int = 3
    window: int = 4
    draft_tokens: int = 5
    markov_rank: int = 48

    def __post_init__(self) -> None:
        indexed = [kind for kind in self.layers if kind != "plain"]
        if not self.layers or {*indexed} - {"source", "consumer"} or indexed[:1] == ["consumer"]:
            raise ValueError(f"layers are plain, source, or consumer after one; not {self.layers}")
        if self.markov_rank > self.hidden:
            raise ValueError(f"markov_rank is {self.markov_rank}, above hidden")

    @property
    def widths(self) -> dict[str, tuple[int, ...]]:
        """Of the parts of each projection that reads a layer's normalised input."""
        return {
            "qkv": (self.heads * self.head_size, self.head_size, self.head_size),
            "index": (self.index_heads * self.index_size, self.index_size, self.index_heads),
            "up": (self.mlp, self.mlp),
        }


def frequencies(size: int) -> Array:
    return (1e4 ** -(np.arange(0, size, 2) / size)).astype(np.float32)


def seeded_weights(shape: SparseShape, dtype: DTypeLike = np.float32, seed: int = 0) -> Weights:
    """Matrices are [outputs, inputs]."""
    random, hidden, weights = np.random.default_rng(seed), shape.hidden, Weights()

    def matrix(name: str, outputs: int, inputs: int, gain: float) -> None:
        drawn = random.standard_normal((outputs, inputs), np.float32)
        weights[name] = (drawn * (gain / inputs**0.5)).astype(dtype)

    def normed(name: str, outputs: int, gain: float) -> None:
        matrix(name, outputs, hidden, gain)
        weights[f"{name}.norm"] = random.uniform(0.7, 1.3, hidden).astype(dtype)

    matrix("embedding", shape.vocabulary, hidden, hidden**0.5)
    for layer in range(len(shape.layers)):
        for name, widths in shape.widths.items():
            normed(f"{layer}.{name}", sum(widths), 1)
        matrix(f"{layer}.out", hidden, shape.heads * shape.head_size, 0.4)
        matrix(f"{layer}.down", hidden, shape.mlp, 0.2)
    normed("head", shape.vocabulary, 1)
    normed("draft.head", shape.vocabulary, 0.1)
    matrix("draft.steps", shape.draft_tokens, hidden, hidden**0.5)
    # A part of the model's own path from a token to the logits, so that some drafts are right.
    kept = np.s_[:, : shape.markov_rank]
    weights["draft.embedding"] = (weights["embedding"] * weights["head.norm"])[kept].copy()
    weights["draft.projection"] = weights["head"][kept].copy()
    return weights
