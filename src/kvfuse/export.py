"""Exporting a Hugging Face model to ONNX. Needs the `export` extra."""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from .engine import companions
from .engine.settings.configs import CONFIG, GENERATION_CONFIG
from .format.errors import Error
from .format.paths import DEFAULT_NAME, StrPath, files_under
from .rewriting.outputs import Companions, Output
from .store import hub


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

    Writes model.onnx, the configs and the tokenizer into `folder`, and returns `folder`. It
    replaces only files that kvfuse wrote.
    """
    folder = Path(folder)
    checkpoint = Path(source) if Path(source).is_dir() else hub.download(os.fspath(source))
    if not checkpoint.is_dir():
        raise Error(f"{source} has an ONNX export, and no checkpoint")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, trust_remote_code=False
    )
    is_own_folder = folder.is_dir() and folder.samefile(checkpoint)
    beside = None if is_own_folder else Companions.of(_companions(checkpoint, model))
    Output(folder / DEFAULT_NAME, beside).write(partial(_write_graph, model, opset))
    return folder


def _companions(checkpoint: Path, model: Any) -> dict[str, bytes]:
    """The configs skip `save_pretrained`, which refuses settings that transformers reads."""
    with TemporaryDirectory() as scratch:
        if any((checkpoint / name).exists() for name in companions.VOCABULARIES):
            text = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
            text.save_pretrained(scratch)
        saved = {name: file.read_bytes() for name, file in files_under(Path(scratch)).items()}
    if (file := checkpoint / "chat_template.json").exists():  # a processor's, not the tokenizer's
        saved[file.name] = file.read_bytes()
    # The model's own copy of the config has lost the checkpoint's dtype.
    stated = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    config = stated.to_json_string().encode()
    if (file := checkpoint / GENERATION_CONFIG).exists():
        generation = file.read_bytes()
    else:
        generation = model.generation_config.to_json_string().encode()
    return saved | {CONFIG: config, GENERATION_CONFIG: generation}


def _write_graph(model: Any, opset: int, path: Path) -> None:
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
        path,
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
