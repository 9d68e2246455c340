"""The files that go with a model: its tokenizer, configs and draft head."""

import os
from pathlib import Path

from ..format.errors import Error
from ..format.paths import HEAD_FILE
from ..format.record import Record
from .settings.configs import CONFIG, GENAI_CONFIG, GENERATION_CONFIG
from .text.tokenizer import companions_folder

# These belong to one export, so a repository keeps them beside the ONNX file.
_OF_THE_EXPORT = (GENAI_CONFIG, HEAD_FILE, f"{HEAD_FILE}.data", f"{HEAD_FILE}_data")
_CONFIGS = (
    *(CONFIG, GENERATION_CONFIG, "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
TEMPLATES = "additional_chat_templates"  # a folder


def found_in(folder: Path) -> dict[str, Path]:
    """Whatever in `folder` has a companion's name, even a broken link."""
    named = [folder / name for name in (*_OF_THE_EXPORT, *_CONFIGS, *VOCABULARIES)]
    found = [*filter(os.path.lexists, named), *sorted(folder.glob(f"{TEMPLATES}/*.jinja"))]
    return {file.relative_to(folder).as_posix(): file for file in found}


def is_named_as_one(name: str) -> bool:
    """`name` is a file's path within a model's folder."""
    is_template = Path(name).parent == Path(TEMPLATES) and name.endswith(".jinja")
    return is_template or name in (*_OF_THE_EXPORT, *_CONFIGS, *VOCABULARIES)


def of(model: Path) -> dict[str, Path]:
    """The companions of an ONNX file, by name."""
    if model.name == HEAD_FILE:
        return {}
    check(model)
    shared = found_in(companions_folder(model))
    found = found_in(model.parent) | {n: f for n, f in shared.items() if n not in _OF_THE_EXPORT}
    return {name: file for name, file in found.items() if file.is_file()}


def check(model: Path) -> None:
    """Raises if a later model has brought other companions into the folder of this one."""
    record = Record.for_opening(model.parent)
    if record.models.get(model.name, record.companions) != record.companions:
        raise Error(
            f"{model}: the tokenizer and configs beside it are now those of {record.last}; "
            "rewrite its original again, into a folder of its own"
        )
