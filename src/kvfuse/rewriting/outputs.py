"""Writing a model into a user's folder, where only kvfuse's own files may be replaced."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from ..engine import companions
from ..format import files, paths, record, staging
from ..format.errors import Error
from ..format.layout import METADATA_KEY
from ..format.paths import DEFAULT_NAME, HEAD_FILE
from ..format.record import Record
from . import genai

# In a model's metadata: it was written with a record, so where none lists it, a user put it.
RECORDED_KEY = "kvfuse.recorded"
_LARGEST_GRAPH = 2**26  # bytes; a larger ONNX file holds its weights itself

Content = Path | bytes


@dataclass(frozen=True)
class Companions:
    """What goes beside a model, by name, and a digest that is the same for its variants."""

    contents: Mapping[str, Content]
    digest: str

    @classmethod
    def of(cls, contents: Mapping[str, Content]) -> "Companions":
        digests = sorted((name, _digest(content)) for name, content in contents.items())
        return cls(contents, _digest(repr(digests).encode()) if contents else "")


class Output:
    """The place of a model. What is in its way raises now, before any long work.

    `beside` takes the place of the folder's earlier companions; with None they all stay. `retires`
    says which of kvfuse's earlier models there to remove, by name. `inputs` are never touched.
    """

    def __init__(
        self,
        path: Path,
        beside: Companions | None,
        retires: Callable[[str], bool] = lambda _: False,
        inputs: Iterable[Path] = (),
    ) -> None:
        self._path, self._folder = path, path.parent
        self._beside, self._retires, self._inputs = beside, retires, list(inputs)
        self._digests: dict[tuple[Path, str], str] = {}
        contents = beside.contents if beside else {}
        self._wanted = {name: _digest(content) for name, content in contents.items()}
        with self._as_error():
            self._plan(None)

    def write(self, save: Callable[[Path], object]) -> None:
        """`save` writes the model at the path given. A failure leaves an earlier output whole."""
        with self._as_error(), self._staging() as scratch:
            new, old = scratch / "new", scratch / "old"
            new.mkdir()
            old.mkdir()
            save(new / self._path.name)
            written = {file.name: record.digest(file) for file in new.iterdir()}
            leaving, after = self._plan(written)  # again, as the folder may have changed since
            for name, content in (self._beside.contents if self._beside else {}).items():
                put(content, new / name)
            after.write(new)
            # The model leaves first and arrives last, so it never stands beside another's files,
            # and each file stands beside a record that lists it. No rename overwrites a file, as
            # freeing gigabytes would make the swap take seconds.
            leaving.sort(key=lambda name: name == HEAD_FILE or not name.endswith(".onnx"))
            leaving += [record.FILE] if os.path.lexists(self._folder / record.FILE) else []
            others = {*written, *self._wanted} - {self._path.name}
            arriving = [
                name
                for name in (record.FILE, *sorted(others), self._path.name)
                if name in leaving or not os.path.lexists(self._folder / name)  # else identical
            ]
            staging.move_all(
                [(self._folder / name, old / name) for name in leaving]
                + [(new / name, self._folder / name) for name in arriving]
            )

    def _plan(self, written: dict[str, str] | None) -> tuple[list[str], Record]:
        """The names that leave, and the record afterwards. `written` has the model's digests."""
        name, folder = self._path.name, self._folder
        present = {file.name for file in folder.iterdir()} if folder.exists() else set()
        present |= companions.found_in(folder).keys()
        before = Record.of(folder)
        unrecorded = self._unrecorded(before, present)
        if name in present and _is_placeholder(self._path):
            unrecorded.add(name)

        def is_own(each: str) -> bool:
            is_linked = (folder / each).resolve() != folder.resolve() / each
            is_listed = each in before.files and not is_linked
            return each in unrecorded or (is_listed and self._holds(each, before.files[each]))

        earlier = {*before.models, *(each for each in unrecorded if each.endswith(".onnx"))}
        retired = [n for n in earlier if self._retires(n) and (n not in present or is_own(n))]
        places = {*_with_data(name), *(each for model in retired for each in _with_data(model))}
        if self._beside:
            places |= {*companions.found_in(folder), genai.LIBRARY}
        for file in (folder / each for each in sorted(places & present)):
            if file.exists() and any(map(file.samefile, self._inputs)):
                raise Error(f"{file} belongs to the input model; choose another output")
        leaving = sorted(filter(is_own, places & present))
        staying = present - {*leaving}

        wanted = self._wanted | (written or {})
        in_the_way = {n for n in staying & wanted.keys() if not self._holds(n, wanted[n])}
        if written is None and not (name in staying and self._may_be_identical(before)):
            in_the_way |= staying & {*_with_data(name)}
        in_the_way |= self._misleading(staying, before)
        in_the_way |= self._readers(leaving, staying - earlier)
        if in_the_way:
            raise Error(
                f"{folder} holds {', '.join(sorted(in_the_way))}, which kvfuse did not write (or "
                f"not as they are now), in the way of {name}; move them, or choose another output"
            )

        current = self._beside.digest if self._beside else before.companions
        after = replace(
            before,
            files={n: digest for n, digest in before.files.items() if n in staying}
            | {n: digest for n, digest in wanted.items() if n not in staying},
            models={n: before.models.get(n, current) for n in earlier & staying},
            companions=current,
        )
        if name != HEAD_FILE:
            after.models[name] = current
            # The source's own folder goes on opening as it did, so that it still names the source.
            if name == DEFAULT_NAME or not any(is_in(file, folder) for file in self._inputs):
                after.last = name
        return leaving, after

    def _misleading(self, staying: set[str], before: Record) -> set[str]:
        """The user's files that would make the folder open as another model, or change its text."""
        if not self._beside:
            return set()
        found = set()
        is_added_to = bool(self._wanted.keys() - staying)
        if DEFAULT_NAME in staying and self._path.name != DEFAULT_NAME:
            is_listed = DEFAULT_NAME in before.models
            if self._retires(DEFAULT_NAME) or (is_added_to and not is_listed):
                found.add(DEFAULT_NAME)
        # What a user has added for this very model, or for one that has no companions, is meant.
        has_no_model = not any(self._folder.glob("*.onnx"))
        if not (self._beside.digest == before.companions and (before.models or has_no_model)):
            found |= staying & companions.found_in(self._folder).keys() - self._wanted.keys()
        return found

    def _readers(self, leaving: list[str], others: set[str]) -> set[str]:
        """The models among `others` whose weights leave: a renamed output still names its own."""
        weights = {self._folder / name for name in leaving if name.endswith(".data")}
        found = set()
        for path in (self._folder / name for name in others if weights and name.endswith(".onnx")):
            is_graph_only = path.is_file() and path.stat().st_size < _LARGEST_GRAPH
            if is_graph_only and (model := _read(path)):
                used = {self._folder / file.name for file in files.source_files(path, model)}
                found |= {path.name} if used & weights else set()
        return found

    def _unrecorded(self, before: Record, present: set[str]) -> set[str]:
        """kvfuse's files from before it kept a record, as far as a model's metadata shows them."""
        models = {self._path.name, DEFAULT_NAME}
        if not before.models:
            with suppress(Error):
                models.add(paths.find_model(self._folder).name)
        found: set[str] = set()
        for name in models & present - before.files.keys():
            if self._folder / name in self._inputs:
                continue
            model = _read(self._folder / name)
            metadata = model.metadata_props if model else {}
            if model and METADATA_KEY in metadata and RECORDED_KEY not in metadata:
                used = {file.name for file in files.source_files(self._folder / name, model)}
                found |= used & {*_with_data(name)}
                if genai.is_set_up(self._folder, name):
                    found.add(genai.LIBRARY)
        return {name for name in found & present if not (self._folder / name).is_symlink()}

    def _may_be_identical(self, before: Record) -> bool:
        """Whether the model there is a copy of an output: only writing shows if it is of this."""
        model = None if self._path.name in before.files else _read(self._path)
        return model is not None and RECORDED_KEY in model.metadata_props

    def _holds(self, name: str, digest: str) -> bool:
        if not (file := self._folder / name).is_file():
            return False
        if (key := (file, record.stamp(file))) not in self._digests:
            self._digests[key] = record.digest(file)
        return self._digests[key] == digest

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """A folder beside the output. It replaces any that a killed rewrite left."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with staging.locked(self._folder):
            for left in self._folder.glob(".*.onnx.partial"):
                if left.is_dir() and {each.name for each in left.iterdir()} <= {"new", "old"}:
                    shutil.rmtree(left, ignore_errors=True)
            scratch = self._folder / f".{self._path.stem}.onnx.partial"
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    @contextmanager
    def _as_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"{self._path}: cannot be written ({error.strerror or error})") from error


def is_in(file: Path, folder: Path) -> bool:
    return folder.is_dir() and file.parent.samefile(folder)


def _is_placeholder(file: Path) -> bool:
    """An empty file that only reserves the output's name, as `mktemp` makes."""
    return file.is_file() and not file.is_symlink() and not file.stat().st_size


def _with_data(model: str) -> tuple[str, str]:
    return model, files.data_path(Path(model)).name


def _read(path: Path) -> ir.Model | None:
    """Even one whose weights are lost."""
    with suppress(Error), paths.blamed_on(path, "not a model"):
        if path.is_file():
            return ir.load(path.absolute(), format="protobuf")
    return None


def _digest(content: Content) -> str:
    if isinstance(content, Path):
        return record.digest(content)
    return hashlib.sha256(content).hexdigest()


def put(content: Content, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    if isinstance(content, Path):
        shutil.copyfile(content, file)
    else:
        file.write_bytes(content)
