"""What a decoder's session must be fed, and what it gives back."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .graph_passes import Error
from .graph_passes.layout import METADATA_KEY, Layout
from .graph_passes.sampling import TOKENS, VOCABULARY_KEY
from .slots import Step

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# The inputs that change with every step, by the names that exporters give them.
_STEP_VALUES: dict[str, Callable[[Step], NDArray[Any]]] = {
    "input_ids": lambda step: step.input_ids,
    "attention_mask": lambda step: step.attention_mask,
    "position_ids": lambda step: step.position_ids,
    "cache_position": lambda step: np.arange(step.past, step.total),
    "use_cache_branch": lambda step: np.array(step.past > 0),
    "seqlens_k": lambda step: step.attention_mask.sum(axis=1) - 1,
    "total_sequence_length": lambda step: np.array(step.total),
}
_SYNONYMS = {"past_seq_len": "seqlens_k", "total_seq_len": "total_sequence_length"}
_SIDE = re.compile(r"^(input|output)\.|past_key_values|present_key_values|past|present")


@dataclass(frozen=True)
class Tensor:
    """An input or output. A size that is not fixed is None."""

    name: str
    type: ir.DataType
    shape: tuple[int | None, ...]
    axes: tuple[int | str | None, ...]  # as declared: a size or a name

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        if not (match := re.fullmatch(r"tensor\((\w+)\)", value.type)):
            raise Error(f"the model's {value.name} is a {value.type}, not a tensor")
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        return cls(value.name, ir.DataType[match[1].upper()], shape, tuple(value.shape))


class Signature:
    """A session's inputs and outputs, sorted by what they mean."""

    def __init__(self, session: "InferenceSession") -> None:
        self.inputs = {value.name: Tensor.of(value) for value in session.get_inputs()}
        self.outputs = {value.name: Tensor.of(value) for value in session.get_outputs()}
        self.step_inputs = {
            role: tensor
            for tensor in self.inputs.values()
            if (role := _role(tensor.name)) in _STEP_VALUES
        }
        if "input_ids" not in self.step_inputs:
            raise Error(f"the model has no input_ids, only {', '.join(self.inputs)}")
        for role in self.step_inputs.keys() & {"input_ids", "position_ids"}:
            if len((tensor := self.step_inputs[role]).shape) != 2:
                raise Error(f"the model's {tensor.name} must have two axes, [batch, tokens]")
        self.samples = TOKENS in self.outputs
        logits = [tensor for tensor in self.outputs.values() if _role(tensor.name) == "logits"]
        if self.samples:  # they stay inside the model
            shape = None, None, int(session.get_modelmeta().custom_metadata_map[VOCABULARY_KEY])
            logits = [Tensor("logits", ir.DataType.FLOAT, shape, shape)]
        if not logits:
            raise Error("the model has no output named logits")
        self.logits = logits[0]
        self.fixed_batch, self.fixed_tokens = self.step_inputs["input_ids"].shape
        self._feeds = [
            (tensor.name, _STEP_VALUES[role], tensor.type.numpy(), len(tensor.shape))
            for role, tensor in self.step_inputs.items()
        ]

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
            and tensor.type == ir.DataType.INT64
            for tensor in self.step_inputs.values()
        )

    def feed(self, step: Step) -> dict[str, NDArray[Any]]:
        """The inputs that describe `step`, in the model's own types and ranks."""
        feed = {}
        for name, compute, dtype, rank in self._feeds:
            value = compute(step).astype(dtype, copy=False)
            if value.ndim < rank:
                value = value.reshape(*value.shape, *[1] * (rank - value.ndim))
            feed[name] = value
        return feed

    def presents(self, layout: Layout) -> dict[str, str]:
        """Each past's present: as `layout` has it, and by name for layers that did not fuse."""
        outputs = {_SIDE.sub("", name): name for name in self.outputs}
        named = {
            name: outputs[key]
            for name in self.inputs
            if (key := _SIDE.sub("", name)) in outputs and not re.search("encoder|cross", key)
        }
        return named | {cache.past: cache.present for cache in layout.caches}

    def other_inputs(self, layout: Layout) -> list[Tensor]:
        """Those that are neither a step's nor a cache, such as an encoder's states."""
        known = {tensor.name for tensor in self.step_inputs.values()} | {*self.presents(layout)}
        return [tensor for name, tensor in self.inputs.items() if name not in known]


def read_layout(metadata: dict[str, str]) -> Layout:
    if METADATA_KEY not in metadata:
        raise Error("the model has not been rewritten; run `kvfuse rewrite` on it first")
    try:
        return Layout.from_json(metadata[METADATA_KEY])
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the model's {METADATA_KEY} is unreadable; rewrite the original") from error


def _role(name: str) -> str:
    name = name.rpartition(".")[2].removeprefix("decoder_")
    return _SYNONYMS.get(name, name)
