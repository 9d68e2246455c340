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


def skewed_kernel(function):
    """Whatever kernels of this function change is a little off, as with a wrong constant."""
    return _setting("simulator_skew_kernel", function)


def misread_argument(function, place, byte):
    """Kernels of this function see `byte` at that place of their argument."""
    return _setting("simulator_misread_argument", f"{function} {place} {byte}")


def slow_launches(milliseconds):
    """For all kernels but the chain."""
    return _setting("simulator_slow_launches", milliseconds)


def another_release():
    """The runtime reports another version."""
    return _setting("simulator_pose_as_release", 1)


def failing_captures():
    return _setting("simulator_refuse_captures", 1)


REPLAY_FAULTS = ("loses its last node", "overtakes copies", "loses nodes past 200")


def replay_that(fault):
    return _setting("simulator_spoil_replays", 1 + REPLAY_FAULTS.index(fault))
