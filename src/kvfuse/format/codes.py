"""What the codes of a quantised weight stand for, and how they lie in bytes."""

import numpy as np
import onnx_ir as ir

from .graph import Array

INT, FP8, MXFP4 = "int", "fp8", "mxfp4"

_BYTES = np.arange(256, dtype=np.uint8)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)

# The number for each code, and for each of MXFP4's scales.
NUMBERS = {
    FP8: _BYTES.view(ir.DataType.FLOAT8E4M3FN.numpy()).astype(np.float32),
    MXFP4: np.concatenate([_E2M1, -_E2M1]),
}
MXFP4_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def pack(codes: Array, bits: int) -> Array:
    """uint8 codes along the last axis, low nibble first. An odd count is padded."""
    if bits == 8:
        return codes
    packed = codes[..., ::2] & np.uint8(15)
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def unpack(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def numbers_in_bytes(format: str, bits: int) -> Array:
    """[256, 8 / bits]: what each byte holds, before zero points and scales."""
    codes = unpack(_BYTES[:, None], bits)
    return codes.astype(np.float32) if format == INT else NUMBERS[format][codes]
