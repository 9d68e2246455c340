"""Makes exported ONNX language models decode at the speed of memory."""

from .cache import KVCache
from .cache.sampler import Sampler
from .format.errors import Error
from .graph_passes import Refusal, Report
from .rewriting import rewrite
from .session.libraries import library_path, provider_path
from .session.opening import cpu_nodes, session
from .tools.comparison import Verification, verify
from .tools.inspection import Inspection, inspect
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
