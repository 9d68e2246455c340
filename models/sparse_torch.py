"""The sparse decoder in plain PyTorch and float64, with masks and no cache."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .seeded import NORM_EPSILON
from .sparse_weights import SparseShape, Weights, frequencies


class TorchDecoder:
    def __init__(self, shape: SparseShape, weights: Weights) -> None:
        self.shape = shape
        self.weights = {name: torch.from_numpy(x).double() for name, x in weights.items()}

    def states(self, tokens: Sequence[int]) -> Tensor:
        """[tokens, hidden], after the last layer."""
        shape, x = self.shape, self.weights["embedding"][list(tokens)]
        positions = torch.arange(len(x))
        distance = positions[:, None] - positions
        causal = candidates = distance >= 0
        for layer, kind in enumerate(shape.layers):
            q, k, w = self._normed(x, f"{layer}.index").split(shape.widths["index"], -1)
            logits = torch.einsum("rh,hrt->rt", w, _scores(q, k, shape.index_size).relu())
            if kind == "source":
                candidates = causal & self._candidates(logits.masked_fill(~causal, -torch.inf))
            chosen = _best(logits, candidates if kind == "consumer" else causal, shape.top_k)
            seen = chosen | causal & (distance < shape.window)

            q, k, v = self._normed(x, f"{layer}.qkv").split(shape.widths["qkv"], -1)
            scores = _scores(q, k, shape.head_size) * shape.head_size**-0.5
            mixed = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v
            x = x + mixed.transpose(0, 1).flatten(1) @ self.weights[f"{layer}.out"].T
            gate, up = self._normed(x, f"{layer}.up").chunk(2, -1)
            x = x + (functional.silu(gate) * up) @ self.weights[f"{layer}.down"].T
        return x

    def logits(self, tokens: Sequence[int]) -> Tensor:
        return self._normed(self.states(tokens), "head")

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def draft(self, tokens: Sequence[int]) -> list[int]:
        """The Markov head's guesses, from the last token and the state that it was drawn from."""
        weights, chain = self.weights, [tokens[-1]]
        state = self.states(tokens[:-1])[-1]
        for base in self._normed(state + weights["draft.steps"], "draft.head"):
            bias = weights["draft.projection"] @ weights["draft.embedding"][chain[-1]]
            chain.append(int((base + bias).argmax()))
        return chain[1:]

    def _normed(self, x: Tensor, name: str) -> Tensor:
        x = functional.rms_norm(x, [self.shape.hidden], self.weights[f"{name}.norm"], NORM_EPSILON)
        return x @ self.weights[name].T

    def _candidates(self, logits: Tensor) -> Tensor:
        size, count = self.shape.block_size, len(logits)
        padded = functional.pad(logits, (0, -count % size), value=-torch.inf)
        scores, rows = padded.unflatten(1, (-1, size)).amax(-1), torch.arange(count)
        scores[rows, rows // size] = torch.inf
        blocks = _best(scores, scores > -torch.inf, self.shape.candidate_blocks)
        return blocks.repeat_interleave(size, 1)[:, :count]


def _best(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Marks each row's highest allowed scores. Of equal ones the first wins."""
    order = scores.masked_fill(~allowed, -torch.inf).argsort(descending=True, stable=True)
    return torch.zeros_like(allowed).scatter(1, order[:, :count], True) & allowed


def _scores(queries: Tensor, keys: Tensor, size: int) -> Tensor:
    """[heads, tokens, tokens], after the rotary embedding."""
    angles = torch.arange(len(keys)).double()[:, None] * torch.from_numpy(frequencies(size))

    def rotated(x: Tensor) -> Tensor:
        a, b = x.reshape(len(x), -1, size).transpose(0, 1).chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return rotated(queries) @ rotated(keys).mT
