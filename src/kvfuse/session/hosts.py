"""ONNX Runtime's own GPU providers, inside which the GPU kernels run as a custom op."""

import contextlib
import ctypes
import functools
import io
import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from ..format.errors import Error
from ..format.program_summary import Summary
from . import libraries, runtime
from .memory import HostedMemory

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_REGISTERED = "kvfuse.hosted"  # a config entry that the library sets
_turns: "weakref.WeakKeyDictionary[InferenceSession, threading.Lock]" = weakref.WeakKeyDictionary()


class Host(NamedTuple):
    provider: str
    vendor: int  # its PCI id
    needs: str


HOSTS = {
    "rocm": Host("ROCMExecutionProvider", 0x1002, "the ROCm that its wheel was built for"),
    "cuda": Host("CUDAExecutionProvider", 0x10DE, "the CUDA and cuDNN of its wheel"),
}


def installed() -> Host | None:
    """The provider that has to hold the kernels, in a wheel that takes no plugin."""
    if runtime.version() >= runtime.PROVIDER_VERSION:
        return None
    return _first_in(runtime.onnxruntime().get_available_providers())


@functools.cache
def load(host: Host) -> str:
    """Empty, or why the provider does not load.

    It comes before kvfuse looks for a GPU runtime, so that kvfuse takes the provider's.
    """
    import onnx_ir as ir  # slow, and most wheels never come here

    x = ir.val("x", ir.DataType.FLOAT, [1])
    graph = ir.Graph([x], [x], nodes=[], opset_imports={"": 21}, name="empty")
    try:
        open_on(host, 0, ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    except Error as error:
        return str(error)
    return ""


def open_on(
    host: Host, ordinal: int, model: bytes, options: "SessionOptions | None" = None
) -> "InferenceSession":
    """ORT 1.22 falls back to the CPU whatever it is told, and prints why."""
    providers = [(host.provider, {"device_id": ordinal})]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            opened = runtime.onnxruntime().InferenceSession(model, options, providers)
        except Exception as error:  # ORT's exceptions share no narrower base
            first = error.__cause__  # if the CPU has failed too
            raise Error(runtime.cause(first if isinstance(first, Exception) else error)) from error
    if host.provider not in opened.get_providers():
        said = "".join(f" ({line})" for line in printed.getvalue().splitlines()[1:2])
        raise Error(
            f"{host.provider} does not load{said}. It needs a GPU and {host.needs}; "
            "with onnxruntime>=1.24 in that wheel's place, kvfuse uses a provider of its own"
        )
    opened.disable_fallback()
    return opened


def usable_gpus(host: Host) -> list[tuple[HostedMemory, str, str]]:
    """With each one's name and architecture."""
    found = []

    def add(ordinal: int, vendor: int, name: bytes, chip: bytes) -> None:
        if vendor == host.vendor:
            found.append((HostedMemory(ordinal, vendor), name.decode(), chip.decode()))

    callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_uint32, *[ctypes.c_char_p] * 2)
    libraries.call("KvfuseListGpus", callback(add))
    return found


def programs_of(session: Any) -> tuple[HostedMemory, Summary] | None:
    """If the session runs Programs in a provider of ORT's: on which GPU, and what of the model."""
    host = _first_in(session.get_providers())
    summary = host and Summary.read(session.get_modelmeta().custom_metadata_map)
    if not host or not summary:
        return None
    try:
        session.get_session_options().get_session_config_entry(_REGISTERED)
    except RuntimeError:  # so ORT has inlined them
        return None
    ordinal = int(session.get_provider_options()[host.provider]["device_id"])
    return HostedMemory(ordinal, host.vendor), summary


def turns_of(session: "InferenceSession") -> contextlib.AbstractContextManager[object]:
    """To hold while binding or running.

    Such a provider uploads an input as it is bound, on any idle stream, and a run waits only for
    its own. While these take turns, the session has one stream.
    """
    if _first_in(session.get_providers()):
        return _turns.setdefault(session, threading.Lock())
    return contextlib.nullcontext()


def _first_in(providers: list[str]) -> Host | None:
    return next((host for host in HOSTS.values() if host.provider in providers), None)
