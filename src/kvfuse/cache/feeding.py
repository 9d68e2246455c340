"""The ways in which a call's tokens are divided into steps."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .picked import Picked
from .rows import Rows
from .runner import Request, Result
from .slots import Flags, Integers

Fed = Rows | Picked


def at_once(rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None) -> Result:
    """In one step, unless the model takes one token a step, or gives logits for only one."""
    signature, count = rows.runner.signature, tokens.shape[1]
    if count > 1 and (signature.fixed_tokens == 1 or (request.each and signature.last_only)):
        return _in_pieces(rows, request, tokens, real, range(1, count))
    return _step(rows, request, tokens, real)


def for_each(rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None) -> Result:
    """No token's result depends on the tokens after it."""
    signature, count = rows.runner.signature, tokens.shape[1]
    if signature.fixed_tokens == 1 or signature.last_only or rows.runner.layout.mixes_rows:
        return _in_pieces(rows, request, tokens, real, range(1, count))
    cuts = np.unique(rows.switch - rows.slots.lengths).tolist() if rows.switch else []
    if cuts := [cut for cut in cuts if 0 < cut < count]:
        return _in_pieces(rows, request, tokens, real, cuts)
    return _step(rows, request, tokens, real)


def for_last(rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None) -> Result:
    """The tokens before each row's last only fill the cache, in steps of a bounded size."""
    last, chunk = tokens.shape[1] - 1, rows.runner.chunk
    cuts = [*range(last % chunk or chunk, last + 1, chunk)]
    *earlier, (_, final, final_mask) = _pieces(rows, tokens, real, cuts)
    for _, part, mask in earlier:
        if mask is None or mask.any():
            _step(rows, rows.runner.filling, part, mask)
    return _step(rows, request, final, final_mask)


def with_draws(
    rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None, runs_ahead: bool
) -> Result:
    """Each drawn token but the last is fed in its turn."""
    left, drawn = request.steps, []
    if left == 1:
        return at_once(rows, request, tokens, real)
    rows.check_room(int(rows.slots.lengths.max()) + tokens.shape[1] + left - 1)
    while left:
        steps = rows.steps_together(left) if runs_ahead and tokens.shape[1] == 1 else 1
        result = at_once(rows, Request(False, request.sampler, steps), tokens, real)
        drawn.append(result.values)
        left, tokens = left - steps, result.values[:, -1:]
    return result if len(drawn) == 1 else Result(np.concatenate(drawn, axis=1), result.states)


def _step(rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None) -> Result:
    result = rows.runner.result(request, len(tokens), tokens.shape[1])
    rows.advance(request, tokens, real, result)
    return result


def _in_pieces(
    rows: Fed, request: Request, tokens: NDArray[Any], real: Flags | None, cuts: Iterable[int]
) -> Result:
    whole = rows.runner.result(request, len(tokens), tokens.shape[1])
    for places, part, mask in _pieces(rows, tokens, real, cuts):
        if mask is not None and not mask.any():  # it would leave a gap in slots that rows share
            whole.values[places] = 0
            continue
        values, states = _step(rows, request, part, mask)
        whole.values[places if request.each else ...] = values
        if whole.states is not None:
            whole.states[places] = states
    return whole


def _pieces(
    rows: Fed, tokens: NDArray[Any], real: Flags | None, cuts: Iterable[int]
) -> Iterator[tuple[tuple[Integers, Integers], NDArray[Any], Flags | None]]:
    """The places, tokens and mask between the cuts, once each row's padding is on its left."""
    given = np.ones(tokens.shape[:2], bool) if real is None else real
    rows.check_room(int((rows.slots.lengths[:, 0] + given.sum(axis=1)).max()))
    order = np.argsort(given, axis=1, kind="stable")
    for start, end in pairwise([0, *cuts, tokens.shape[1]]):
        places = np.arange(len(tokens))[:, None], order[:, start:end]
        yield places, tokens[places], None if given[places].all() else given[places]
