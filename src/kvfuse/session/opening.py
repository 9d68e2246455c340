"""Opening a model in ONNX Runtime, with kvfuse's kernels."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..format import paths
from ..format.errors import Error, NotPageable
from . import devices, hosts, runtime
from .devices import CPU_PROVIDER
from .libraries import library_path, provider_path
from .prepared import Prepared, Samples, prepare

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_HAS_LIBRARY = "kvfuse.cpu"  # a config entry that the CPU library sets
_RECORDS_NODES = "session.record_ep_graph_assignment_info"


def session(
    path: paths.StrPath,
    device: str = "auto",
    options: "SessionOptions | None" = None,
    samples: Samples = False,
    read: Callable[[Path, Samples], Prepared] = prepare,
) -> "InferenceSession":
    """`kvfuse.session`, for an ONNX file or folder. `read` may know the graph from before."""
    ort = runtime.onnxruntime()
    if samples not in (False, True, "host", "requests", "paged", "paged requests"):
        raise Error(f'samples must be True, False or "host", not {samples!r}')
    if options is not None and not isinstance(options, ort.SessionOptions):
        raise Error(f"options must be an onnxruntime.SessionOptions, not {options!r}")
    chosen = devices.choose(device)
    model = _openable(paths.find_model(path))
    prepared = prepare(model, samples, is_hosted=True) if chosen.host else read(model, samples)
    if prepared.refusal:
        raise NotPageable(prepared.refusal)
    source = prepared.graph
    if options is None:
        options = ort.SessionOptions()
    try:
        if source:
            options.add_session_config_entry(_DATA_FOLDER, prepared.folder)
        if chosen.host and chosen.memory:
            options.register_custom_ops_library(provider_path())
            return hosts.open_on(chosen.host, chosen.memory.ordinal, source, options)
        options.add_session_config_entry("kvfuse.variants", str(max(prepared.variants, 1)))
        options.register_custom_ops_library(library_path())
        if chosen.ep_device is not None:
            options.add_session_config_entry(_RECORDS_NODES, "1")
            options.enable_mem_pattern = False  # ORT would keep one for each width of the mask
            options.add_provider_for_devices([chosen.ep_device], {})
        providers = [CPU_PROVIDER] if chosen is devices.CPU else None
        return ort.InferenceSession(source or model, options, providers, enable_fallback=False)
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


def stock_session(model: Path, options: "SessionOptions | None" = None) -> "InferenceSession":
    """Opens an ONNX file on ORT's CPU provider, with nothing of kvfuse loaded."""
    ort, model = runtime.onnxruntime(), _openable(model)
    options = options or ort.SessionOptions()
    options.log_severity_level = runtime.FATAL_ONLY
    try:
        return ort.InferenceSession(model, options, [CPU_PROVIDER], enable_fallback=False)
    except Exception as error:
        raise Error(f"{model}: {runtime.cause(error)}") from error


def cpu_nodes(gpu_session: "InferenceSession") -> Counter[str]:
    """The nodes of a GPU session that the provider left to the CPU, counted by op type.

    Under onnxruntime-rocm, those left to ORT: its provider runs the ones that it has kernels for.
    """
    if not isinstance(gpu_session, runtime.onnxruntime().InferenceSession):
        raise Error(f"cpu_nodes needs a session, as kvfuse.session returns; not {gpu_session!r}")
    if devices.PROVIDER not in gpu_session.get_providers():
        if hosted := hosts.programs_of(gpu_session):
            return Counter(hosted[1].other_nodes)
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
        if subgraph.ep_name == CPU_PROVIDER
        for node in subgraph.get_nodes()
    )


def has_kernels(opened: "InferenceSession") -> bool:
    """Whether no op that has a CPU kernel runs as its function body."""
    if hosts.programs_of(opened):
        return is_all_on_gpu(opened)
    try:
        return bool(opened.get_session_options().get_session_config_entry(_HAS_LIBRARY))
    except RuntimeError:  # how ORT says that there is no such entry
        return False


def is_all_on_gpu(opened: "InferenceSession") -> bool:
    is_on_gpu = devices.PROVIDER in opened.get_providers() or hosts.programs_of(opened)
    return bool(is_on_gpu) and not cpu_nodes(opened)
