from pathlib import Path

import pytest

_FLAGS = {
    "avx2": {"avx2", "fma"},
    "avx512": {"avx512bw", "avx512vl"},
    "avx512vnni": {"avx512_vnni"},
}
_KERNELS = ["portable", *_FLAGS]


def _if_supported(name):
    if not _FLAGS.get(name, set()) <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor has no {name}")
    return name


@pytest.fixture(params=["plain", "portable", "avx2", "avx512"])
def back_end(request):
    """The function bodies in plain ORT, and attention's kernels for each instruction set."""
    return _if_supported(request.param)


@pytest.fixture(params=_KERNELS)
def kernels(request):
    """Each instruction set of the dense ops."""
    return _if_supported(request.param)


@pytest.fixture(params=["plain", *_KERNELS])
def dense_back_end(request):
    return _if_supported(request.param)
