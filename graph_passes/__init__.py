"""ONNX in, ONNX out: the passes that rewrite a decoder into kvfuse's ops."""

from .pipeline import rewrite_model
from .report import LayerDetail, Refusal, Report

__all__ = ["LayerDetail", "Refusal", "Report", "rewrite_model"]
