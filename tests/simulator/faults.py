"""Makes the simulator behave otherwise for the length of a `with` block."""

from contextlib import contextmanager
from ctypes import c_char_p, c_long

from .trace import library


@contextmanager
def _setting(name, value):
    set_to = getattr(library(), name)
    set_to(c_char_p(value.encode()) if isinstance(value, str) else c_long(value))
    try:
        yield
    finally:
        set_to(c_long(0))


def memory_of(size):
    """Allocations fail that would bring the bytes in use above `size`."""
    return _setting("simulator_limit_memory", size)


def failing_compiles():
    return _setting("simulator_refuse_compiles", 1)


def skipped_kernels():
    """Everything but the kernels themselves still happens, so many steps take little time."""
    return _setting("simulator_skip_kernels", 1)


def lost_kernel(function):
    """Kernels of this function, such as "decode" or "gemm", write nothing."""
    return _setting("simulator_lose_kernel", function)


def failing_captures():
    return _setting("simulator_refuse_captures", 1)


REPLAY_FAULTS = ("loses its last node", "overtakes copies", "loses nodes past 200")


def replay_that(fault):
    return _setting("simulator_spoil_replays", 1 + REPLAY_FAULTS.index(fault))
