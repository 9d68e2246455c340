"""Writers of each quantised format: random codes, and a dense twin with what they stand for."""

import shutil
from dataclasses import dataclass

import numpy as np
import torch

from tests.support.checkpoints import configure, store, tensors_of

AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Codes:
    """[outputs, inputs], with scales and zero points [outputs, groups]."""

    bits: int
    codes: np.ndarray
    scales: torch.Tensor
    zeros: np.ndarray
    groups: np.ndarray  # of each input

    @classmethod
    def random(cls, random, shape, bits=4, size=32, symmetric=False, order=None, dtype=torch.half):
        rows, columns = shape
        groups = np.arange(columns) // (size if size > 0 else columns)
        each, levels = (rows, groups[-1] + 1), 1 << bits
        zeros = np.full(each, levels // 2) if symmetric else random.integers(levels, size=each)
        scales = torch.tensor(random.uniform(0.05, 0.2, each) / levels).to(dtype)
        groups = groups if order is None else groups[order]
        return cls(bits, random.integers(levels, size=shape), scales, zeros, groups)

    def dense(self):
        steps = torch.tensor(self.codes - self.zeros[:, self.groups]).float()
        return steps * self.scales.float()[:, self.groups]

    def words(self, codes):
        """Along the last axis, from the low bits up."""
        each = 32 // self.bits
        padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).reshape(len(codes), -1, each)
        words = (padded.astype(np.int64) << self.bits * np.arange(each)).sum(-1)
        return torch.tensor(words.astype(np.uint32).view(np.int32))

    def awq(self):
        def words(codes):
            return self.words(
                codes.reshape(len(codes), -1, 8)[..., AWQ_COLUMNS].reshape(codes.shape)
            )

        return {
            "qweight": words(self.codes.T),
            "qzeros": words(self.zeros.T),
            "scales": self.scales.T,
        }

    def gptq_v2(self):
        return {
            "qweight": self.words(self.codes).T,
            "qzeros": self.words(self.zeros.T),
            "scales": self.scales.T,
            "g_idx": torch.tensor(self.groups).int(),
        }

    def gptq(self):
        """With the bias of zeros that AutoGPTQ adds."""
        ones = self.words(np.ones_like(self.zeros.T))
        tensors = self.gptq_v2()
        bias = torch.zeros(len(self.codes), dtype=self.scales.dtype)
        return tensors | {"qzeros": tensors["qzeros"] - ones, "bias": bias}

    def packed(self):
        tensors = {"packed": self.words(self.codes), "scale": self.scales}
        tensors["shape"] = torch.tensor(self.codes.shape)
        if (self.zeros != 1 << self.bits - 1).any():
            tensors["zero_point"] = self.words(self.zeros.T).T
        if (np.diff(self.groups) < 0).any():
            tensors["g_idx"] = torch.tensor(self.groups).int()
        return {f"weight_{name}": tensor for name, tensor in tensors.items()}


def integers(layout, shuffled=None, **options):
    """`shuffled` is "alike" to order the matrices of one input as one, or "apart"."""

    def encode(random, shape):
        orderer = np.random.default_rng(shape[1]) if shuffled == "alike" else random
        order = orderer.permutation(shape[1]) if shuffled else None
        codes = Codes.random(random, shape, order=order, **options)
        return layout(codes), codes.dense()

    return encode


def fp8(tile, name="weight_scale_inv", dtype=torch.float):
    """A side of None is the whole."""

    def encode(random, shape):
        weight = torch.tensor(random.normal(0, 40, shape)).to(torch.float8_e4m3fn)
        rows, columns = (np.arange(n) // (side or n) for n, side in zip(shape, tile, strict=True))
        scales = torch.tensor(random.uniform(2e-3, 5e-3, (rows[-1] + 1, columns[-1] + 1))).to(dtype)
        stored = scales if any(tile) else scales.reshape(())
        return {"weight": weight, name: stored}, weight.float() * scales.float()[rows][:, columns]

    return encode


def quantise(folder, encode, settings, chosen=lambda module: module.endswith("_proj")):
    """Changes the checkpoint in `folder`, and returns its dense twin."""
    shutil.copytree(folder, twin := folder.with_name("twin"))
    tensors, dense, random = tensors_of(folder), tensors_of(folder), np.random.default_rng(0)
    for name in filter(lambda name: name.endswith(".weight"), sorted(dense)):
        if chosen(module := name.removesuffix(".weight")):
            parts, dense[name] = encode(random, tensors.pop(name).shape)
            tensors = {f"{module}.{part}": tensor for part, tensor in parts.items()} | tensors
    configure(store(folder, tensors), quantization_config=settings)
    return store(twin, dense)
