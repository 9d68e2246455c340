"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL.

They rotate by three positions, which for text are all the same.
"""

from ..config import Config
from ..decoder import Decoder
from ..rotary import settings_of
from . import qwen


def describe_2(config: Config) -> Decoder:
    config.default(rope_theta=1e6, rms_norm_eps=1e-5, num_key_value_heads=8, max_window_layers=80)
    return qwen.describe_2(config, _rotary_settings(config))


def describe_3(config: Config) -> Decoder:
    config.default(rope_theta=5e5)
    return qwen.describe_3(config, _rotary_settings(config))


def _rotary_settings(config: Config) -> Config:
    settings = settings_of(config)
    settings.ignore("mrope_section", "mrope_interleaved")
    settings.rename("mrope", "default", "rope_type", "type")
    return settings
