"""Setting up an onnxruntime-genai folder to load the CPU kernels."""

import json
import shutil
from pathlib import Path
from typing import Any

from .graph_passes import Error
from .libraries import library_path
from .text import read_json

CONFIG = "genai_config.json"


def planned_config(folder: Path) -> dict[str, Any] | None:
    """The folder's config as its rewritten copy needs it, or None if it is not genai's."""
    if not (file := folder / CONFIG).exists():
        return None
    config, name = read_json(file), Path(library_path()).name
    try:
        options = config["model"]["decoder"].setdefault("session_options", {})
        library = options.setdefault("custom_ops_library", name)
    except (KeyError, TypeError, AttributeError) as error:
        raise Error(f"{file}: model.decoder.session_options is not an object") from error
    if library != name:
        raise Error(f"{file} names the library {library}, and onnxruntime-genai loads only one")
    return config


def set_up(model: Path, config: dict[str, Any]) -> None:
    """The library is copied, so that the folder can move, and needs no kvfuse where it goes."""
    config["model"]["decoder"]["filename"] = model.name
    library = model.with_name(Path(library_path()).name)
    library.unlink(missing_ok=True)  # writing into it would crash a process that has it loaded
    shutil.copy(library_path(), library)
    model.with_name(CONFIG).write_text(json.dumps(config, indent=4) + "\n", "utf-8")
