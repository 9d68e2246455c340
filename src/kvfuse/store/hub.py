"""Checkpoints on the Hugging Face Hub."""

import re
from pathlib import Path

from ..format.errors import Error

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

_CHECKPOINT_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_OLDER_WEIGHTS = ["pytorch_model*.bin"]
_TIMEOUT_SECONDS = 10


class NoAnswer(Error):
    """The Hub is out of reach, or does not show this repository."""


def commit_of(model_id: str, revision: str) -> str:
    """The commit that a branch or tag is at now."""
    if COMMIT.fullmatch(revision):
        return revision
    import huggingface_hub
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        api = huggingface_hub.HfApi()
        return str(api.model_info(model_id, revision=revision, timeout=_TIMEOUT_SECONDS).sha)
    except RevisionNotFoundError as error:
        raise Error(f"{model_id} has no revision {revision!r} on the Hub") from error
    except Exception as error:  # the hub and its HTTP client share no narrower base
        raise NoAnswer(type(error).__name__) from error


def download(model_id: str, revision: str = MAIN) -> Path:
    """The checkpoint's folder in the Hub's own cache. It is named after the commit."""
    import huggingface_hub

    def fetch(at: str, patterns: list[str]) -> Path:
        return Path(
            huggingface_hub.snapshot_download(model_id, revision=at, allow_patterns=patterns)
        )

    folder = fetch(revision, _CHECKPOINT_FILES)
    return folder if any(folder.glob("*.safetensors")) else fetch(folder.name, _OLDER_WEIGHTS)
