import pytest

from tests.api.conftest import command, store_root  # noqa: F401

from .installation import counter


@pytest.fixture(autouse=True)
def _no_lost_kernels(pytestconfig):
    """A test whose model needs more of the provider than the stand-in has would show nothing."""
    if pytestconfig.getoption("--gpu"):
        yield
        return
    before = counter("lost_kernels")
    yield
    assert counter("lost_kernels") == before
