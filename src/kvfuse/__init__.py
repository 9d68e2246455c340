"""Makes exported ONNX language models decode at the speed of memory."""

from .graph_passes import Error, Refusal, Report, rewrite

__all__ = ["Error", "Refusal", "Report", "rewrite"]
