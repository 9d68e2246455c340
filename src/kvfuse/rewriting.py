"""`kvfuse.rewrite`: the graph passes, and the calibration that has to run the model."""

from . import graph_passes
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
    there is one. Given a folder, its config and tokenizer files are copied too.
    """
    if calibrate is None:
        return graph_passes.rewrite(src, dst, dtype, kv_cache)
    if kv_cache is None:
        raise Error("calibration fits the scales of an fp8 cache; ask for one: --kv-cache fp8")
    calibration = Calibration(calibrate, files.find_model(src))
    return graph_passes.rewrite(src, dst, dtype, kv_cache, calibration.fit_scales)
