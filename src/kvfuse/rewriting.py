"""`kvfuse.rewrite`: the graph passes, and the steps that need the native libraries."""

from pathlib import Path

from . import genai, graph_passes
from .calibration import Calibration
from .graph_passes import Error, Report, files


def rewrite(
    src: files.StrPath,
    dst: files.StrPath,
    dtype: str | None = None,
    kv_cache: str | None = None,
    calibrate: files.StrPath | None = None,
) -> Report:
    """Rewrites the ONNX file or folder `src` into `dst`, and reports what fused and what did not.

    `dtype`, "fp16" or "bf16", stores a float32 model's weights and cache in that type.
    `kv_cache="fp8"` stores the cache in 8 bits, with scales fitted to the text file `calibrate` if
    there is one. Given a folder, its config and tokenizer files are copied too, and one of
    onnxruntime-genai's is set up to load the CPU kernels.
    """
    source, fit_scales = files.find_model(src), None
    if calibrate is not None:
        if kv_cache is None:
            raise Error("calibration fits the scales of an fp8 cache; ask for one: --kv-cache fp8")
        fit_scales = Calibration(calibrate, source).fit_scales
    config = genai.planned_config(source.parent) if Path(src).is_dir() else None
    report = graph_passes.rewrite(src, dst, dtype, kv_cache, fit_scales)
    result = files.output_path(src, dst, set())
    if config and report.fused_layers and not result.parent.samefile(source.parent):
        genai.set_up(result, config)
    return report
