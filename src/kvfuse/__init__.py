"""Makes exported ONNX language models decode at the speed of memory."""

from .cache import KVCache
from .comparison import Verification, verify
from .graph_passes import Error, Refusal, Report
from .inspection import Inspection, inspect
from .libraries import library_path, provider_path
from .rewriting import rewrite
from .sampling import Sampler
from .sessions import cpu_nodes, session
from .version import __version__

__all__ = [
    "Error",
    "Inspection",
    "KVCache",
    "Refusal",
    "Report",
    "Sampler",
    "Verification",
    "__version__",
    "cpu_nodes",
    "inspect",
    "library_path",
    "provider_path",
    "rewrite",
    "session",
    "verify",
]
