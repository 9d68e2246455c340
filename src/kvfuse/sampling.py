"""Choosing the next token from its logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph_passes import Error


def likeliest(logits: NDArray[Any]) -> int:
    # NumPy compares float16 slowly. Positive floats are ordered as their bits are.
    token = int(logits.view(f"i{logits.itemsize}").argmax())
    if not logits[token] > 0:
        token = int(logits.argmax())
    unsigned = f"u{logits.itemsize}"
    has_negative_nan = logits.view(unsigned).max() > np.array(-np.inf, logits.dtype).view(unsigned)
    if has_negative_nan or not np.isfinite(logits[token]):
        raise Error("the logits are not finite; if the model overflows fp16, use --dtype bf16")
    return token
