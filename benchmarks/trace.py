"""What the GPU does in one step. torch's profiler sees the work of every library in the process."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

Event = dict[str, Any]

_MARK = "traced step"
_MARGIN = 0.01  # seconds of quiet around a step, as the host's and device's clocks differ


def trace_step(step: Callable[[], object], steps: int = 4) -> list[Event]:
    """Calls `step` `steps` times, and returns the last call's events in Chrome's trace format."""
    torch.zeros(1, device="cuda")  # the profiler needs a current context
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            with record_function(_MARK):
                time.sleep(_MARGIN)
                step()
                time.sleep(_MARGIN)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(errors="replace"))["traceEvents"]
    events = sorted((event for event in events if "dur" in event), key=lambda event: event["ts"])
    mark = [event for event in _of(events, "user_annotation") if event["name"] == _MARK][-1]
    return [event for event in events if 0 < event["ts"] - mark["ts"] < mark["dur"]]


def replay_microseconds(run: Callable[[], object], repeats: int) -> float:
    """The median device time of the graphs that `run` launches, from first kernel to last."""
    run(), run()  # the second run captures
    launches = defaultdict(list)
    for kernel in _of(trace_step(lambda: [run() for _ in range(repeats)], steps=1), "kernel"):
        launches[kernel["args"]["correlation"]].append(kernel)
    if min(map(len, launches.values())) == 1:
        raise RuntimeError("the kernels were launched one by one, not replayed")
    return statistics.median(map(_span, launches.values()))


def _span(kernels: list[Event]) -> float:
    return float(max(kernel["ts"] + kernel["dur"] for kernel in kernels) - kernels[0]["ts"])


def describe(events: list[Event]) -> str:
    kernels = _of(events, "kernel")
    if not kernels:
        return "The profiler saw no kernel."
    # The kernels of one graph launch share that launch's correlation id.
    launches = {kernel["args"].get("correlation") for kernel in kernels}
    copies = _of(events, "gpu_memcpy", "gpu_memset")
    return "\n".join(
        [
            f"{len(kernels)} kernels from {len(launches)} launches, over {_span(kernels):.1f} µs:",
            *_by_name(kernels),
            f"{len(copies)} copies and fills, timed from the first kernel's start:",
            *(
                f"  {copy['ts'] - kernels[0]['ts']:+9.1f} µs {copy['dur']:7.1f} µs  "
                f"{copy['name']}, {copy['args'].get('bytes', '?')} bytes"
                for copy in copies
            ),
            "Host calls (the profiler leaves out most of the driver's):",
            *_by_name(_of(events, "cuda_runtime", "cuda_driver")),
        ]
    )


def _of(events: list[Event], *categories: str) -> list[Event]:
    return [event for event in events if event.get("cat") in categories]


def _by_name(events: list[Event]) -> list[str]:
    """One line for each name and launch size, in order of first appearance."""
    durations = defaultdict(list)
    for event in events:
        args = event.get("args", {})
        sizes = "".join(f" {key} {args[key]}" for key in ("grid", "block") if key in args)
        durations[event["name"][:80] + sizes].append(event["dur"])
    return [
        f"  {len(times):4} x {sum(times) / len(times):7.1f} = {sum(times):8.1f} µs  {name}"
        for name, times in durations.items()
    ]
