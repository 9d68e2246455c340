"""ONNX Runtime, imported on first use: most rewrites need none, and the user picks the wheel."""

from importlib import metadata
from types import ModuleType
from typing import Any

from ..format.errors import Error

LIBRARY_VERSION = (1, 22)
PROVIDER_VERSION = (1, 24)
FATAL_ONLY = 4  # ORT's log severity


def onnxruntime(oldest: tuple[int, int] = LIBRARY_VERSION) -> ModuleType:
    """The `onnxruntime` module, or an Error that says what to install."""
    try:
        import onnxruntime as ort
    except ImportError as error:
        raise Error(f"ONNX Runtime cannot be imported ({error}): {_remedy(oldest)}") from error
    if _numbers(ort) < oldest:
        raise Error(f"ONNX Runtime {ort.__version__} is too old: {_remedy(oldest)}")
    module: ModuleType = ort
    return module


def version() -> tuple[int, ...]:
    return _numbers(onnxruntime())


def _numbers(ort: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def wheels() -> list[str]:
    """The installed distributions that provide `onnxruntime`, in the order of sys.path."""
    return list(dict.fromkeys(metadata.packages_distributions().get("onnxruntime", [])))


def _remedy(oldest: tuple[int, int]) -> str:
    """Installing a second wheel would overwrite files of the first."""
    wheel, version = next(iter(wheels()), "onnxruntime"), f">={oldest[0]}.{oldest[1]}"
    return f"pip install --upgrade '{wheel}{version}'"


def session_options(threads: int | None = None) -> Any:
    """By default, ORT runs a thread on each core."""
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads or 0
    return options


def run_options() -> Any:
    options = onnxruntime().RunOptions()
    options.log_severity_level = FATAL_ONLY  # a failure is raised instead
    options.add_run_config_entry("gpu_graph_id", "-1")  # its absence costs 60 µs
    return options


def cause(error: Exception) -> str:
    """An ORT error's own message, without the account of the node that raised it."""
    return str(error).rpartition("Status Message: ")[2].strip().removeprefix("kvfuse: ")
