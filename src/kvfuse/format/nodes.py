"""The one builder of kvfuse nodes. It checks each against its op's definition."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from .errors import Error
from .ops import DOMAIN, VERSION, Op, Setting
from .ops.signature import Operand

# An omitted input is None or absent. A repeated one is a sequence.
Inputs = Mapping[str, ir.Value | Sequence[ir.Value | None] | None]


def make_node(op: Op, inputs: Inputs, outputs: Sequence[ir.Value], **settings: Setting) -> ir.Node:
    """Attributes that are not given take their defaults. A value with no type yet passes."""
    if unknown := (inputs.keys() - op.inputs) | (settings.keys() - op.attributes.keys()):
        raise Error(f"{op.name} has no {min(unknown)}")
    attributes = {**op.attributes, **settings}
    given = {name: listed(inputs.get(name)) for name in op.inputs}
    made = _spread(list(op.gives), outputs)
    for fault in (
        *op.attribute_faults(attributes),
        *_faults(op.takes, given, given),
        *_faults(op.gives, made, given),
    ):
        raise Error(f"{op.name}: {fault}")
    values = [value for name in op.inputs for value in given[name] or [None]]
    while values[-1] is None:
        values.pop()
    # A custom op kernel cannot see the model's op sets, so each node carries the version.
    attributes["version"] = VERSION
    return ir.node(op.name, values, attributes, domain=DOMAIN, outputs=outputs)


def by_name(op: Op, *values: ir.Value | None) -> dict[str, Sequence[ir.Value | None]]:
    """Names the first inputs of `op`."""
    return _spread(op.inputs[: len(values)], values)


def _spread(
    names: Sequence[str], values: Sequence[ir.Value | None]
) -> dict[str, Sequence[ir.Value | None]]:
    """One value a name, and the rest to the last."""
    return {
        name: values[index : None if name == names[-1] else index + 1]
        for index, name in enumerate(names)
    }


def listed(given: ir.Value | Sequence[ir.Value | None] | None) -> Sequence[ir.Value | None]:
    return [given] if given is None or isinstance(given, ir.Value) else given


def _faults(
    operands: Mapping[str, Operand],
    values: Mapping[str, Sequence[ir.Value | None]],
    inputs: Mapping[str, Sequence[ir.Value | None]],
) -> Iterator[str]:
    for name, operand in operands.items():
        present = [value for value in values[name] if value is not None]
        if len(present) < operand.fewest * max(len(values[name]), 1):
            yield f"{name} is required"
        if len(values[name]) > operand.most:
            yield f"{name} has {len(values[name])} values; the limit is {operand.most}"
        model = inputs[operand.like] if operand.like else ()
        allowed = operand.types or [value.dtype for value in model if value and value.dtype]
        for value in present:
            if allowed and value.dtype and value.dtype not in allowed:
                yield f"{name} is {value.dtype}, not {' or '.join(map(str, allowed))}"
