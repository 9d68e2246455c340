"""Opening a model in ONNX Runtime, with kvfuse's kernels."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import onnx_ir as ir

from ..format import files
from ..format.errors import Error
from ..format.layout import read_layout
from ..format.ops import CPU_OPS, variants
from ..graph_passes.convert.sampling import end_with_last_logits, end_with_sample
from . import devices, runtime
from .libraries import library_path

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_CPU_PROVIDER = "CPUExecutionProvider"
_RECORDS_NODES = "session.record_ep_graph_assignment_info"


def session(
    path: files.StrPath,
    device: str = "auto",
    options: "SessionOptions | None" = None,
    samples: bool | Literal["host"] = False,
) -> "InferenceSession":
    """Opens the ONNX file or folder `path` on "auto", "cpu", "gpu" or "gpu:N".

    The library and the provider are added to `options`, so give each session its own. With
    `samples`, the session chooses tokens on its device, for `KVCache.sample`, and has no logits;
    with "host", it gives only those to draw from, for `KVCache.last_logits`.
    """
    ort = runtime.onnxruntime()
    if samples not in (False, True, "host"):
        raise Error(f'samples must be True, False or "host", not {samples!r}')
    if options is not None and not isinstance(options, ort.SessionOptions):
        raise Error(f"options must be an onnxruntime.SessionOptions, not {options!r}")
    gpu = devices.choose(device).ep_device
    model = _openable(files.find_model(path))
    loaded = files.load(model)  # names a damaged or too new file more clearly than ORT does
    if options is None:
        options = ort.SessionOptions()
    library, variant_count = library_path(), variants.most(loaded, CPU_OPS)
    source = _sampling_form(loaded, model, options, samples == "host") if samples else model
    del loaded
    try:
        options.add_session_config_entry("kvfuse.variants", str(max(variant_count, 1)))
        options.register_custom_ops_library(library)
        if gpu is not None:
            options.add_session_config_entry(_RECORDS_NODES, "1")
            options.add_provider_for_devices([gpu], {})
        providers = [_CPU_PROVIDER] if gpu is None else None
        return ort.InferenceSession(source, options, providers, enable_fallback=False)
    except Exception as error:  # ORT's exceptions share no narrower base
        if "Domain already set" in str(error):
            raise Error("options already hold the kvfuse library; pass new ones") from error
        raise Error(f"{model}: {runtime.cause(error)}") from error


def _openable(model: Path) -> Path:
    try:
        str(model.absolute()).encode()
    except UnicodeEncodeError as error:
        raise Error(f"{model}: ONNX Runtime needs a path that is UTF-8; rename it") from error
    return model


def _sampling_form(loaded: ir.Model, path: Path, options: "SessionOptions", on_host: bool) -> bytes:
    read_layout(loaded.metadata_props)
    (end_with_last_logits if on_host else end_with_sample)(loaded)
    folder = files.point_at_external_data(path, loaded)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    with variants.numbered(loaded):
        return bytes(ir.to_proto(loaded).SerializeToString())


def stock_session(model: Path, options: "SessionOptions | None" = None) -> "InferenceSession":
    """Opens an ONNX file on ORT's CPU provider, with nothing of kvfuse loaded."""
    ort, model = runtime.onnxruntime(), _openable(model)
    options = options or ort.SessionOptions()
    options.log_severity_level = runtime.FATAL_ONLY
    try:
        return ort.InferenceSession(model, options, [_CPU_PROVIDER], enable_fallback=False)
    except Exception as error:
        raise Error(f"{model}: {runtime.cause(error)}") from error


def cpu_nodes(gpu_session: "InferenceSession") -> Counter[str]:
    """The nodes of a GPU session that the provider left to the CPU, counted by op type."""
    if not isinstance(gpu_session, runtime.onnxruntime().InferenceSession):
        raise Error(f"cpu_nodes needs a session, as kvfuse.session returns; not {gpu_session!r}")
    if devices.PROVIDER not in gpu_session.get_providers():
        raise Error("this session does not run on a GPU")
    try:
        subgraphs = gpu_session.get_provider_graph_assignment_info()
    except Exception as error:  # ORT's exceptions share no narrower base
        raise Error(
            f"open the session with kvfuse.session, or with the config entry {_RECORDS_NODES}=1"
        ) from error
    return Counter(
        node.op_type
        for subgraph in subgraphs
        if subgraph.ep_name == _CPU_PROVIDER
        for node in subgraph.get_nodes()
    )


def is_all_on_gpu(opened: "InferenceSession") -> bool:
    return devices.PROVIDER in opened.get_providers() and not cpu_nodes(opened)
