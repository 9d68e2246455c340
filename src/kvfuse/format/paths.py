"""Finding a model's files and checking that they are there, without reading its graph."""

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .checkpoint_files import no_weights
from .errors import Error
from .record import Record

StrPath = str | os.PathLike[str]

HEAD_FILE = "markov_head.onnx"  # a draft head, beside its model
DEFAULT_NAME = "model.onnx"
_HUB_FOLDER = "onnx"  # where a Hugging Face repository keeps its exports
_LARGEST_PROTOBUF = 2**31
_LFS_POINTER = re.compile(rb"version \S+git-lfs")
_LONGEST_CAUSE = 200
_OTHER_FORMATS = {
    ".safetensors": "for a checkpoint, name its folder",
    ".gguf": "kvfuse reads no GGUF, so name the checkpoint that it was made of",
}


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"a file or folder is named by a str or a Path, not {reprlib.repr(value)}")
    return Path(value)


def find_model(path: StrPath) -> Path:
    """The ONNX file that `path` is, or that the folder `path` holds."""
    with blamed_on(path := as_path(path), "cannot be opened"):
        return _model_at(path)


def _model_at(path: Path) -> Path:
    if not path.exists():
        raise Error(f"{path}: no such file or folder")
    if not path.is_dir():
        if advice := _OTHER_FORMATS.get(path.suffix):
            raise Error(f"{path}: not an ONNX model; {advice}")
        return path
    if last := last_written(path):
        return last
    if (path / DEFAULT_NAME).exists():
        return path / DEFAULT_NAME
    found = sorted(path.glob("*.onnx"))
    found = [file for file in found if file.name != HEAD_FILE] or found
    if not found and (path / _HUB_FOLDER).is_dir():
        return _model_at(path / _HUB_FOLDER)
    if not found:
        names = [file.name for file in path.iterdir()]
        also = "" if any(path.glob("*.safetensors")) else ", and no safetensors"
        raise no_weights(f"{path}: holds no .onnx file{also}", names)
    if len(found) > 1:
        raise Error(f"{path}: name one of {', '.join(file.name for file in found)}")
    return found[0]


def last_written(folder: Path) -> Path | None:
    """The model that kvfuse last wrote in `folder`, unless the user has a model.onnx there."""
    record, models = Record.for_opening(folder), {file.name: file for file in folder.glob("*.onnx")}
    is_users = DEFAULT_NAME in models and DEFAULT_NAME not in record.models
    return None if is_users else models.get(record.last)


def files_under(folder: Path) -> dict[str, Path]:
    found = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file for file in found}


@contextmanager
def blamed_on(path: Path, problem: str) -> Iterator[None]:
    """A damaged model can make protobuf, onnx-ir or numpy raise any kind of exception."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise Error(f"{error.filename or path}: {error.strerror or error}") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_CAUSE]
        raise Error(f"{path}: {problem} ({cause})") from error


def check_file(path: Path) -> None:
    if not path.is_file():
        raise Error(f"{path}: not a regular file")
    if (size := path.stat().st_size) == 0:
        raise Error(f"{path}: the file is empty")
    if size >= _LARGEST_PROTOBUF:
        raise Error(f"{path}: not an ONNX model, as those are under 2 GiB without external data")
    refuse_lfs_pointer(path)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if _LFS_POINTER.match(file.read(64)):
            raise Error(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def check_data(path: Path, location: str, size: int) -> None:
    """In the Hugging Face cache, a model and its data are links into one other folder."""
    file = path.parent / location
    homes = path.parent.resolve(), path.resolve().parent
    if not any(file.resolve().is_relative_to(home) for home in homes):
        raise Error(f"{path}: its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise Error(f"{path}: its external data {file} is missing")
    refuse_lfs_pointer(file)
    if (found := file.stat().st_size) < size:
        raise Error(f"{path}: its external data {file} is cut off, at {found} of {size} bytes")
