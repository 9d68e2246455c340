"""What a model's name stands for: an ONNX file, a checkpoint's folder, or a Hugging Face id."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..engine import companions
from ..format import paths, staging
from ..format.errors import Error
from . import entries, hub, places

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REVISIONS = "revisions"  # for each id and revision, the commit that was last used


@dataclass(frozen=True)
class Checkpoint:
    """A folder that transformers saved."""

    name: str
    commit = None

    @property
    def label(self) -> str:
        return Path(self.name).name

    def key(self) -> object:
        """Changes when the model does."""
        folder = Path(self.name)
        found = {*folder.iterdir(), *companions.found_in(folder).values()}
        return sorted(entries.identity(file) for file in found if file.is_file())

    def fetch(self, check: Callable[[Path], object] = lambda _: None) -> Path:
        return Path(self.name)

    def remember(self) -> None:
        """Nothing is needed to find it again."""


@dataclass(frozen=True)
class Repository:
    """A Hugging Face id, at a commit. Nothing of it need be on this machine."""

    name: str
    revision: str
    commit: str

    @property
    def label(self) -> str:
        return self.name

    def key(self) -> object:
        return self.commit

    def fetch(self, check: Callable[[Path], object] = lambda _: None) -> Path:
        """A checkpoint's folder or an ONNX file; see `hub.download`."""
        return hub.download(self.name, self.revision, self.commit, check)

    def remember(self) -> None:
        """Makes this the commit to use while the Hub is silent."""
        last_used = places.place(_REVISIONS, self.name, self.revision)
        if _commit_in(last_used) != self.commit:
            with suppress(OSError):  # a store may be read-only
                last_used.parent.mkdir(exist_ok=True)
                with staging.scratch(places.models()) as scratch:
                    (scratch / "commit").write_text(self.commit)
                    (scratch / "commit").replace(last_used)


Source = Path | Checkpoint | Repository


def find(
    model: paths.StrPath, revision: str | None = None, prefers_checkpoint: bool = False
) -> Source:
    """With `prefers_checkpoint`, a folder's own safetensors win over the exports in its onnx/."""
    if found := repository(model, revision):
        return found
    with paths.blamed_on(path := paths.as_path(model), "cannot be opened"):
        exports = ["*.onnx"] if prefers_checkpoint else ["*.onnx", "onnx/*.onnx"]
        if any(path.glob("*.safetensors")) and not any(any(path.glob(each)) for each in exports):
            return Checkpoint(str(path.resolve()))
    return paths.find_model(path)


def repository(model: paths.StrPath, revision: str | None) -> Repository | None:
    """None for a path. Only a str can be an id."""
    if isinstance(model, str) and is_hub_id(model):
        return _at_commit(model, revision or hub.MAIN)
    if revision is not None:
        raise Error(f"--revision is for a Hugging Face id, and {model} is a path")
    return None


def is_hub_id(model: str) -> bool:
    if not _HUB_ID.fullmatch(model) or model.endswith(".onnx"):
        return False
    with paths.blamed_on(Path(model), "cannot be opened"):
        return not Path(model).exists()


def remembered_commits() -> set[str | None]:
    """Those that some branch, tag or hash stood for when it was last used."""
    return set(map(_commit_in, (places.root() / _REVISIONS).glob("*")))


def _at_commit(model_id: str, revision: str) -> Repository:
    """At the commit that the Hub names, or else at the one that it last named."""
    if not isinstance(revision, str):
        raise Error(f"revision must be a branch, a tag or a commit, not {revision!r}")
    if hub.COMMIT.fullmatch(revision):
        return Repository(model_id, revision, revision)
    try:
        return Repository(model_id, revision, hub.ask(model_id, revision).commit)
    except hub.NoAnswer as error:
        commit = _commit_in(places.place(_REVISIONS, model_id, revision))
        if commit is None:
            if (snapshot := hub.cached(model_id, revision)) is None:
                raise hub.failure(model_id, error) from error
            commit = snapshot.commit
        warnings.warn(
            f"the Hub did not say where {revision} of {model_id} is now "
            f"({type(error.__cause__).__name__}); "
            f"using commit {commit[:7]}, which is on this machine",
            stacklevel=2,
        )
        return Repository(model_id, revision, commit)


def _commit_in(file: Path) -> str | None:
    text = file.read_text("ascii", "replace") if file.is_file() else ""
    return text if hub.COMMIT.fullmatch(text) else None
