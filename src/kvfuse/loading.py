"""From a model's name to an engine that runs it."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from . import api, store
from .engine import companions
from .engine.drafts import Drafter, DraftModel, Lookup
from .engine.engine import Conventions, Engine
from .engine.limits import DEFAULT_LIMITS, Limits
from .engine.markov_head import MarkovHead
from .engine.settings.configs import end_tokens
from .engine.settings.generation_settings import GenerationSettings
from .engine.settings.position_limits import position_limit
from .engine.storage import Storage
from .engine.storage.dense import DenseStorage
from .engine.text.tokenizer import Tokenizer, companions_folder
from .format.errors import Error, NotPageable
from .format.paths import StrPath
from .session import devices, runtime
from .store.forms import AS_IT_IS, UNWATCHED, Form, Watcher
from .tools.timing import turn_taking_options

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_SHARE_BESIDE_DRAFTS = 0.5  # of free memory, for the pool: a draft model's caches grow outside it


def open_engine(
    model: StrPath,
    device: str = "auto",
    threads: int | None = None,
    form: Form = AS_IT_IS,
    revision: str | None = None,
    tokenizer: StrPath | None = None,
    draft: StrPath | None = None,
    limits: Limits = DEFAULT_LIMITS,
    watcher: Watcher = UNWATCHED,
) -> Engine:
    """The arguments are those of `kvfuse generate`."""
    return Found(model, device, form, revision, tokenizer, watcher).open(threads, draft, limits)


class _Files:
    """A model's, on disk. A checkpoint is built by now, and an export is rewritten when asked."""

    def __init__(self, model: StrPath, revision: str | None, form: Form, watcher: Watcher) -> None:
        source = store.find(model, revision, prefers_checkpoint=True)
        self._fuse = partial(store.fused, form=form, watcher=watcher)
        self._is_export = isinstance(source, Path)
        self.file = source if isinstance(source, Path) else self._fuse(source)
        self.configs = companions_folder(self.file)

    def fused(self) -> Path:
        return self._fuse(self.file) if self._is_export else self.file


class Found:
    """A model whose tokenizer is read. An export is not rewritten yet, so faults show early."""

    def __init__(
        self,
        model: StrPath,
        device: str,
        form: Form,
        revision: str | None,
        tokenizer: StrPath | None,
        watcher: Watcher,
    ) -> None:
        self._device, self._watcher = devices.choose(device), watcher
        runtime.onnxruntime()  # its absence shows before a long download
        self._files = _Files(model, revision, form, watcher)
        companions.check(self._files.file)
        self._tokenizer = None if tokenizer is None else Path(tokenizer)
        self.text = Tokenizer(self._tokenizer or self._files.configs)

    def open(
        self,
        threads: int | None,
        draft: StrPath | None,
        limits: Limits,
        is_paged: bool = True,
        is_greedy: bool = False,
    ) -> Engine:
        """If all requests are greedy, the model's limits on a random draw are not read."""
        configs = self._files.configs
        conventions = Conventions(
            self.text,
            end_tokens(configs) or self.text.end_tokens,
            GenerationSettings.read(configs, self._tokenizer or configs, samples=not is_greedy),
        )
        make_drafter = None if draft is None else self._drafter(draft, threads)
        options = runtime.session_options if draft in (None, "lookup") else turn_taking_options
        file = self._files.fused()
        with self._watcher.activity("Loading the model"):
            share = 1 if draft in (None, "lookup", "markov") else _SHARE_BESIDE_DRAFTS
            storage = self._storage(file, partial(options, threads), limits, is_paged, share)
        if storage.dense_reason:
            warnings.warn(
                "the model runs on dense rows, where requests share no memory, as it cannot be "
                f"paged: {storage.dense_reason}",
                stacklevel=3,
            )
        return Engine(storage, conventions, limits, make_drafter, self._device)

    def _storage(
        self,
        file: Path,
        options: "Callable[[], SessionOptions]",
        limits: Limits,
        is_paged: bool,
        share: float,
    ) -> Storage:
        reason, positions = None, partial(position_limit, self._files.configs)
        if is_paged:
            from .engine.storage.paged import PagedStorage  # `generate` does not wait for it

            try:
                session = api.session(file, self._device.id, options(), "paged requests")
            except NotPageable as error:
                reason = str(error)
            else:
                return PagedStorage(session, limits, positions, share)
        session = api.session(file, self._device.id, options(), "requests")
        return DenseStorage(session, limits, positions, reason)

    def _drafter(self, draft: StrPath, threads: int | None) -> Callable[[], Drafter]:
        if draft == "lookup":
            return Lookup
        device, options = self._device.id, turn_taking_options(threads)
        if draft == "markov":
            return partial(copy.copy, MarkovHead(self._files.file.parent, device, options))
        files = _Files(draft, None, AS_IT_IS, self._watcher)
        folder = files.configs
        has_own = (folder / "tokenizer.json").is_file()
        if not (self.text.has_tokens_of(Tokenizer(folder)) if has_own else self._tokenizer):
            raise Error(
                f"{folder}: a draft model needs a tokenizer.json with the model's own tokens, "
                "or none and --tokenizer"
            )
        file = files.fused()
        with self._watcher.activity("Loading the draft model"):
            return partial(DraftModel, api.session(file, device, options, samples=True))
