"""Where sequences keep their caches, and how a step runs on them: in pages, or in dense rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...format.layout import Layout
from ...session.memory import GpuMemory
from ..sampling import BatchSampler
from ..sequences import Sequence
from ..steps import Piece, Run, Step

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOST_POSITIONS = 2**20  # of a model that states no limit

# Gives the positions that configs allow a model with a vocabulary of that size, if they say.
PositionLimit = Callable[[int], int | None]


class Storage(ABC):
    """Only what `prepare` returns touches a buffer. So steps can be planned ahead, and what one
    frees is safe to give to a later one.
    """

    rows: int  # the most sequences
    tokens: int  # that all can hold together
    positions: int  # that one can hold
    gpu: GpuMemory | None
    dense_reason: str | None = None
    checks_drafts = True
    keeps_states = False  # whether pieces get the states that a draft head reads

    def __init__(
        self,
        session: "InferenceSession",
        layout: Layout,
        vocabulary: int,
        positions: PositionLimit | None,
    ) -> None:
        """`positions` may lower the model's own limit."""
        self.session, self.layout, self.vocabulary = session, layout, vocabulary
        limits = filter(None, (layout.longest, positions and positions(vocabulary)))
        self.model_positions = min(limits, default=_MOST_POSITIONS)

    @property
    @abstractmethod
    def used_tokens(self) -> int: ...

    @abstractmethod
    def bytes_a_step(self, length: int) -> int:
        """The weights and cache that a lone sequence of that length reads for a token."""

    @abstractmethod
    def admit(self, sequence: Sequence) -> bool:
        """Sets its `place`, and `fed` to what the cache holds already; or says that it must wait.

        Nobody waits for an empty storage.
        """

    @abstractmethod
    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        """How far one step may read its prompt."""

    @abstractmethod
    def reserve(self, piece: Piece, length: int) -> bool:
        """Makes room for the piece, up to that length. To ask again costs nothing."""

    @abstractmethod
    def runs_ahead(self, pieces: list[Piece]) -> bool:
        """Whether one run can make several steps of these."""

    @abstractmethod
    def prepare(self, step: Step, sampler: BatchSampler) -> Run:
        """What runs the step, and gives its pieces their results."""

    @abstractmethod
    def commit(self, piece: Piece, length: int) -> int:
        """The piece has run, and its tokens are right up to `length`. Returns how many it keeps."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Frees its buffers."""
