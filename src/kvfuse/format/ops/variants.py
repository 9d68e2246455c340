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
    seen: Counter[str] = Counter()
    names = {}
    for domain, name, overload in model.functions:
        if domain == DOMAIN:
            seen[name] += 1
            names[domain, name, overload] = name if seen[name] == 1 else f"{name}_{seen[name]}"
    _rename(model, names)
    try:
        yield
    finally:
        drop_numbers(model)


def most(model: ir.Model, names: Collection[str]) -> int:
    """The largest number of variants that one of the named ops has."""
    counts = Counter(name for domain, name, _ in model.functions if domain == DOMAIN)
    return max(counts[name] for name in names)


def drop_numbers(model: ir.Model) -> None:
    _rename(model, {key: key[1].partition("_")[0] for key in model.functions if key[0] == DOMAIN})


def _rename(model: ir.Model, names: Mapping[ir.OperatorIdentifier, str]) -> None:
    for node in model.graph.all_nodes() if names else ():
        node.op_type = names.get(node.op_identifier(), node.op_type)
    functions = list(model.functions.values())
    model.functions.clear()
    for function in functions:
        function.name = names.get(function.identifier(), function.name)
        model.functions[function.identifier()] = function
