"""A whole seeded decoder's speed, against the rate at which the GPU copies its memory."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...format import ops
from ...format.errors import Error
from ...session import devices, opening, runtime
from . import checks, running
from .graphs import Array, Case, Graph, Sizes, normal

# Llama 3.2 1B's layers, with a short vocabulary.
SIZES = Sizes(width=2048, head_size=64, context=1024, vocabulary=1 << 14)
LAYERS = 16
_FP16, _INT64 = ir.DataType.FLOAT16, ir.DataType.INT64


@dataclass(frozen=True)
class DecoderSpeed:
    gigabytes: float  # that a token reads
    milliseconds: dict[str, float]  # of a token, by the option graphs
    copy_gigabytes_per_second: float

    def __str__(self) -> str:
        lines = [
            f"{LAYERS} fp16 layers of width {SIZES.width}, at a context of {SIZES.context}: "
            f"a token reads {self.gigabytes:.2f} GB."
        ]
        for graphs, milliseconds in self.milliseconds.items():
            rate = self.gigabytes / milliseconds * 1e3
            lines.append(
                f"graphs={graphs}: {1e3 / milliseconds:.1f} tokens/s, {rate:.1f} GB/s, "
                f"{rate / self.copy_gigabytes_per_second:.0%} of the GPU's copy rate of "
                f"{self.copy_gigabytes_per_second:.1f} GB/s"
            )
        return "\n".join(lines)


def time_decoder(gpu: devices.Device) -> DecoderSpeed:
    """Its sessions open as a user's do, with the known-answer check."""
    graph, milliseconds = Graph(_build, copies=1), {}
    caches: dict[str, Array] = {
        f"past_{kind}{layer}": normal(_FP16, 1, SIZES.kv_heads, SIZES.context, SIZES.head_size)
        for layer in range(LAYERS)
        for kind in ("key", "value")
    }
    feed = caches | {"ids": np.array([[7]]), "mask": np.ones((1, SIZES.context), np.int64)}
    outputs = {name.replace("past_", "present_"): cache for name, cache in caches.items()}
    outputs["logits"] = np.zeros((1, 1, SIZES.vocabulary), np.float16)
    with tempfile.TemporaryDirectory(prefix="kvfuse-") as folder:
        path = graph.save(Path(folder))
        for graphs in ("auto", "off"):
            options = runtime.onnxruntime().SessionOptions()
            options.add_session_config_entry("ep.kvfuse.graphs", graphs)
            session = opening.session(path, gpu.id, options)
            trial = running.Trial(session, gpu, graph, Case("1 token", feed), outputs)
            trial.refill()
            trial.run(), trial.run()  # the second is captured
            milliseconds[graphs] = running.shortest(trial.run) * 1e3
            if not np.isfinite(trial.read("logits")).all():
                raise Error(f"with graphs={graphs}, the seeded decoder's logits are not finite")
            gigabytes = trial.bytes / 1e9
            del session, trial
    return DecoderSpeed(gigabytes, milliseconds, running.copy_rate(gpu))


def _build(graph: Graph) -> None:
    ids, mask = graph.input("ids", _INT64, 2), graph.input("mask", _INT64, 2)
    pasts = [
        [graph.input(f"past_{kind}{layer}", _FP16, 4) for kind in ("key", "value")]
        for layer in range(LAYERS)
    ]
    types = [ir.DataType.INT32, _INT64, ir.DataType.BOOL]
    spans, positions, occupied = graph.node(ops.LOCATE, types, ids, mask, caches=pasts[0][0])
    angles, heads = checks.angles_of(graph, SIZES, positions), SIZES.head_settings
    gain = checks.rms_norm(graph, "gain", _FP16, SIZES.width)

    def project(name: str, x: ir.Value, depth: int, *widths: int) -> list[ir.Value]:
        weights = checks.weights_of(graph, name, _FP16, depth, sum(widths))
        weights |= {} if name.startswith(("out", "down")) else gain
        return list(graph.node(ops.PROJECT, [_FP16] * len(widths), x, widths=widths, **weights))

    def pointwise(formula: str, *operands: ir.Value) -> ir.Value:
        return graph.node(ops.POINTWISE, [_FP16], *operands, formula=formula, to=_FP16)[0]

    width, hidden = SIZES.width, 4 * SIZES.width
    table = checks.weights_of(graph, "table", _FP16, width, SIZES.vocabulary)
    (x,) = graph.node(ops.EMBED, [_FP16], ids, to=_FP16, **table)
    for layer, past in enumerate(pasts):
        qkv = project(f"qkv{layer}", x, width, *SIZES.qkv_widths)
        operands = *qkv, *past, spans, occupied, *angles
        stored = graph.node(
            ops.APPEND, [_FP16] * 3, *operands, rotary_size=SIZES.head_size, **heads
        )
        (mixed,) = graph.node(
            ops.ATTENTION, [_FP16], *stored, spans, scale=SIZES.head_size**-0.5, **heads
        )
        x = pointwise("Add x0 x1", x, *project(f"out{layer}", mixed, SIZES.qkv_widths[0], width))
        gated = pointwise(checks.GATE, *project(f"gate{layer}", x, width, hidden, hidden))
        x = pointwise("Add x0 x1", x, *project(f"down{layer}", gated, hidden, width))
        graph.output(**{f"present_key{layer}": stored[1], f"present_value{layer}": stored[2]})
    widths = (SIZES.vocabulary,)
    graph.output(logits=graph.node(ops.PROJECT, [_FP16], x, widths=widths, **table, **gain)[0])
