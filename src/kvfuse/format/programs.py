"""Program nodes, for GPU providers that take custom ops but no plugin.

There a kernel sees one node, so all the kvfuse nodes that can run as one step become one. Its
attribute describes them, for custom_ops/ort/hosted/description.cpp. Its function body holds them,
for every other host.
"""

import json
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from . import ops
from .errors import Error
from .graph import is_constant
from .ops import variants
from .program_summary import METADATA_KEY, Summary

DOMAIN = "ai.kvfuse.hosted"
MOST_PROGRAMS = 256  # custom_ops/ort/hosted/library.cpp registers as many names
_ATTRIBUTE = "description"


def gather(model: ir.Model, plan: Callable[[str], None]) -> list[str]:
    """Leaves the model fit only for saving. Returns why each kvfuse node that stays out does.

    `plan` raises if the GPU cannot run what it is given the description of.
    """
    graph, objections = model.graph, {}
    graph.sort()
    for node in (node for node in graph if node.domain == ops.DOMAIN):
        try:
            plan(describe([node]))
        except Error as error:
            objections[node] = f"{node.name or node.op_type}: {error}"
    rounds = _rounds(graph, lambda node: node.domain == ops.DOMAIN and node not in objections)
    if len(rounds) > MOST_PROGRAMS:
        raise Error(
            f"other nodes cut kvfuse's into {len(rounds)} pieces, and the limit is {MOST_PROGRAMS}"
        )
    descriptions = [describe(nodes) for nodes in rounds]
    others = Counter(node.op_type for node in graph)
    others -= Counter(node.op_type for nodes in rounds for node in nodes)
    variants.number_for_good(model)
    for number, (nodes, description) in enumerate(zip(rounds, descriptions, strict=True), 1):
        _replace(model, nodes, "Program" if number == 1 else f"Program_{number}", description)
    graph.sort()
    readers = {str(v.name): {node.domain for node in v.consumers()} for v in graph.inputs}
    read = [name for name, domains in readers.items() if DOMAIN in domains]
    summary = Summary(read, [name for name in read if readers[name] != {DOMAIN}], others)
    model.metadata_props[METADATA_KEY] = json.dumps(summary._asdict())
    return list(objections.values())


def dissolve(model: ir.Model) -> None:
    """Puts each Program's nodes back in its place."""
    if model.metadata_props.pop(METADATA_KEY, None) is None:
        return
    for function in (each for each in model.functions.values() if each.domain == DOMAIN):
        function.remove([node for node in function if node.domain != ops.DOMAIN], safe=True)
    InlinePass(lambda function: function.domain == DOMAIN)(model)
    model.opset_imports.pop(DOMAIN, None)
    model.meta[METADATA_KEY] = True


def was_dissolved(model: ir.Model) -> bool:
    return METADATA_KEY in model.meta


def _rounds(graph: ir.Graph, is_ours: Callable[[ir.Node], bool]) -> list[list[ir.Node]]:
    """A node's round counts how often a path to it has left our nodes, so none returns to one."""
    numbers: dict[ir.Node | None, int] = {}
    rounds = defaultdict(list)
    for node in graph:
        sources = (source for source in _sources(node) if source in numbers)
        numbers[node] = max(
            (numbers[source] + (is_ours(source) and not is_ours(node)) for source in sources),
            default=0,
        )
        if is_ours(node):
            rounds[numbers[node]].append(node)
    return [nodes for _, nodes in sorted(rounds.items()) if _outputs(nodes)]


def _sources(node: ir.Node) -> Iterator[ir.Node]:
    """With those that the branches of an If, or the body of a Loop, read."""
    bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    for each in (node, *(inner for body in bodies for inner in body.all_nodes())):
        yield from each.predecessors()


def _inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside, values = set(nodes), (value for node in nodes for value in node.inputs)
    return list(dict.fromkeys(v for v in values if v is not None and v.producer() not in inside))


def _outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside, values = set(nodes), (value for node in nodes for value in node.outputs)
    return [v for v in values if v.is_graph_output() or not inside.issuperset(v.consumers())]


