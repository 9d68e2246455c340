"""The record, in a folder, of the files that kvfuse wrote there."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import Error

FILE = ".kvfuse.json"


@dataclass
class Record:
    """Its names are only compared with a folder's own: it may have come with a download."""

    files: dict[str, str] = field(default_factory=dict)  # each name's digest, as it was written
    last: str = ""  # the model that the folder opens as
    companions: str = ""  # a digest of the tokenizer, configs and draft head; empty for none
    models: dict[str, str] = field(default_factory=dict)  # the `companions` that each came with

    @classmethod
    def of(cls, folder: Path) -> "Record":
        """An empty one, if the folder has none."""
        if not (file := folder / FILE).exists():
            return cls()
        try:
            fields = json.loads(file.read_bytes())
            return cls(
                dict(fields["files"]),
                str(fields["last"]),
                str(fields["companions"]),
                dict(fields["models"]),
            )
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise Error(f"{file}: kvfuse's record of its files is damaged; delete it") from error

    @classmethod
    def for_opening(cls, folder: Path) -> "Record":
        """Damage to it matters only where there are several models to tell apart."""
        try:
            return cls.of(folder)
        except Error:
            if len(list(folder.glob("*.onnx"))) > 1:
                raise
            return cls()

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=2, sort_keys=True) + "\n")


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def stamp(file: Path) -> str:
    """Changes whenever the file does, without reading it. No program can set ctime back."""
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
