"""How many positions a model has, by the configs beside it."""

import math
import warnings
from pathlib import Path
from typing import Any

from ...format.errors import Error
from .configs import CONFIG, GENAI_CONFIG, Json, read_json, section, text_config

_LIMITS = ("max_position_embeddings", "n_positions", "max_target_positions")
# These can also be the length of the training texts. They are the limit only where transformers
# says so, and elsewhere can only raise it.
_LENGTHS = {
    "max_seq_len": ("dbrx",),
    "model_max_length": ("bailing_hybrid", "kimi_linear"),
    "max_sequence_length": (),
    "seq_length": (),
}
_ORIGINAL = "original_max_position_embeddings"


def position_limit(folder: Path, vocabulary: int | None = None) -> int | None:
    """How many positions the model in `folder` has, or None if no config sets a limit.

    A config for another size of `vocabulary` is another model's, and does not count.
    """
    try:
        config = read_json(folder / CONFIG)
        config |= text_config(config)
        genai = section(read_json(folder / GENAI_CONFIG), "model")
        config, genai = (
            part if vocabulary is None or part.get("vocab_size") in (None, vocabulary) else {}
            for part in (config, genai)
        )
        if _is_unlimited(config):
            return None
        limits = (
            _limit(config, folder / CONFIG),
            _size(genai, "context_length", folder / GENAI_CONFIG),
        )
    except Error as error:  # the file may be nothing to do with the model
        warnings.warn(f"{error}; it sets no limit on positions", stacklevel=2)
        return None
    return int(max(limits)) or None


def _is_unlimited(config: Json) -> bool:
    """Whether attention has a bias by distance, or a rotation that stretches to any length."""
    flags = "alibi", "use_alibi", "relative_attention_num_buckets", "use_dynamic_ntk"
    return (
        any(map(config.get, flags))
        or bool(section(config, "attn_config").get("alibi"))
        or config.get("position_embedding_type") == "alibi"
    )


def _limit(config: Json, file: Path) -> float:
    names = [*_LIMITS, *(n for n, types in _LENGTHS.items() if config.get("model_type") in types)]
    if not (stated := max(_size(config, name, file) for name in names)):
        return 0
    rope = section(config, "rope_scaling", "rope_parameters")
    by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
    stretched = [_stretched(stated, config, part, file) for part in (rope, *by_layer_type)]
    return max(stated, *stretched, *(_size(config, name, file) for name in _LENGTHS))


def _stretched(stated: float, config: Json, rope: Json, file: Path) -> float:
    """How far a scaled rotation reaches. A config may state the length before or after scaling."""
    kind = rope.get("rope_type", rope.get("type"))
    original = _size(config, _ORIGINAL, file) or _size(rope, _ORIGINAL, file) or stated
    if kind in ("llama3", "longrope", "su") and stated > original:
        return stated  # their factor is no ratio of lengths: Llama 3.2 has 32, for 16 times as many
    return (stated if kind == "dynamic" else original) * _size(rope, "factor", file)


def _size(config: Json, name: str, file: Path) -> float:
    """0 where there is none, which configs also write as null or -1."""
    value: Any = config.get(name)
    if value is None:
        return 0
    if type(value) not in (int, float) or (isinstance(value, float) and not math.isfinite(value)):
        raise Error(f"{file}: {name} must be a number, not {value!r}")
    return float(value) if 0 < value < 2**31 else 0
