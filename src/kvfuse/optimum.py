"""optimum's `ORTModelForCausalLM`, with its cache written in place. Needs the `optimum` extra."""

import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from . import api, store
from .cache import KVCache
from .format import paths
from .format.errors import Error
from .rewriting import rewrite
from .rewriting.building import check_family

try:
    import optimum.onnxruntime
    import torch
    import transformers
    from optimum.onnxruntime.constants import ONNX_FILE_PATTERN
    from optimum.utils.file_utils import find_files_matching_pattern
    from transformers.modeling_outputs import CausalLMOutputWithPast
except ImportError as error:
    raise ImportError(
        f"kvfuse.optimum needs optimum: pip install optimum-onnx ({error})"
    ) from error

_CPU_PROVIDER = "CPUExecutionProvider"
_DTYPES = {torch.float32: None, torch.float16: "fp16", torch.bfloat16: "bf16"}
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "force_download", "local_files_only")
_SPARE_SLOTS = 256
# `generate` hands these on to `forward`, though they are for itself.
_GENERATE_OPTIONS = ("tokenizer", "assistant_tokenizer")
_MISSING_OUTPUTS = ("output_attentions", "output_hidden_states")


class InPlaceCache(transformers.Cache):
    """A `KVCache` as transformers sees one: its length is the mask's width, padding included."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._cache: KVCache | None = None
        self._mask = np.zeros((0, 0), np.int64)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self._mask.shape[1])

    def crop(self, max_length: int) -> None:
        """Keeps the first `max_length` columns, or drops the last ones if it is negative."""
        self._mask = self._mask[:, :max_length]
        if self._cache is not None:
            self._cache.crop(self._mask.sum(axis=1))

    def reset(self) -> None:
        self.crop(0)

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._cache is not None:
            rows = _array(beam_idx)
            self._cache.reorder(rows)
            self._mask = self._mask[rows]

    def batch_select_indices(self, indices: Any) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(np.arange(len(self._mask)).repeat(repeats))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cache=self._cache and self._cache.copy())
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def _append(self, session: Any, ids: Any, mask: Any, positions: Any, kept: int) -> Any:
        """The logits of the last `kept` tokens, or of all if it is 0."""
        batch, tokens = ids.shape
        held = self._mask if self.get_seq_length() else np.zeros((batch, 0), np.int64)
        if mask is None:
            mask = np.pad(held, [(0, 0), (0, tokens)], constant_values=1)
        if len(held) != batch or mask.shape != (batch, held.shape[1] + tokens):
            raise Error(
                f"the cache holds {held.shape} tokens and input_ids {ids.shape}, "
                f"but attention_mask has the shape {mask.shape}"
            )
        if not np.array_equal(mask[:, :-tokens], held):
            raise Error("attention_mask differs for tokens that the cache holds; crop it first")
        real, lengths = mask[:, -tokens:], held.sum(axis=1, keepdims=True)
        if positions is not None and (real * (lengths + real.cumsum(1) - 1 - positions)).any():
            raise Error("position_ids must count each row's real tokens from 0")

        needed = int(lengths.max()) + tokens
        roomy = needed + needed // 4 + _SPARE_SLOTS
        if self._cache is None or not held.size:
            self._cache = KVCache(session, batch, roomy)
        elif self._cache.session is not session:
            raise Error("past_key_values comes from another model")
        elif needed > self._cache.capacity:
            self._cache.grow(roomy)
        try:
            logits = _last_logits(self._cache, ids, real, kept or tokens)
        except BaseException:
            self._cache.crop(lengths[:, 0])
            raise
        self._mask = mask.astype(np.int64)
        return logits


def _last_logits(cache: KVCache, ids: Any, real: Any, kept: int) -> Any:
    """The logits of the tokens before those `kept` are never held: they can take gigabytes."""
    if not cache.layout.causal or kept >= ids.shape[1]:
        return cache.step(ids, real)[:, -kept:]
    if kept == 1:
        return cache.step(ids, real, last_only=True)
    cache.step(ids[:, :-kept], real[:, :-kept], last_only=True)
    return cache.step(ids[:, -kept:], real[:, -kept:])


class ORTModelForCausalLM(optimum.onnxruntime.ORTModelForCausalLM):  # type: ignore[misc]
    """`from_pretrained` takes optimum's arguments, and `device`, `dtype`, `kv_cache`, `max_kl`."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """Loads a fused model, rewrites an export, or builds a checkpoint without `export`."""
        providers = list(options.get("providers") or [options.get("provider")])
        if providers not in ([None], [_CPU_PROVIDER]) or options.get("provider_options"):
            raise Error("kvfuse has its own provider; pass device='cpu' or 'gpu' instead")
        options.setdefault("device", "auto" if providers == [None] else "cpu")
        if not options.get("use_cache", True):
            raise Error("kvfuse needs a model with a cache; leave use_cache at True")
        if options.get("dtype", torch.float32) not in _DTYPES:
            raise Error(f"dtype must be one of {', '.join(map(str, _DTYPES))}")
        others = {"export", *_HUB_OPTIONS} - {"revision"}
        may_build = len(arguments) < 3 and not any(map(options.get, others))
        return super().from_pretrained(*arguments, **options, may_build=may_build)

    @classmethod
    def _export(cls, model_id: str, config: Any, *, may_build: bool, **options: Any) -> Any:
        """optimum comes here if it finds no ONNX file."""
        revision = None if Path(model_id).is_dir() else options.get("revision")
        if not (may_build and (source := _buildable(model_id, revision))):
            return super()._export(model_id, config, **options)
        dtype = _DTYPES[options.pop("dtype", torch.float32)] or "fp32"
        form = store.Form(dtype, None, options.pop("kv_cache", None), options.pop("max_kl", None))
        return cls._from_pretrained(store.fused(source, form).parent, config, **options)

    @classmethod
    def _from_pretrained(
        cls,
        model_id: str | Path,
        config: Any,
        *,
        device: str,
        dtype: torch.dtype = torch.float32,
        kv_cache: str | None = None,
        max_kl: float | None = None,
        file_name: str | None = None,
        session_options: Any = None,
        generation_config: Any = None,
        model_save_dir: Any = None,
        **options: Any,
    ) -> Any:
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        known = {"provider", "providers", "provider_options", "trust_remote_code"}
        if unknown := options.keys() - known - {"use_cache", "use_io_binding", "may_build"}:
            raise TypeError(f"from_pretrained takes no argument {min(unknown)!r}")
        source = cls._find_file(model_id, file_name, hub)
        if isinstance(model_save_dir, TemporaryDirectory):  # an export: nothing to find again
            path = Path(model_save_dir.name, "kvfuse", source.name)
            rewrite(source, path, _DTYPES[dtype], kv_cache, max_kl=max_kl)
        else:
            path = store.fused(source, store.Form(_DTYPES[dtype], None, kv_cache, max_kl))
        session = api.session(path, device, session_options)
        KVCache(session, capacity=1)  # says now, not at the first token, if it cannot run in place

        if generation_config is None:
            try:
                generation_config = transformers.GenerationConfig.from_pretrained(model_id, **hub)
            except OSError:
                generation_config = transformers.GenerationConfig.from_model_config(config)
        config.use_cache = generation_config.use_cache = True
        generation_config.cache_implementation = None
        session._model_path = str(path)  # optimum needs it, and a session made from bytes has none
        model = cls(
            config=config,
            session=session,
            generation_config=generation_config,
            model_save_dir=model_save_dir or source.parent,
        )
        model._device = torch.device("cpu")  # of its tensors, even under ORT's ROCm provider
        return model

    @classmethod
    def _find_file(cls, model_id: str | Path, file_name: str | None, hub: dict[str, Any]) -> Path:
        """The ONNX file that optimum would choose, downloaded if need be, or kvfuse's latest."""
        folder = Path(model_id, hub.get("subfolder") or "")
        if file_name is None and folder.is_dir() and (last := paths.last_written(folder)):
            return last
        where = {name: hub[name] for name in ("subfolder", "revision", "token") if name in hub}
        found = find_files_matching_pattern(model_id, ONNX_FILE_PATTERN, "**/*.onnx", **where)
        if Path(model_id).is_dir():
            found = [file.relative_to(model_id) for file in found]
        file = cls._infer_file_path(ONNX_FILE_PATTERN, found, "model.onnx", file_name)
        hub = hub | {"subfolder": file.parent.as_posix()}
        with suppress(OSError):  # optimum fetches only weights that are named as its own are
            cls._cached_file(model_id, f"{file.name}.data", **hub)
        return Path(cls._cached_file(model_id, file.name, **hub))

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        past_key_values: InPlaceCache | None = None,
        position_ids: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        cache_position: Any = None,  # the cache knows it
        return_dict: bool | None = True,
        **others: Any,
    ) -> Any:
        _check_other_arguments(others)
        past = InPlaceCache() if past_key_values is None else past_key_values
        if not isinstance(past, InPlaceCache):
            raise Error(
                "past_key_values must be a kvfuse.optimum.InPlaceCache, as generate returns"
            )
        ids, mask, positions = map(_array, (input_ids, attention_mask, position_ids))
        logits = past._append(self.session, ids, mask, positions, logits_to_keep)
        if isinstance(input_ids, torch.Tensor):
            logits = torch.from_numpy(logits).to(input_ids.device)
        output = CausalLMOutputWithPast(None, logits, None if use_cache is False else past)
        return output.to_tuple() if return_dict is False else output

    def to(self, *arguments: Any, **options: Any) -> Self:
        """optimum's would open the session again, without kvfuse's provider."""
        warnings.warn("the model keeps the device and dtype given to from_pretrained", stacklevel=2)
        return self

    @staticmethod
    def _reorder_cache(past_key_values: InPlaceCache, beam_idx: Any) -> InPlaceCache:
        past_key_values.reorder_cache(beam_idx)
        return past_key_values


def _buildable(model_id: str, revision: str | None) -> store.Source | None:
    """None where it takes optimum's exporter, which also reads other families and pickles."""
    with suppress(Error):
        if not isinstance(source := store.find(model_id, revision), Path):
            check_family(source.fetch(check_family))
            return source
    return None


def _check_other_arguments(arguments: dict[str, Any]) -> None:
    """optimum drops them all. Those that should have changed the logits or a loss are refused."""
    for name, value in arguments.items():
        if value is None or value is False or name in _GENERATE_OPTIONS:
            continue
        if name in _MISSING_OUTPUTS:
            warnings.warn(f"an ONNX decoder has nothing to give for {name}", stacklevel=3)
        elif name != "token_type_ids" or np.any(_array(value)):  # many tokenizers add its zeros
            raise Error(f"an ONNX decoder cannot honour {name}")


def _array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
