"""Decode time before and after the rewrite, over context lengths."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import api
from ..format.errors import Error
from ..format.layout import read_layout
from ..session import opening, runtime
from .timed_decoding import BoundDecoder, CacheDecoder

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CONTEXTS = (128, 1024, 4096)
WARM_UP = 3
STEPS_A_TURN = 4


@dataclass(frozen=True)
class Timing:
    context: int
    before_ms: float | None  # the median time of a token; None without an original
    after_ms: float
    speed_up: float | None
    gigabytes_per_second: float  # after: the weights and live cache that a step reads


@dataclass(frozen=True)
class Benchmark:
    device: str
    timings: list[Timing]

    @property
    def labels(self) -> tuple[str, str]:
        return "stock ORT on cpu", f"kvfuse on {self.device}"

    def __str__(self) -> str:
        before, after = self.labels
        rows = [["Context", f"ms, {before}", f"ms, {after}", "Speed-up", "Tokens/s", "GB/s"]]
        rows += [
            [
                str(each.context),
                f"{each.before_ms:.2f}" if each.before_ms else "-",
                f"{each.after_ms:.2f}",
                f"{each.speed_up:.2f}x" if each.speed_up else "-",
                f"{1e3 / each.after_ms:.1f}",
                f"{each.gigabytes_per_second:.1f}",
            ]
            for each in self.timings
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def bench(
    original: Path | None,
    rewritten: Path,
    device: str,
    contexts: list[int] | None,
    turns: int,
    track: Callable[[list[int]], Iterable[int]] = iter,
    threads: int | None = None,
) -> Benchmark:
    """`track` is given the contexts, to show progress over them."""
    shares_cores = original is not None and device == "cpu"
    options = (turn_taking_options if shares_cores else runtime.session_options)(threads)
    session = api.session(rewritten, device, options)
    positions = read_layout(session.get_modelmeta().custom_metadata_map).longest
    if positions is not None and positions <= steps_of(turns):
        raise Error(
            f"{turns} turns take more than the model's {positions} positions; lower --turns"
        )
    contexts = _fitting(contexts, positions and positions - steps_of(turns))
    stock = original and opening.stock_session(original, turn_taking_options(threads))
    return Benchmark(device, [_time(stock, session, each, turns) for each in track(contexts)])


def steps_of(turns: int) -> int:
    return WARM_UP + turns * STEPS_A_TURN


def median_milliseconds(
    steps: list[Callable[[], None]], turns: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The functions take turns, so that a busy machine slows all alike."""
    seconds: list[list[float]] = [[] for _ in steps]
    for count in (WARM_UP, *[STEPS_A_TURN] * turns):
        for step, taken in zip(steps, seconds, strict=True):
            for _ in range(count):
                start = clock()
                step()
                taken.append(clock() - start)
    return [1e3 * statistics.median(taken[WARM_UP:]) for taken in seconds]


def turn_taking_options(threads: int | None = None) -> Any:
    """Otherwise one session's idle threads would spin through the other's turn."""
    options = runtime.session_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _fitting(contexts: list[int] | None, longest: int | None) -> list[int]:
    if contexts is None:
        contexts = sorted({max(min(context, longest or context), 1) for context in CONTEXTS})
    if longest is not None and max(contexts) > longest:
        raise Error(f"the model's positions leave room for a context of {longest} at most")
    return contexts


def _time(
    stock: "InferenceSession | None", session: "InferenceSession", context: int, turns: int
) -> Timing:
    decoder = CacheDecoder(session, context, steps_of(turns))
    layout, steps = decoder.cache.layout, [decoder.step]
    try:
        if stock is not None:
            shares_buffer = layout.padding == "right"  # as GroupQueryAttention can
            steps.append(BoundDecoder(stock, layout, context, steps_of(turns), shares_buffer).step)
        after, *rest = median_milliseconds(steps, turns)
    except Error:
        raise
    except Exception as error:  # ORT's exceptions share no narrower base
        raise Error(
            f"stock ONNX Runtime cannot run the original: {runtime.cause(error)}"
        ) from error
    before = rest[0] if rest else None
    gigabytes = (layout.weight_bytes + decoder.cache.bytes_a_step(context)) / 1e9
    return Timing(context, before, after, before and before / after, gigabytes / after * 1e3)
