"""The public functions whose own parts come before the store, here taking any model's name."""

from typing import TYPE_CHECKING

from . import store
from .format.paths import StrPath
from .session import devices, opening
from .session.prepared import Samples
from .store import graphs, making
from .store.forms import Advance

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

    from .graph_passes import Report


def session(
    path: StrPath,
    device: str = "auto",
    options: "SessionOptions | None" = None,
    samples: Samples = False,
) -> "InferenceSession":
    """Opens an ONNX file or folder, a checkpoint or an id on "auto", "cpu", "gpu" or "gpu:N".

    The library and the provider are added to `options`, so give each session its own. With
    `samples`, the session chooses tokens on its device, for `KVCache.sample`, and has no logits;
    with "host", it gives only those to draw from, for `KVCache.last_logits`.
    """
    chosen = devices.choose(device).id  # a wrong one shows before a long download
    return opening.session(store.onnx_file(path), chosen, options, samples, graphs.prepared)


def rewrite(
    src: StrPath,
    dst: StrPath,
    dtype: str | None = None,
    kv_cache: str | None = None,
    calibrate: StrPath | None = None,
    max_kl: float | None = None,
    quantize: str | None = None,
    progress: Advance | None = None,
    revision: str | None = None,
    provider: str | None = None,
) -> "Report":
    """Rewrites the ONNX file or folder `src` into `dst`, and reports what fused and what did not.

    `dst` is a folder unless it is named *.onnx. If either is a folder, the tokenizer, configs and
    draft head come along. Only files that kvfuse wrote are replaced: another in the way raises.
    A checkpoint or an id is built, or if the builder does not know its family, exported first.

    `dtype`, "fp16" or "bf16", stores a float32 model's weights and cache in that type.
    `kv_cache="fp8"` stores the cache in 8 bits, and `quantize` the weights in "int4", "int8" or
    "fp8". An fp8 cache and int4 are fitted to the text file `calibrate` if there is one. `max_kl`
    is the KL divergence that all this may cause. `progress(done, total)` counts weights.

    `provider`, "rocm" or "cuda", readies the file for your own session on that provider of ORT's.
    """
    form = store.Form(dtype, quantize, kv_cache, max_kl)
    job = making.Job(dst, form, store.Watcher(progress), calibrate, provider)
    return making.rewrite(src, job, revision)


def build(
    source: StrPath,
    dst: StrPath,
    dtype: str | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    calibrate: StrPath | None = None,
    revision: str | None = None,
    progress: Advance | None = None,
    max_kl: float | None = None,
    provider: str | None = None,
) -> "Report":
    """Writes a fused model into `dst`, straight from a checkpoint's folder or a Hugging Face id.

    `dtype`, "fp32", "fp16" or "bf16", is the type of whatever is not quantised; by default it is
    the checkpoint's own. The other arguments are as for `rewrite`.
    """
    form = store.Form(dtype, quantize, kv_cache, max_kl)
    job = making.Job(dst, form, store.Watcher(progress), calibrate, provider)
    return making.build(source, job, revision)
