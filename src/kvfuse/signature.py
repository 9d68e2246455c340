"""What `KVCache` must feed a session and gets back from it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from .graph_passes import Error
from .graph_passes.layout import METADATA_KEY, Layout

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_REQUIRED_INPUTS = ("input_ids", "attention_mask")
_STEP_INPUTS = (*_REQUIRED_INPUTS, "position_ids")


@dataclass(frozen=True)
class Signature:
    layout: Layout
    input_types: dict[str, ir.DataType]
    logit_type: ir.DataType
    vocabulary: int

    @classmethod
    def of(cls, session: "InferenceSession") -> "Signature":
        layout = _layout(session)
        types = {value.name: value.type for value in session.get_inputs()}
        caches = {cache.past for cache in layout.caches}
        if unknown := sorted(types.keys() - caches - set(_STEP_INPUTS)):
            raise Error(f"KVCache cannot feed the model's inputs {', '.join(unknown)}")
        for name in _STEP_INPUTS:
            if (name in types or name in _REQUIRED_INPUTS) and types.get(name) != "tensor(int64)":
                raise Error(f"KVCache needs a model with an int64 input named {name}")
        logits = next((value for value in session.get_outputs() if value.name == "logits"), None)
        if logits is None or len(logits.shape) != 3 or not isinstance(logits.shape[2], int):
            raise Error("KVCache needs an output named logits, [batch, tokens, fixed vocabulary]")
        input_types = {name: _element_type(text) for name, text in types.items()}
        return cls(layout, input_types, _element_type(logits.type), logits.shape[2])


def _layout(session: "InferenceSession") -> Layout:
    text = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    if text is None:
        raise Error("the model has not been rewritten; run `kvfuse rewrite` on it first")
    try:
        layout = Layout.from_json(text)
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the model's {METADATA_KEY} is unreadable; rewrite the original") from error
    if layout.unfused_layers:
        raise Error(
            f"{layout.unfused_layers} of the model's attention layers are not fused, so its cache "
            "cannot be written in place; `kvfuse rewrite` says why"
        )
    return layout


def _element_type(text: str) -> ir.DataType:
    return ir.DataType[text.removeprefix("tensor(").removesuffix(")").upper()]
