"""ONNX in, ONNX out: the passes that rewrite a decoder into kvfuse's ops."""

from .errors import Error
from .pipeline import rewrite_model
from .report import LayerDetail, Refusal, Report

__all__ = ["Error", "LayerDetail", "Refusal", "Report", "rewrite_model"]
