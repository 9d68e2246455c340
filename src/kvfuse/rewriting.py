"""`kvfuse.rewrite`: from an exported model's files to the rewritten ones."""

import warnings
from pathlib import Path

from . import genai, settings
from .graph_passes import Report, files
from .lossy import Conversion
from .text import companions_folder


def rewrite(
    src: files.StrPath,
    dst: files.StrPath,
    dtype: str | None = None,
    kv_cache: str | None = None,
    calibrate: files.StrPath | None = None,
    max_kl: float | None = None,
) -> Report:
    """Rewrites the ONNX file or folder `src` into `dst`, and reports what fused and what did not.

    `dtype`, "fp16" or "bf16", stores a float32 model's weights and cache in that type.
    `kv_cache="fp8"` stores the cache in 8 bits, with scales fitted to the text file `calibrate` if
    there is one. Given a folder, its config and tokenizer files are copied too, and one of
    onnxruntime-genai's is set up to load the CPU kernels.
    """
    source = files.find_model(src)
    conversion = Conversion(source, dtype, kv_cache, calibrate, max_kl)
    positions = settings.position_limit(companions_folder(source))
    config = genai.planned_config(source.parent) if Path(src).is_dir() else None
    model = files.load(source)
    files.open_external_data(source, model)
    destination = files.output_path(src, dst, files.source_files(source, model))
    with files.blamed_on(source, "cannot be rewritten; it is damaged, or this is a bug in kvfuse"):
        report = conversion.apply(model, positions)
        copies = files.companions(source.parent) if Path(src).is_dir() else []
        files.save(model, destination, copies)
    if copies and (strays := files.other_companions(destination.parent, copies)):
        warnings.warn(
            f"{destination.parent} also holds {', '.join(strays)}, which did not come from {src}; "
            "remove what is another model's, as it can change this one's text",
            stacklevel=2,
        )
    if config and report.fused_layers and not destination.parent.samefile(source.parent):
        genai.set_up(destination, config)
    return report
