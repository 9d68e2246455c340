import pytest
import torch

from tests.support.api.mock_hub import REPOSITORY, MockHub
from tests.support.api.versions import TOKENS, write_version


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    old = write_version(folder / "old", 1, torch.bfloat16)
    new = write_version(folder / "new", 2, torch.float32)
    assert old.text != new.text
    return old, new


@pytest.fixture
def hub(monkeypatch, tmp_path, versions, store_root):
    server = MockHub()
    server.use(monkeypatch, tmp_path / "hub")
    server.first = server.push(versions[0].folder)
    yield server
    server.stop()


@pytest.fixture
def generate(command):
    def run(model=REPOSITORY, *options):
        flags = "--raw", f"--max-tokens={TOKENS}", "--device=cpu"
        return command("generate", model, "Hi", *flags, *options)

    return run


@pytest.fixture
def stored(store_root):
    """Lists the folders of the store's models."""
    return lambda: sorted((store_root / "models").glob("*"))


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr("kvfuse.store.exporting.find_spec", lambda _: None)
