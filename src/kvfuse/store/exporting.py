"""Running torch and transformers, which only the `export` extra brings."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..format import record
from ..format.errors import Error
from ..session import runtime
from . import hub, places
from .sources import Checkpoint, Repository

_PACKAGES = "torch", "transformers"


def is_installed() -> bool:
    return all(map(find_spec, _PACKAGES))


def require(need: str) -> None:
    """`need` says what calls for the extra."""
    if not is_installed():
        raise Error(f"{need} needs kvfuse's `export` extra: pip install {' '.join(_PACKAGES)}")


def code_digest() -> str:
    """Changes with what decides an export."""
    return f"{record.digest(Path(__file__).parent.with_name('export.py'))} {_opset()}"


def entry_of(source: Checkpoint | Repository) -> Path:
    """Where its export is, if a comparison has called for one."""
    return places.place("models", f"{source.label}-export", (source.key(), code_digest()))


def activity(name: str) -> str:
    return f"Exporting {name} with torch, which takes minutes"


def export(name: str, checkpoint: Path, folder: Path) -> None:
    """Writes the float32 model, with its tokenizer and configs."""
    with _quietly(f"exporting {name}"):
        from ..export import export_dynamo

        export_dynamo(checkpoint, folder, _opset())


def convert_tokenizer(name: str, checkpoint: Path, folder: Path) -> None:
    """Writes tokenizer.json for a checkpoint that has only an older kind of vocabulary."""
    with _quietly(f"converting the tokenizer of {name}"):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _opset() -> int:
    return 18 if runtime.onnxruntime().__version__.startswith("1.22.") else 23


@contextmanager
def _quietly(activity: str) -> Iterator[None]:
    """Silences the libraries, and turns their failures into one line."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            import transformers

            transformers.logging.disable_progress_bar()
            yield
    except Exception as error:  # transformers and torch share no narrower base
        raise Error(f"{activity} failed: {hub.summary(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
