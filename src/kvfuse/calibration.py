"""Fits the scales of an fp8 cache to the keys and values that a text gives."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from . import sessions
from .copying import CopyingCache
from .graph_passes import Error, files
from .graph_passes.graph import Array
from .graph_passes.layout import Layout
from .signature import Signature, read_layout
from .text import Tokenizer, companions_folder

MOST_TOKENS = 4096
SEQUENCE_TOKENS = 1024
HEADROOM = 4  # other text may give numbers this many times larger before any saturates

_MOST_CHARACTERS = 32 * MOST_TOKENS
_STEP_TOKENS = 256  # bounds the memory that logits take
_LARGEST_FP8 = 448
# Doubling a scale changes no rounding, so these are all the choices there are, on a grid.
_FRACTIONS = np.exp2(np.arange(32) / 32, dtype=np.float32)
# Most heads give a sequence's first token much of their weight, and it is alike in every text. So
# its rounding error reaches every query, while those of the other tokens largely cancel.
_FIRST_TOKEN_WEIGHT = 16  # times that of all the others together
_SAMPLE_STRIDE = 8


class Calibration:
    """The text in `file`, as the tokenizer beside the ONNX file `model` reads it."""

    def __init__(self, file: files.StrPath, model: Path) -> None:
        text, folder = _read_start(Path(file)), companions_folder(model)
        if not (folder / "tokenizer.json").is_file():
            raise Error(f"calibration needs the model's tokenizer.json, and {folder} holds none")
        self._tokens = Tokenizer(folder).encode(text, chat=False)[:MOST_TOKENS]
        if not self._tokens:
            raise Error(f"{file}: the model's tokenizer finds no token in it")

    def fit_scales(self, model: ir.Model) -> dict[str, Array]:
        """For each past of a rewritten model, a scale for each channel: [1, heads, 1, size]."""
        layout = read_layout(model.metadata_props)
        channels = {cache.past: Channels() for cache in layout.caches}
        try:
            for cache, length in self._sequences(model, layout):
                for past, seen in channels.items():
                    seen.add(cache.contents(past)[0, :, :length].astype(np.float32))
        except Error as error:
            raise Error(f"cannot calibrate: {error}") from error
        return {past: seen.scales()[None, :, None] for past, seen in channels.items()}

    def _sequences(self, model: ir.Model, layout: Layout) -> Iterator[tuple[CopyingCache, int]]:
        """A filled cache and its length, for each stretch of the text."""
        with tempfile.TemporaryDirectory(prefix="kvfuse-") as folder:
            files.save(model, path := Path(folder, "model.onnx"))
            session = sessions.session(path, "cpu")
            signature = Signature(session)
            if others := signature.other_inputs(layout):
                raise Error(f"a text does not say what to feed the input {others[0].name}")
            longest = min(SEQUENCE_TOKENS, layout.positions or SEQUENCE_TOKENS)
            tokens = self._tokens
            while tokens:
                cache = CopyingCache(session, layout, capacity=longest)
                length = min(longest, cache.static_length or longest, len(tokens))
                step = signature.fixed_tokens or _STEP_TOKENS
                for first in range(0, length, step):
                    cache.step(np.array([tokens[first : min(first + step, length)]]))
                yield cache, length
                tokens = tokens[length:]


class Channels:
    """What one cache tensor's channels have held.

    The range is a whole head's, because a rotary channel that is small in a short text takes its
    partner's size at a later position. Within a factor of two, each channel then gets the scale
    that rounds it best: fp8's steps are uneven, and the numbers that matter most hardly vary.
    """

    def __init__(self) -> None:
        self._largest: Array = np.zeros(1, np.float32)  # [heads, 1]
        self._errors: Array = np.zeros(1)  # [fractions, heads, size]

    def add(self, values: Array) -> None:
        """`values` is float32 [heads, tokens, size]."""
        self._largest = np.maximum(self._largest, np.abs(values).max(axis=(1, 2))[:, None])
        if not np.isfinite(self._largest).all():
            raise Error("the model's keys or values are not finite")
        sample = values[:, ::_SAMPLE_STRIDE]
        weights = np.full(sample.shape[1], 1 / sample.shape[1], np.float32)
        weights[0] = _FIRST_TOKEN_WEIGHT
        errors = [weights @ np.square(_rounded(sample / f) * f - sample) for f in _FRACTIONS]
        self._errors = self._errors + np.stack(errors)

    def scales(self) -> Array:
        fractions = _FRACTIONS[self._errors.argmin(axis=0)]
        least = np.where(self._largest > 0, self._largest * (HEADROOM / _LARGEST_FP8), 1)
        return np.asarray(fractions * np.exp2(np.ceil(np.log2(least / fractions))), np.float32)


def _rounded(values: Array) -> Array:
    """To fp8's 3 bits of mantissa, with no limit on the exponent."""
    return np.asarray((values.view(np.uint32) + (1 << 19)) >> 20 << 20).view(np.float32)


def _read_start(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise Error(f"{file}: not UTF-8; save it again in that encoding") from error
    except OSError as error:
        raise Error(f"{file}: cannot be read ({error.strerror})") from error
    if "\0" in text:
        raise Error(f"{file}: not UTF-8 text; save it again in that encoding")
    if not text.strip():
        raise Error(f"{file}: holds no text to calibrate with")
    return text
