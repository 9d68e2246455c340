"""What the simulator was asked to do, and what it holds."""

import ctypes
import functools
import re
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from .rocm import LIBRARIES, rocm_path, simulates


@functools.cache
def library():
    loaded = ctypes.CDLL(str(rocm_path() / "lib" / LIBRARIES[0]))
    for function in (
        loaded.simulator_trace,
        loaded.simulator_take_errors,
        loaded.hipGetErrorString,
    ):
        function.restype = ctypes.c_char_p
    loaded.simulator_usage.restype = ctypes.POINTER(ctypes.c_long)
    return loaded


class Trace(list):
    """(kind, detail) pairs, in order.

    `launch`, `captured` and `replayed` name a kernel or `gemm`; in a graph also `copy` or `fill`.
    `host_to_device`, `device_to_host`, `device_to_device`, `fill` and `allocate` give bytes.
    `graph_launch`, `synchronise`, `free` and `compile` have no detail, nor has `null_stream`, which
    comes before any work that is queued there.
    """

    def kinds(self):
        return [kind for kind, _ in self]

    def details(self, *kinds):
        return [detail for kind, detail in self if kind in kinds]

    def kernels(self):
        """Those that ran, each with the number of its form."""
        return self.details("launch", "replayed")

    def functions(self):
        """How often each kernel function ran, in any of its forms."""
        return Counter(re.sub(r"_\d+$", "", name) for name in self.kernels())


@contextmanager
def tracing():
    """Yields a Trace that is filled when the block ends."""
    trace = Trace()
    library().simulator_trace(1)
    try:
        yield trace
    finally:
        lines = library().simulator_trace(0).decode().splitlines()
        trace.extend(line.partition(" ")[::2] for line in lines)


@contextmanager
def launching(device, **counts):
    """Asserts how often the block runs these kernel functions, where a simulator can tell."""
    if not simulates(device):
        yield
        return
    with tracing() as trace:
        yield
    ran = trace.functions()
    assert {name: ran[name] for name in counts} == counts, ran


@contextmanager
def taking_a_taller_tile(device, than):
    """Asserts that the block's products take other tiles than those of a step of few rows."""
    if not simulates(device):
        yield
        return
    with tracing() as short:
        than()
    with tracing() as tall:
        yield
    products = {name for name in tall.kernels() if name.startswith("project_staged")}
    assert products
    assert products.isdisjoint(short.kernels())


class Usage(NamedTuple):
    bytes: int
    allocations: int
    modules: int
    graphs: int
    blas_handles: int


def usage():
    return Usage(*library().simulator_usage()[: len(Usage._fields)])


def take_errors():
    return library().simulator_take_errors().decode().splitlines()
