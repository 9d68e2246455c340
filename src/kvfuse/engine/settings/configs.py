"""The config files beside a model, and which of them wins, as in transformers."""

import json
from pathlib import Path
from typing import Any

from ...format.errors import Error

CONFIG, GENERATION_CONFIG, GENAI_CONFIG = (
    "config.json",
    "generation_config.json",
    "genai_config.json",
)

Json = dict[str, Any]


def read_json(file: Path) -> Json:
    """The object in `file`, or an empty one if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"{file}: not readable as JSON ({error})") from error
    if not isinstance(content, dict):
        raise Error(f"{file}: not a JSON object")
    return content


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: not UTF-8; save it again in that encoding") from error


def section(config: Json, *names: str) -> Json:
    """The first object that `config` has under one of `names`, or an empty one."""
    return next((part for name in names if isinstance(part := config.get(name), dict) and part), {})


def text_config(config: Json) -> Json:
    """The decoder's part of a config.json that describes several models."""
    return section(config, "decoder", "generator", "text_config")


def generation_configs(folder: Path) -> dict[Path, Json]:
    """What each file says about generating, the weightiest first. A null says nothing.

    onnxruntime-genai's comes before config.json, as its builder copies generation_config.json.
    """
    own, genai, config = (read_json(folder / n) for n in (GENERATION_CONFIG, GENAI_CONFIG, CONFIG))
    search = section(genai, "search")
    if not search.get("do_sample"):  # the builder fills these in, with a top_k of 1 or 50
        search = search | {"top_k": None, "top_p": None}
    ends = {"eos_token_id": section(genai, "model").get("eos_token_id")}
    legacy = _stated(text_config(config)) | _stated(config)
    if legacy.get("force_bos_token_to_be_generated"):
        legacy["forced_bos_token_id"] = legacy.get("bos_token_id")
    parts = {GENERATION_CONFIG: own, GENAI_CONFIG: search | ends, CONFIG: legacy}
    return {
        folder / name: _stated(part) for name, part in parts.items() if (folder / name).exists()
    }


def end_tokens(folder: Path) -> set[int]:
    """Those of the first config that names any."""
    for file, config in generation_configs(folder).items():
        entry = config.get("eos_token_id", [])
        tokens = entry if isinstance(entry, list) else [entry]
        if wrong := [token for token in tokens if type(token) is not int]:
            raise Error(f"{file}: eos_token_id must hold integers, not {wrong[0]!r}")
        if named := {token for token in tokens if token >= 0}:  # -1 stands for none
            return named
    return set()


def _stated(config: Json) -> Json:
    return {name: value for name, value in config.items() if value is not None}
