"""Makes a rewritten model return each row's next token in place of its logits."""

from functools import cache

import onnx_ir as ir

from . import ops
from .editor import Editor
from .errors import Error
from .graph import attribute, is_constant, is_op, operand
from .report import Report
from .steps import MASK, POSITIONS, role

SEEDS, SETTINGS, TOKENS = "kvfuse.seeds", "kvfuse.settings", "kvfuse.tokens"
VOCABULARY_KEY = "kvfuse.vocabulary"


def end_with_sample(model: ir.Model) -> None:
    graph, editor = model.graph, Editor(model, Report())
    logits = next((value for value in graph.outputs if role(value) == "logits"), None)
    if logits is None or logits.shape is None or len(logits.shape) != 3:
        raise Error("sampling needs an output named logits, [batch, tokens, vocabulary]")
    model.metadata_props[VOCABULARY_KEY] = str(_vocabulary(logits))
    graph.outputs.remove(logits)

    seeds = ir.val(SEEDS, ir.DataType.INT64, ["kvfuse.draws", "kvfuse.steps"])
    settings = ir.val(SETTINGS, ir.DataType.FLOAT, [3])
    inputs = [_of_last_token(editor, logits, seeds), seeds, settings, *_moving_inputs(graph)]
    (tokens,) = editor.fused(ops.SAMPLE, inputs, [ir.DataType.INT64])
    tokens.name, tokens.shape = TOKENS, seeds.shape
    graph.inputs.extend([seeds, settings])
    graph.outputs.append(tokens)
    graph.sort()
    ops.attach_functions(model, only=(ops.LAST_TOKEN, ops.SAMPLE))


def _vocabulary(logits: ir.Value) -> int:
    if logits.shape and isinstance(size := logits.shape[2], int):
        return size
    node = logits.producer()
    if node is None or not _is_token_wise(node):
        raise Error("sampling needs logits of the shape [batch, tokens, fixed vocabulary]")
    if ops.PROJECT.matches(node):
        return int(attribute(node, "widths")[logits.index() or 0])
    return _vocabulary(operand(node, 0))


def _of_last_token(editor: Editor, logits: ir.Value, seeds: ir.Value) -> ir.Value:
    """Drops the other tokens as early as it can: mostly, after the last layer's attention."""
    narrowed: dict[ir.Node, None] = {}  # a set, in order
    for node in reversed(editor.graph):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        leaves = any(value.is_graph_output() for value in node.outputs)
        is_needed = readers or logits in node.outputs
        if (
            is_needed
            and not leaves
            and _is_token_wise(node)
            and all(r in narrowed for r in readers)
        ):
            narrowed[node] = None

    @cache
    def last_of(value: ir.Value) -> ir.Value:
        if value.producer() in narrowed:
            value.shape = None
            return value
        return editor.fused(ops.LAST_TOKEN, [value, seeds], [value.dtype])[0]

    for node in narrowed:
        for index, value in enumerate(node.inputs):
            if value is not None and not is_constant(value):
                node.replace_input_with(index, last_of(value))
    return last_of(logits)


def _is_token_wise(node: ir.Node) -> bool:
    if ops.POINTWISE.matches(node) or is_op(node, "Cast"):
        return True
    has_constant_weights = all(value is None or is_constant(value) for value in node.inputs[1:])
    return (ops.PROJECT.matches(node) or ops.NORM.matches(node)) and has_constant_weights


def _moving_inputs(graph: ir.Graph) -> list[ir.Value | None]:
    """What Sample needs to run further steps, if the model has it in the usual types."""
    by_role = {role(value): value for value in graph.inputs if value.dtype == ir.DataType.INT64}
    append = next(filter(ops.APPEND.matches, graph), None)
    past = ops.APPEND.input(append, "past_key") if append else None
    return [*map(by_role.get, ("input_ids", MASK, POSITIONS)), past]
