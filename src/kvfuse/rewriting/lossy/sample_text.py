"""The tokens that a lossy rewrite is fitted to, and the others that it is measured on.

sample.txt is the start of "Workshop on Electronic Texts: Proceedings" (Library of Congress, 1992,
edited by James Daly). It is in the public domain, from Project Gutenberg, with its lines rejoined.
mixed.txt was written for kvfuse, to show the quantiser many kinds of text in few tokens.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...engine.text.tokenizer import Tokenizer
from ...format import paths
from ...format.errors import Error
from ...format.graph import Array
from .trial import Trial

BUILT_IN = Path(__file__).with_name("sample.txt")
MIXED = Path(__file__).with_name("mixed.txt")
FITTED_TOKENS = MEASURED_TOKENS = 256
MOST_GIVEN_TOKENS = 4096
ROW_TOKENS = 128

_MOST_CHARACTERS = 32 * MOST_GIVEN_TOKENS
_SMALLEST_VOCABULARY = 256  # a token a byte
_COMMON_IDS = 100


class Sample(NamedTuple):
    fitted: Array  # [rows, tokens], for the cache
    varied: Array  # for the weights
    measured: Array
    origin: str  # of the measured tokens


class SampleText:
    """The built-in texts and that of `file`, as the tokenizer in `folder` reads them."""

    def __init__(self, folder: Path, file: paths.StrPath | None) -> None:
        self._file = file
        text = None if file is None else _read_start(paths.as_path(file))
        self._lead: list[int] = []  # what the tokenizer puts before every text
        self._built_in: list[int] = []
        self._mixed: list[int] = []
        self._given: list[int] = []
        if (folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer(folder)
            tokens = tokenizer.encode(_read_start(BUILT_IN), chat=False)
            self._lead = tokenizer.lead(tokens)
            self._built_in = tokens[len(self._lead) :]
            self._mixed = tokenizer.encode(_read_start(MIXED), chat=False)[len(self._lead) :]
            if text is not None:
                self._given = tokenizer.encode(text, chat=False)[
                    len(self._lead) : MOST_GIVEN_TOKENS
                ]
                if not self._given:
                    raise Error(f"{file}: the model's tokenizer finds no token in it")
        elif file is not None:
            raise Error(f"calibration needs the model's tokenizer.json, and {folder} holds none")

    def sample(self, trial: Trial, row_tokens: int = ROW_TOKENS, varied_tokens: int = 0) -> Sample:
        """A given text that is short is filled up with a built-in one, so it does no harm.

        The measured tokens are the same with any given text, so two fits' figures compare.
        """
        vocabulary, given = trial.vocabulary(), self._given
        if given and not trial.takes_ids:
            raise Error(f"it takes embeddings, so it cannot read {self._file}; leave that out")
        if vocabulary and max(given, default=0) >= vocabulary:
            raise Error(f"it has {vocabulary} ids, and its tokenizer gives {max(given)}")
        length = trial.row_length(row_tokens)
        counts = [-(-tokens // length) for tokens in (FITTED_TOKENS, MEASURED_TOKENS)]
        needed = 2 * length * max(counts)
        lead, stock, origin = self._lead[: length - 1], self._built_in, "the built-in text"
        mixed = [token for token in self._mixed if token < (vocabulary or np.inf)]
        if (
            len(stock) < needed
            or not trial.takes_ids
            or max(lead + stock) >= (vocabulary or np.inf)
        ):
            lead, stock, origin = [], _seeded_ids(needed, vocabulary), "seeded input"
            mixed = _seeded_ids(needed + max(varied_tokens, length), vocabulary)[needed:]

        width = length - len(lead)
        fitted, measured = (width * count for count in counts)
        held_out = stock[len(stock) // 2 :][:measured]
        fitted = max(fitted, width * -(-len(given) // width))

        def rows(tokens: list[int]) -> Array:
            body = np.array(tokens, np.int64).reshape(-1, width)
            return np.hstack([np.tile(np.array(lead, np.int64), (len(body), 1)), body])

        # Where fewer rows are wanted, they come from all over the mixed text.
        own = rows((given + stock)[: width * -(-len(given) // width)])
        spare = rows(mixed[: len(mixed) // width * width])
        count = min(max(-(-varied_tokens // length) - len(own), 0), len(spare))
        varied = np.vstack([own, spare[np.arange(count) * len(spare) // max(count, 1)]])
        return Sample(rows((given + stock)[:fitted]), varied, rows(held_out), origin)


def _seeded_ids(count: int, vocabulary: int | None) -> list[int]:
    """Tokenizers number common tokens first, so these follow Zipf's law as a text does."""
    span = 1 + (vocabulary or _SMALLEST_VOCABULARY) / _COMMON_IDS
    draws = np.random.default_rng(0).random(count)
    return [int(each) for each in _COMMON_IDS * (span**draws - 1)]


def _read_start(file: Path) -> str:
    return read_text(file, _MOST_CHARACTERS)


def read_text(file: Path, most_characters: int = -1) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(most_characters)
    except UnicodeDecodeError as error:
        raise Error(f"{file}: not UTF-8; save it again in that encoding") from error
    except OSError as error:
        raise Error(f"{file}: cannot be read ({error.strerror})") from error
    if "\0" in text:
        raise Error(f"{file}: not UTF-8 text; save it again in that encoding")
    if not text.strip():
        raise Error(f"{file}: holds no text")
    return text
