"""Each row's tokens, for a model whose rotation changes at a length, as LongRoPE's does.

The change holds for every token of a row, so a row that crosses that length is fed again.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .buffers import empty
from .signature import Tensor
from .slots import Flags, Integers

SHORT, LONG, TORN = 0, 1, 2  # a row is torn while its keys are being replaced


class Texts(NamedTuple):
    tokens: NDArray[Any]  # [batch, capacity] ids, or [batch, capacity, width] embeddings
    rotations: Integers  # [batch]: the one that each row's cached keys have

    @classmethod
    def blank(cls, tensor: Tensor, batch: int, capacity: int) -> "Texts":
        shape = (batch, capacity, *filter(None, tensor.shape[2:]))
        return cls(empty("the rows' tokens", shape, tensor.type.numpy()), np.full(batch, SHORT))

    def of_rows(self, rows: Integers, capacity: int, used: int) -> "Texts":
        shape = (len(rows), capacity, *self.tokens.shape[2:])
        tokens = empty("the rows' tokens", shape, self.tokens.dtype)
        tokens[:, :used] = self.tokens[rows, :used]
        return Texts(tokens, self.rotations[rows])

    def append(self, lengths: Integers, tokens: NDArray[Any], real: Flags) -> None:
        """Writes only past `lengths` [batch, 1], so a step that fails has nothing to undo."""
        places = lengths + real.cumsum(axis=1) - 1
        self.tokens[real.nonzero()[0], places[real]] = tokens[real]
