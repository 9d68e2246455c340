"""Keeps what opening a model finds out about its graph, so that the next opening needs no onnx."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ..format import paths, record, staging
from ..session.prepared import Prepared, Samples, prepare
from . import places

_MOST_FILES = 64
_LARGEST_GRAPH = 2**23  # bytes; a larger ONNX file holds weights, and is not held twice


def prepared(model: Path, samples: Samples = False) -> Prepared:
    """As `prepare`."""
    with paths.blamed_on(model, "cannot be opened"):
        paths.check_file(model)
        is_small = model.stat().st_size < _LARGEST_GRAPH
        content = record.digest(model) if is_small else record.stamp(model)
        key = str(model.absolute()), str(model.resolve()), content, samples, places.code_digest()
        file = places.place("graphs", "graph", key)
        if (known := _read(file)) and known.still_holds(model):
            return known
    result = prepare(model, samples)
    if len(result.graph) < _LARGEST_GRAPH:
        with suppress(OSError):  # a store may be read-only
            _write(file, result)
    return result


def _read(file: Path) -> Prepared | None:
    try:
        digest, _, content = file.read_bytes().partition(b"\n")
    except OSError:
        return None
    if digest != _digest(content):
        return None
    fields, _, graph = content.partition(b"\n")
    return Prepared(**json.loads(fields), graph=graph)


def _write(file: Path, result: Prepared) -> None:
    fields = {name: value for name, value in result._asdict().items() if name != "graph"}
    content = json.dumps(fields).encode() + b"\n" + result.graph
    file.parent.mkdir(parents=True, exist_ok=True)
    staging.sweep(file.parent)
    with staging.scratch(file.parent) as scratch:
        (scratch / file.name).write_bytes(_digest(content) + b"\n" + content)
        (scratch / file.name).replace(file)
    found = sorted(file.parent.glob("graph-*"), key=lambda each: each.stat().st_mtime_ns)
    for oldest in found[:-_MOST_FILES]:
        oldest.unlink()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
