"""`kvfuse doctor --self-test`: each GPU kernel against its op's function body."""

from .running import GpuReport, check_gpu

__all__ = ["GpuReport", "check_gpu"]
