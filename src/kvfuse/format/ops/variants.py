"""How a file names the variants of an op: Project, Project_2, Project_3 and so on.

In memory they differ only in their overload. Older ONNX Runtimes, such as 1.24, ignore overloads
and would give every variant the same body.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import onnx_ir as ir

from .definition import DOMAIN


@contextmanager
def numbered(model: ir.Model) -> Iterator[None]:
    _rename(model, {key: (name, key[2]) for key, name in _numbered_names(model)})
    try:
        yield
    finally:
        drop_numbers(model)


def number_for_good(model: ir.Model) -> None:
    """With no overloads: ORT does not find a function by one from within another function."""
    _rename(model, {key: (name, "") for key, name in _numbered_names(model)})


def _numbered_names(model: ir.Model) -> Iterator[tuple[ir.OperatorIdentifier, str]]:
    seen: Counter[str] = Counter()
    for domain, name, overload in model.functions:
        if domain == DOMAIN:
            seen[name] += 1
            yield (domain, name, overload), name if seen[name] == 1 else f"{name}_{seen[name]}"


def most(model: ir.Model, names: Collection[str]) -> int:
    """The largest number of variants that one of the named ops has."""
    counts = Counter(name for domain, name, _ in model.functions if domain == DOMAIN)
    return max(counts[name] for name in names)


def drop_numbers(model: ir.Model) -> None:
    """A variant with no overload takes its number as one."""
    parts = {key: key[1].partition("_") for key in model.functions if key[0] == DOMAIN}
    _rename(model, {key: (name, key[2] or number) for key, (name, _, number) in parts.items()})


def _rename(model: ir.Model, names: Mapping[ir.OperatorIdentifier, tuple[str, str]]) -> None:
    """Gives each a name and an overload."""
    for node in model.graph.all_nodes() if names else ():
        if renamed := names.get(node.op_identifier()):
            node.op_type, node.overload = renamed
    functions = list(model.functions.values())
    model.functions.clear()
    for function in functions:
        if renamed := names.get(function.identifier()):
            function.name, function.overload = renamed
        model.functions[function.identifier()] = function
