"""ONNX in, ONNX out: the passes that rewrite a decoder into kvfuse's ops."""

from .errors import Error
from .pipeline import rewrite, rewrite_model
from .report import Refusal, Report

__all__ = ["Error", "Refusal", "Report", "rewrite", "rewrite_model"]
