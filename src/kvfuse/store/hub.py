"""Models on the Hugging Face Hub. No pickle and no code is downloaded."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from ..engine import companions
from ..engine.settings.configs import CONFIG, read_json, section
from ..format.checkpoint_files import INDEX, WEIGHTS, no_weights, shard_names
from ..format.errors import Error
from ..format.paths import DEFAULT_NAME, HEAD_FILE, files_under

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

_TIMEOUT_SECONDS = 10
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # torch's exporter colours its errors


class NoAnswer(Error):
    """The Hub is out of reach, or does not show this repository."""


class Snapshot(NamedTuple):
    """A repository at one commit."""

    commit: str
    files: list[str]


def ask(model_id: str, revision: str) -> Snapshot:
    """Where a branch or tag is now."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        info = HfApi().model_info(model_id, revision=revision, timeout=_TIMEOUT_SECONDS)
    except RevisionNotFoundError as error:
        raise Error(f"{model_id} has no revision {revision!r} on the Hub") from error
    except Exception as error:  # the hub and its HTTP client share no narrower base
        raise NoAnswer(summary(error)) from error
    return Snapshot(str(info.sha), [file.rfilename for file in info.siblings or ()])


def cached(model_id: str, revision: str) -> Snapshot | None:
    """What the Hub's own cache on this machine has of it."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model_id, CONFIG, revision=revision)
    except ValueError:  # the Hub allows no such id
        return None
    if not isinstance(config, str):
        return None
    return Snapshot(Path(config).parent.name, list(files_under(Path(config).parent)))


def download(
    model_id: str,
    revision: str = MAIN,
    commit: str | None = None,
    check: Callable[[Path], object] = lambda _: None,
) -> Path:
    """The checkpoint's folder in the Hub's own cache, or without one, the repository's ONNX file.

    `commit` is where `revision` is known to be. `check` is given the folder with a checkpoint's
    configs, so that it may refuse the model before the weights are fetched.
    """
    try:
        snapshot = ask(model_id, commit or revision)
    except NoAnswer as error:
        local = cached(model_id, commit or revision)
        if local is None or not any(map(_holds_weights, local.files)):
            raise failure(model_id, error) from error
        snapshot = local
    else:
        if CONFIG in snapshot.files and revision != snapshot.commit:
            _fetch(model_id, revision, CONFIG)  # so that its cache knows the branch offline

    def fetch(names: Collection[str]) -> list[Path]:
        return [_fetch(model_id, snapshot.commit, name) for name in sorted(names)]

    top = {name for name in snapshot.files if companions.is_named_as_one(name)}
    if CONFIG not in top or not {WEIGHTS, INDEX} & {*snapshot.files}:
        name = _onnx_file(model_id, snapshot.files)
        folder = name.removesuffix(Path(name).name)
        beside = [n for n in snapshot.files if companions.is_named_as_one(n.removeprefix(folder))]
        fetch({*top, *beside, *(n for n in snapshot.files if n.startswith(name))})
        return fetch([name])[0]
    fetch(top)
    check(checkpoint := fetch([CONFIG])[0].parent)
    fetch([WEIGHTS] if WEIGHTS in snapshot.files else _shards(model_id, *fetch([INDEX])))
    return checkpoint


def failure(model_id: str, cause: object) -> Error:
    return Error(f"{model_id} is no file or folder, and downloading it failed: {cause}")


def summary(error: Exception) -> str:
    """Of a library's error, in one line."""
    lines = _COLOUR.sub("", str(error)).splitlines()[:3]
    return " ".join(" ".join(lines).split()) or type(error).__name__


def _fetch(model_id: str, revision: str, name: str) -> Path:
    """At a commit, a file that is here already takes no request."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_id, name, revision=revision))
    except Exception as error:  # the hub and its HTTP client share no narrower base
        raise failure(model_id, f"{name}: {summary(error)}") from error


def _holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".onnx"))


def _shards(model_id: str, index: Path) -> list[str]:
    return shard_names(section(read_json(index), "weight_map"), f"{model_id}: {INDEX}")


def _onnx_file(model_id: str, files: list[str]) -> str:
    found = [name for name in files if name.endswith(".onnx") and Path(name).name != HEAD_FILE]
    usual = [name for name in (DEFAULT_NAME, f"onnx/{DEFAULT_NAME}") if name in found]
    if usual or len(found) == 1:
        return (usual or found)[0]
    if found:
        raise Error(f"{model_id} has several models; download and name one of {', '.join(found)}")
    raise no_weights(f"{model_id} has neither {CONFIG} with {WEIGHTS}, nor an ONNX file", files)
