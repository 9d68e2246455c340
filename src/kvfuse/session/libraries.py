"""Where the native libraries are."""

import sys
from pathlib import Path

from ..format.errors import Error


def library_path() -> str:
    """The CPU kernels, for `SessionOptions.register_custom_ops_library`."""
    return _find("libkvfuse_cpu.so")


def provider_path() -> str:
    """The GPU provider, for `onnxruntime.register_execution_provider_library`."""
    return _find("libkvfuse_provider.so")


def _find(name: str) -> str:
    # An editable install spreads the package over several folders.
    for folder in sys.modules["kvfuse"].__path__:
        if (path := Path(folder, name)).is_file():
            return str(path)
    raise Error(f"{name} is missing from the kvfuse package; reinstall kvfuse with pip")
