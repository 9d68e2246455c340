"""Setting up an onnxruntime-genai folder to load the CPU kernels."""

import json
from pathlib import Path

from ..engine.settings.configs import GENAI_CONFIG, read_json
from ..format.errors import Error

LIBRARY = "libkvfuse_cpu.so"  # a copy, so that the folder needs no kvfuse where it goes


def config_for(file: Path, model_name: str) -> bytes:
    """The config `file`, as a rewritten model of that name needs it."""
    config = read_json(file)
    try:
        decoder = config["model"]["decoder"]
        options = decoder.setdefault("session_options", {})
        library = options.setdefault("custom_ops_library", LIBRARY)
    except (KeyError, TypeError, AttributeError) as error:
        raise Error(f"{file}: model.decoder.session_options is not an object") from error
    if library != LIBRARY:
        raise Error(f"{file} names the library {library}, and onnxruntime-genai loads only one")
    decoder["filename"] = model_name
    return (json.dumps(config, indent=4) + "\n").encode()


def is_set_up(folder: Path, model_name: str) -> bool:
    """Whether the folder's config loads that model, with the library."""
    try:
        decoder = read_json(folder / GENAI_CONFIG)["model"]["decoder"]
        named = decoder["filename"], decoder["session_options"]["custom_ops_library"]
    except (Error, KeyError, TypeError):
        return False
    return named == (model_name, LIBRARY)
