"""Exporting a Hugging Face model to ONNX. Needs the `export` extra."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .graph_passes.files import StrPath

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class _FlatCache(torch.nn.Module):
    """The model, with its cache as plain tensors: key and value of layer 0, of layer 1, ..."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache: Any = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export_dynamo(source: StrPath, folder: StrPath, opset: int = 23) -> Path:
    """Exports a Hugging Face id or folder in float32 with torch's dynamo exporter.

    Writes model.onnx, the configs and the tokenizer into `folder`, and returns `folder`.
    """
    folder = Path(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    if not Path(source).is_dir() or any(Path(source, name).exists() for name in _TOKENIZER_FILES):
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)

    # Sizes above 1, and all different, so that none is taken for a constant or for another.
    batch, tokens, earlier = 2, 3, 5
    with torch.no_grad():
        cache = model(torch.ones(batch, earlier, dtype=torch.long), use_cache=True).past_key_values
    past = [tensor.contiguous() for layer in cache.layers for tensor in (layer.keys, layer.values)]
    names = [f"{layer}.{kind}" for layer in range(len(past) // 2) for kind in ("key", "value")]
    torch.onnx.export(
        _FlatCache(model).eval(),
        (
            torch.ones(batch, tokens, dtype=torch.long),
            torch.ones(batch, earlier + tokens, dtype=torch.long),
            torch.arange(earlier, earlier + tokens).repeat(batch, 1),
            past,
        ),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{name}" for name in names],
        output_names=["logits"] + [f"present.{name}" for name in names],
        dynamic_shapes=(
            {0: "batch", 1: "tokens"},
            {0: "batch", 1: "total"},
            {0: "batch", 1: "tokens"},
            [{0: "batch", 2: "past"}] * len(past),
        ),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    return folder
