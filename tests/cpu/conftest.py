from pathlib import Path

import pytest

_FLAGS = {"avx2": {"avx2", "fma"}, "avx512": {"avx512bw", "avx512vl"}}


@pytest.fixture(params=["plain", "portable", "avx2", "avx512"])
def back_end(request):
    """The function bodies in plain ORT, and the kernels for each instruction set."""
    if not _FLAGS.get(request.param, set()) <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor has no {request.param}")
    return request.param
