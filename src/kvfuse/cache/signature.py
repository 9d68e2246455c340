"""What a decoder's session must be fed, and what it gives back."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..format.draws import (
    LAST_LOGITS,
    LAST_ONLY_KEY,
    LOGIT_COUNTS,
    TOKENS,
    VOCABULARY_KEY,
)
from ..format.errors import Error
from ..format.layout import Layout
from ..format.types import DataType
from .slots import Step

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# The inputs that change with every step, by the names that exporters give them.
_STEP_VALUES: dict[str, Callable[[Step], NDArray[Any]]] = {
    "input_ids": lambda step: step.input_ids,
    "inputs_embeds": lambda step: step.input_ids,
    "attention_mask": lambda step: step.attention_mask,
    "position_ids": lambda step: step.position_ids,
    "cache_position": lambda step: np.arange(step.past, step.total),
    "use_cache_branch": lambda step: np.array(step.past > 0),
    "seqlens_k": lambda step: step.attention_mask.sum(axis=1) - 1,
    "total_sequence_length": lambda step: np.array(step.total),
}
_LOGIT_COUNT = "logits_to_keep"
_SYNONYMS = {
    "past_seq_len": "seqlens_k",
    "total_seq_len": "total_sequence_length",
    **dict.fromkeys(LOGIT_COUNTS, _LOGIT_COUNT),
}
_AXES = {
    "input_ids": ("batch", "tokens"),
    "inputs_embeds": ("batch", "tokens", "width"),
    "position_ids": ("batch", "tokens"),
}
_SIDE = re.compile(r"^(input|output)\.|past_key_values|present_key_values|past|present")


@dataclass(frozen=True)
class Tensor:
    """An input or output. A size that is not fixed is None."""

    name: str
    type: DataType
    shape: tuple[int | None, ...]
    axes: tuple[int | str | None, ...]  # as declared: a size or a name

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        match = re.fullmatch(r"tensor\((\w+)\)", value.type)
        if not match or match[1].upper() not in DataType.__members__:
            raise Error(f"the model's {value.name} is a {value.type}, not a tensor of a usual type")
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        return cls(value.name, DataType[match[1].upper()], shape, tuple(value.shape))


class Signature:
    """A session's inputs and outputs, sorted by what they mean."""

    def __init__(self, session: "InferenceSession") -> None:
        self.inputs = {value.name: Tensor.of(value) for value in session.get_inputs()}
        self.outputs = {value.name: Tensor.of(value) for value in session.get_outputs()}
        # Inputs that an initializer stands in for.
        self.defaults = {v.name: Tensor.of(v) for v in session.get_overridable_initializers()}
        self.step_inputs = {
            role: tensor
            for tensor in (self.inputs | self.defaults).values()
            if (role := _role(tensor.name)) in _STEP_VALUES or role == _LOGIT_COUNT
        }
        if "input_ids" in self.step_inputs:
            self.step_inputs.pop("inputs_embeds", None)
        if not (tokens := self.step_inputs.get("input_ids", self.step_inputs.get("inputs_embeds"))):
            raise Error(
                f"the model has no input_ids or inputs_embeds, only {', '.join(self.inputs)}"
            )
        positions = self.step_inputs.get("position_ids")
        # An image's patches have a position on each of several axes. Text has the same on all.
        count = positions.shape[0] if positions and positions.shape[2:] else None
        for role, axes in _AXES.items():
            rank = len(axes) + (role == "position_ids" and bool(count))
            if role in self.step_inputs and len(self.step_inputs[role].shape) != rank:
                name = self.step_inputs[role].name
                raise Error(f"the model's {name} must have the axes [{', '.join(axes)}]")
        self.tokens = tokens  # the ids, or the embeddings
        self.fixed_batch, self.fixed_tokens = tokens.shape[:2]
        self.embedding_width = tokens.shape[2] if len(tokens.shape) == 3 else None
        metadata = session.get_modelmeta().custom_metadata_map
        self.samples = TOKENS in self.outputs
        # Whether the session was opened to compute only the logits that draws are made from.
        self.narrows = self.samples or LAST_LOGITS in self.outputs
        logits = [tensor for tensor in self.outputs.values() if _role(tensor.name) == "logits"]
        if self.narrows:
            shape = None, None, int(metadata[VOCABULARY_KEY])
            dtype = DataType.FLOAT if self.samples else self.outputs[LAST_LOGITS].type
            logits = [Tensor(LAST_LOGITS, dtype, shape, shape)]
        if not logits:
            raise Error("the model has no output named logits")
        self.logits = logits[0]
        # Whether the head is pruned: only a step's last token gets logits.
        is_one = len(self.logits.shape) == 2 or self.logits.shape[1:-1] == (1,)
        self.last_only = LAST_ONLY_KEY in metadata or (is_one and self.fixed_tokens != 1)
        self._logit_count = self.step_inputs.get(_LOGIT_COUNT)
        values = dict(_STEP_VALUES)
        if count:
            values["position_ids"] = lambda step: step.position_ids[None].repeat(count, axis=0)
        self._feeds = [
            (tensor.name, values[role], tensor.type.numpy(), len(tensor.shape))
            for role, tensor in self.step_inputs.items()
            if role != _LOGIT_COUNT
        ]

    @property
    def takes_logit_count(self) -> bool:
        return self._logit_count is not None

    @property
    def takes_padding(self) -> bool:
        return "attention_mask" in self.step_inputs or "seqlens_k" in self.step_inputs

    @property
    def has_full_mask(self) -> bool:
        """Whether attention_mask is [batch, 1, tokens, slots], causality being the caller's."""
        mask = self.step_inputs.get("attention_mask")
        return mask is not None and len(mask.shape) == 4

    @property
    def can_advance(self) -> bool:
        """Whether Sample can work out all of a step's inputs from those of the step before."""
        return "attention_mask" in self.step_inputs and all(
            tensor.name.rpartition(".")[2] in ("input_ids", "attention_mask", "position_ids")
            and tensor.type == DataType.INT64
            for tensor in self.step_inputs.values()
            if tensor is not self._logit_count
        )

    def is_per_row(self, tensor: Tensor) -> bool:
        return isinstance(self.tokens.axes[0], str) and tensor.axes[:1] == self.tokens.axes[:1]

    def feed(self, step: Step, logits: int | None = None) -> dict[str, NDArray[Any]]:
        """The inputs that describe `step`, in the model's own types and ranks.

        A model that can be told so is to compute the last `logits` tokens' logits, or else all.
        """
        feed = {}
        for name, compute, dtype, rank in self._feeds:
            value = compute(step).astype(dtype, order="C", copy=False)
            if value.ndim < rank:
                value = value.reshape(*value.shape, *[1] * (rank - value.ndim))
            feed[name] = value
        if tensor := self._logit_count:
            tokens = step.input_ids.shape[1]
            count, dtype = 1 if self.last_only else logits or tokens, tensor.type.numpy()
            if tensor.shape == (None,):  # as in transformers, a vector holds the tokens' indices
                feed[tensor.name] = np.arange(tokens - count, tokens, dtype=dtype)
            else:
                feed[tensor.name] = np.full([1] * len(tensor.shape), count, dtype)
        return feed

    def presents(self, layout: Layout) -> dict[str, str]:
        """Each past's present: as `layout` has it, and by name for layers that did not fuse."""
        outputs = {_SIDE.sub("", name): name for name in self.outputs}
        named = {
            name: outputs[key]
            for name in self.inputs
            if (key := _SIDE.sub("", name)) in outputs and not re.search("encoder|cross", key)
        }
        return named | {tensor.past: tensor.present for tensor in layout.tensors}

    def other_inputs(self, layout: Layout) -> list[Tensor]:
        """Those that are neither a step's nor a cache, such as an encoder's states."""
        known = {tensor.name for tensor in self.step_inputs.values()} | {*self.presents(layout)}
        return [tensor for name, tensor in self.inputs.items() if name not in known]


def _role(name: str) -> str:
    name = name.rpartition(".")[2].removeprefix("decoder_")
    return _SYNONYMS.get(name, name)
