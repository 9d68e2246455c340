"""Mistral, whose layers all have the window, and Ministral, which lists those that do."""

from ..config import Config
from ..decoder import Decoder
from ..layers import FULL, SLIDING, Attention, GatedMlp, Heads, layer_types, pre_norm, window_of
from ..rotary import rotation_of
from . import llama


def describe(config: Config) -> Decoder:
    config.default(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    config.default(**llama.DEFAULTS)
    heads, mlp = Heads.of(config), GatedMlp.of(config)
    rotation = rotation_of(config, heads.size)
    usual = FULL if config.get("sliding_window") is None else SLIDING
    windows = [window_of(config, kind) for kind in layer_types(config, lambda _: usual)]
    return Decoder.of(config, [pre_norm(Attention(heads, rotation, w), mlp) for w in windows])