def _replace(model: ir.Model, nodes: Sequence[ir.Node], name: str, description: str) -> None:
    graph, inputs, outputs = model.graph, _inputs(nodes), _outputs(nodes)
    parameters = {value: _twin(value) for value in inputs}
    results = {value: _twin(value) for value in outputs}
    # ORT drops a body's types as it inlines it, and the CPU kernels need them. So the values inside
    # are outputs too, which nothing reads and the GPU does not make.
    inside = [v for node in nodes for v in node.outputs if v.name and v not in results]
    results |= {value: ir.Value(name=value.name, type=value.type) for value in inside}
    program = ir.node(
        name, inputs, {_ATTRIBUTE: description}, domain=DOMAIN, outputs=[*results.values()]
    )
    program.name = f"kvfuse.{name}"
    graph.append(program)
    graph.remove(nodes)
    for value, result in results.items():
        for reader, index in list(value.uses()):
            if reader.graph is not None:
                reader.replace_input_with(index, result)
    graph.outputs[:] = [results.get(value, value) for value in graph.outputs]
    for node in nodes:
        for index, given in enumerate(node.inputs):
            if given in parameters:
                node.replace_input_with(index, parameters[given])
    imports = {domain: model.opset_imports[domain] for domain in ("", ops.DOMAIN)}
    last = _admitting(parameters.values())
    body = ir.Graph(
        [*parameters.values()], [*results], nodes=[*nodes, *last], opset_imports=imports
    )
    attribute = ir.Attr(_ATTRIBUTE, ir.AttributeType.UNDEFINED, None)
    function = ir.Function(DOMAIN, name, graph=body, attributes=[attribute])
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = 1


def _admitting(parameters: Iterable[ir.Value]) -> list[ir.Node]:
    """Idle nodes: ORT lets a function take fp8 only if its last reader is a standard op."""
    late = (each for each in parameters if each.dtype and each.dtype > ir.DataType.BFLOAT16)
    return [
        ir.node("Identity", [each], outputs=[ir.Value(name=f"{each.name}.admitted")])
        for each in late
    ]


def _twin(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def describe(nodes: Sequence[ir.Node]) -> str:
    """Words between spaces: numbers, and strings in quotes. A list starts with its length."""
    inputs = _inputs(nodes)
    values = inputs + [value for node in nodes for value in node.outputs if value.name]
    ids = {value: str(number) for number, value in enumerate(values, 1)}

    def ids_of(some: Iterable[ir.Value | None]) -> str:
        return _list("0" if value is None else ids.get(value, "0") for value in some)

    def of_node(node: ir.Node) -> str:
        names = _string(node.name), _string(node.op_type)
        attributes = _list(map(_attribute, node.attributes.values()))
        return " ".join([*names, ids_of(node.inputs), ids_of(node.outputs), attributes])

    parts = _list(map(_value, values)), ids_of(inputs), ids_of(_outputs(nodes))
    return " ".join([str(ops.VERSION), *parts, _list(map(of_node, nodes))])


def _value(value: ir.Value) -> str:
    tensor = value.const_value if is_constant(value) else None
    if (dtype := value.dtype if tensor is None else tensor.dtype) is None:
        raise Error(f"the model does not give the type of {value.name}")
    shape = _list(map(str, () if tensor is None else tensor.shape))
    return f"{_string(value.name)} {int(dtype)} {int(tensor is not None)} {shape}"


def _attribute(attribute: ir.Attr) -> str:
    match attribute.type:
        case ir.AttributeType.INT:
            value = f"i {int(attribute.value)}"
        case ir.AttributeType.FLOAT:  # by its bits, which no locale or rounding changes
            value = f"f {int.from_bytes(struct.pack('>f', attribute.value))}"
        case ir.AttributeType.STRING:
            value = f"s {_string(attribute.value)}"
        case ir.AttributeType.INTS:
            value = f"l {_list(map(str, attribute.value))}"
        case _:
            raise Error(f"its attribute {attribute.name} is of an unknown kind")
    return f"{_string(attribute.name)} {value}"


def _list(items: Iterable[str]) -> str:
    words = list(items)
    return " ".join([str(len(words)), *words])


def _string(text: str | None) -> str:
    return '"' + (text or "").replace("\\", "\\\\").replace('"', '\\"') + '"'
