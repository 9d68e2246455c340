"""The formats of quantised checkpoints. Codes, scales and zero points are moved, never rounded."""

from collections.abc import Callable

from ..config import Config
from . import compressed_tensors
from .awq import Awq
from .blocks import Format as Format
from .fp8 import Fp8
from .gptq import Gptq
from .mxfp4 import Mxfp4

_METHODS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8.of,
    "mxfp4": lambda _: Mxfp4(),
    "compressed-tensors": compressed_tensors.format_of,
}


def format_of(config: Config) -> Format | None:
    for name in filter(config.get, ("quantization_config", "compression_config")):
        settings = config.section(name)
        return _METHODS[settings.one_of("quant_method", _METHODS)](settings)
    return None
