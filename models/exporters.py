"""How each exporter is called. Imports are late, because optimum runs with other packages."""

import runpy
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock


def _command(module: str, *arguments: str | Path) -> None:
    """Runs a module's command line in this process: its imports cost more than an export."""
    with mock.patch.object(sys, "argv", [module, *map(str, arguments)]):
        runpy.run_module(module, run_name="__main__")


def _optimum(source: Path, folder: Path, dtype: str | None = None) -> None:
    from optimum.exporters.onnx import main_export

    hears = (source / "preprocessor_config.json").exists()
    task = "automatic-speech-recognition" if hears else "text-generation"
    main_export(str(source), folder, task=f"{task}-with-past", dtype=dtype, do_validation=False)


def _genai(precision: str, provider: str, source: Path, folder: Path, evicts: bool = False) -> None:
    """With `evicts`, as by default, genai gives Gemma's windowed layers a cache that evicts."""
    options = ("-p", precision, "-e", provider, "-i", source, "-o", folder, "-c", folder / "cache")
    extra = () if evicts else ("--extra_options", "windowed_kv_cache=false")
    _command("onnxruntime_genai.models.builder", *options, *extra)
    shutil.rmtree(folder / "cache", ignore_errors=True)


def _dynamo(opset: int, source: Path, folder: Path) -> None:
    import onnx_ir as ir

    from kvfuse.export import export_dynamo

    export_dynamo(str(source), folder, opset=opset)
    _save_without_stack_traces(ir.load(folder / "model.onnx"), folder)


def _transformers(
    source: Path, folder: Path, ort_fusions: Any = None, is_static: bool = False
) -> None:
    """The decode stage. It takes any number of tokens, but only one with `ort_fusions`."""
    import torch
    import transformers
    from transformers.exporters.configs import OnnxConfig
    from transformers.exporters.exporter_onnx import OnnxExporter
    from transformers.exporters.utils import decompose_for_generation

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]])  # generate drops a mask of ones
    static = transformers.GenerationConfig(cache_implementation="static", max_cache_len=32)
    stages: Any = decompose_for_generation(
        model.eval(),
        {"input_ids": mask * 5, "attention_mask": mask},
        generation_config=static if is_static else None,
        multi_token_decode=ort_fusions is None,
    )
    config = OnnxConfig(dynamic=True, ort_fusions=ort_fusions)
    decoder, inputs = stages["decode"]
    _save_without_stack_traces(OnnxExporter().export(decoder, inputs, config).program, folder)
    model.config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def _save_without_stack_traces(model: Any, folder: Path) -> None:
    """They are larger than a tiny model's weights."""
    import onnx_ir as ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)
    has_data_file = (folder / "model.onnx.data").exists()
    ir.save(
        model, folder / "model.onnx", external_data=None if has_data_file else "model.onnx.data"
    )


RECIPES: dict[str, Callable[[Path, Path], None]] = {
    "optimum": _optimum,
    "optimum-fp16": partial(_optimum, dtype="fp16"),
    "dynamo18": partial(_dynamo, 18),
    "dynamo23": partial(_dynamo, 23),
    "genai-fp32": partial(_genai, "fp32", "cpu"),
    "genai-fp16": partial(_genai, "fp16", "cuda"),
    "genai-int4": partial(_genai, "int4", "cuda"),
    "genai-int4-cpu": partial(_genai, "int4", "cpu", evicts=True),
    "transformers": _transformers,
    "transformers-gqa": partial(_transformers, ort_fusions="cpu"),
    "transformers-static": partial(_transformers, is_static=True),
}
