"""Models of independent attention layers that share their lengths. One compile serves them all."""

import onnx_ir as ir

from kvfuse.format import files, ops
from kvfuse.graph_passes import Report
from kvfuse.graph_passes.editor import Editor
from tests.support.graphs import Model

from .layers import HEAD_NORM_EPSILON


class AttentionModel(Model):
    """`lengths` is where they come from: "seqlens_k", the "ones" of the mask, or its "width".

    The first two are GroupQueryAttention; "width" is Concat and Softmax. `extras` names the
    further inputs: position_ids, query_seqlens, and input_ids, which only gives the step's shape.
    """

    def __init__(self, layers, lengths="seqlens_k", extras=("input_ids",)):
        super().__init__()
        self.layers, self.lengths, self.extras = layers, lengths, extras

    def build(self, graph):
        shapes = {
            "input_ids": ("int64", ["batch", "tokens"]),
            "position_ids": ("int64", ["batch", "tokens"]),
            "query_seqlens": ("int32", ["batch"]),
        }
        shared = {name: graph.input(name, *shapes[name]) for name in self.extras}
        if self.lengths == "seqlens_k":
            shared["seqlens_k"] = graph.input("seqlens_k", "int32", ["batch"])
            shared["total"] = graph.input("total_sequence_length", "int32", [])
        else:
            mask = shared["mask"] = graph.input("attention_mask", "int64", ["batch", "total"])
            last = graph.op("Sub", graph.op("ReduceSum", mask, [1], keepdims=0), 1)
            for name, value in (("seqlens_k", last), ("total", _axis(graph, mask, 1))):
                shared[name] = graph.op("Cast", value, to=int(graph.type("int32")))
        for index, layer in enumerate(self.layers):
            self._add_layer(graph, index, layer, shared)

    def amend(self, path):
        if not any(layer.offset for layer in self.layers):
            return path
        model = files.load(path)
        files.open_external_data(path, model)
        editor = Editor(model, Report())
        for op in (ops.APPEND, ops.ATTENTION):
            for node in editor.nodes(op):
                key = node.outputs[1] if op is ops.APPEND else node.inputs[1]
                if (layer := self.layers[int(key.name.split(".")[1])]).offset:
                    offset = editor.initializer("offset", layer.cache_offsets[0])
                    node.resize_inputs(len(op.inputs))
                    node.replace_input_with(op.inputs.index("k_offset"), offset)
        ops.attach_functions(model)
        with ops.variants.numbered(model):
            ir.save(model, amended := path.with_name("amended.onnx"))
        return amended

    def operands(self, graph, index, layer):
        return [
            graph.input(f"{name}.{index}", layer.dtype, ["batch", "tokens", width])
            for name, width in layer.operand_widths.items()
        ]

    def result(self, graph, layer, output):
        return output

    def draw(self, index, layer, shape, sample):
        """The feeds of `operands`, and the Q, K and V that they stand for."""
        qkv = [sample(name, (*shape, w)) for name, w in zip("qkv", layer.widths, strict=True)]
        return {f"{name}.{index}": x for name, x in layer.operands(qkv).items()}, qkv

    def _add_layer(self, graph, index, layer, shared):
        def cache_shape(length):
            return ["batch", layer.kv_heads, length, layer.size]

        operands = self.operands(graph, index, layer)
        pasts = [
            graph.input(f"past.{index}.{kind}", layer.cache_type, cache_shape("past"))
            for kind in ("key", "value")
        ]
        spell = _concat_attention if self.lengths == "width" else _group_query_attention
        output, *presents = spell(graph, index, layer, operands, pasts, shared)
        shape = ["batch", "tokens", layer.heads * layer.size]
        graph.output(self.result(graph, layer, output), f"output.{index}", layer.dtype, shape)
        for kind, present in zip(("key", "value"), presents, strict=True):
            graph.output(present, f"present.{index}.{kind}", layer.cache_type, cache_shape("slots"))


def _axis(graph, value, axis):
    return graph.op("Gather", graph.op("Shape", value), axis)


def constants(graph, arrays, dtype, wanted):
    return [graph.constant(array, dtype) if wanted else None for array in arrays]


def settings_of(layer):
    """The attributes that GroupQueryAttention and PagedAttention share."""
    mode = layer.cache and ("PER_CHANNEL" if layer.scales == "channel" else "PER_TENSOR")
    settings = {
        "num_heads": layer.heads,
        "kv_num_heads": layer.kv_heads,
        "scale": layer.scale,
        "softcap": layer.softcap,
        "local_window_size": layer.window,
        "do_rotary": int(layer.rotary > 0),
        "rotary_interleaved": int(layer.interleaved),
        "qk_norm_epsilon": HEAD_NORM_EPSILON * layer.head_norm,
        "k_quant_type": mode,
        "v_quant_type": mode,
    }
    return {name: value for name, value in settings.items() if value}


def _group_query_attention(graph, index, layer, operands, pasts, shared):
    settings, bias = settings_of(layer), None
    if layer.sinks == "smooth":
        settings["smooth_softmax"] = 1
    if layer.cache:
        settings["kv_cache_bit_width"] = 8
    if layer.bias:
        rows, heads = "batch" if layer.bias[0] else 1, layer.heads if layer.bias[1] else 1
        bias = graph.input(f"bias.{index}", layer.dtype, [rows, heads, "tokens", "total"])
    scales = [scale[None] if scale.ndim == 3 else scale for scale in layer.cache_scales]
    return graph.op(
        "com.microsoft:GroupQueryAttention",
        *[*operands, None, None][:3],
        *pasts,
        shared["seqlens_k"],
        shared["total"],
        *constants(graph, layer.tables, layer.dtype, layer.rotary),
        shared.get("position_ids") if layer.rotary else None,
        bias,
        *constants(graph, [layer.sink_logits], layer.dtype, layer.sinks == "learned"),
        *constants(graph, scales, "fp32", layer.cache),
        *constants(graph, layer.norm_weights, layer.dtype, layer.head_norm),
        shared.get("query_seqlens"),
        outputs=3,
        **settings,
    )


def _concat_attention(graph, index, layer, operands, pasts, shared):
    op, group = graph.op, layer.heads // layer.kv_heads
    q, k, v = (
        op("Transpose", op("Reshape", x, [0, 0, -1, layer.size]), perm=[0, 2, 1, 3])
        for x in operands
    )
    presents = [op("Concat", past, x, axis=2) for past, x in zip(pasts, (k, v), strict=True)]
    repeated = (op("Expand", op("Unsqueeze", x, [2]), [1, 1, group, 1, 1]) for x in presents)
    keys, values = (op("Reshape", x, [0, layer.heads, -1, layer.size]) for x in repeated)

    total = _axis(graph, shared["mask"], 1)
    own = op("Unsqueeze", op("Range", _axis(graph, pasts[0], 2), total, 1), [1])
    distance = op("Sub", own, op("Range", 0, total, 1))
    visible = op("GreaterOrEqual", distance, 0)
    if layer.window:
        visible = op("And", visible, op("Less", distance, layer.window))
    visible = op("And", visible, op("Equal", op("Unsqueeze", shared["mask"], [1, 2]), 1))
    mask = op("Where", visible, *(graph.constant(x, layer.dtype) for x in (0, -60000)))

    scale = graph.constant(layer.scale or layer.size**-0.5, layer.dtype)
    scores = op("Mul", op("MatMul", q, op("Transpose", keys, perm=[0, 1, 3, 2])), scale)
    mixed = op("MatMul", op("Softmax", op("Add", scores, mask), axis=-1), values)
    return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1]), *presents
