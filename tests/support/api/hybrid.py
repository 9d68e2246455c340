"""A small decoder with a delta layer, an attention layer and a convolution, in each form of input.

Its oracle is one run of a whole text on the function bodies, which tests/ops holds to float64.
"""

import functools

import numpy as np

from fixtures.checkpoints import write_tokenizer
from fixtures.op_graphs import OpGraph
from kvfuse.format import files, ops
from kvfuse.format.layout import METADATA_KEY
from kvfuse.format.survey import layout_of
from kvfuse.session.opening import stock_session
from tests.support.ops.recurrent import Conv, Delta

VOCABULARY = 112
# How the model learns its lengths: by the mask's width, by its ones, or with no mask.
FORMS = ("width", "ones", "seqlens")

_WIDTH = 32
_HEADS = {"num_heads": 2, "kv_num_heads": 1, "head_size": 16}
_LAYERS = {"0.": Delta("fp32", 1, 2, 16, 16), "2.": Conv("fp32", _WIDTH, 3, is_gated=True)}
_CACHES = {"past.key": "present.key", "past.value": "present.value"}
_STATES = {at + name: shape for at, x in _LAYERS.items() for name, (_, shape) in x.states.items()}


def _step_inputs(form):
    if form == "seqlens":
        return {"seqlens_k": (np.int32, ["batch"]), "total_sequence_length": (np.int32, [])}
    positions = {"position_ids": (np.int64, [3, "batch", "tokens"])} if form == "ones" else {}
    return {"attention_mask": (np.int64, ["batch", "total"])} | positions


class _Hybrid(OpGraph):
    def __init__(self, form):
        inputs = {"input_ids": (np.int64, ["batch", "tokens"]), **_step_inputs(form)}
        inputs |= dict.fromkeys(_CACHES, (np.float32, ["batch", 1, "past", 16]))
        inputs |= {name: (np.float32, ["batch", *shape]) for name, shape in _STATES.items()}
        super().__init__(**{name: dtype for name, (dtype, _) in inputs.items()})
        for name, (_, shape) in inputs.items():
            self.declare(name, *shape)
        self._values["cache"] = self._values["past.key"]
        self._random = np.random.default_rng(0)

        located = [name * (name in inputs) for name in ops.LOCATE.inputs[1:-1]]
        placed = {"_spans": np.int32, "_positions": np.int64, "_occupied": bool}
        self.add(ops.LOCATE, ["input_ids", *located, *_CACHES], placed, mask_counts=form == "ones")
        self._weighted(ops.EMBED, "input_ids", {"_embedded": _WIDTH}, VOCABULARY)
        x = self._recurrent("2.", self._attention(self._recurrent("0.", "_embedded"), form))
        self._project(x, {"logits": VOCABULARY})
        self.declare("logits", "batch", "tokens", VOCABULARY)

    def _weighted(self, op, x, widths, rows, /, **settings):
        weight = self._random.normal(0, 1 if op is ops.EMBED else 0.2, (rows, _WIDTH))
        self.constant(name := f"weight{next(iter(widths))}", weight.astype(np.float32))
        outputs = dict.fromkeys(widths, np.float32)
        self.add(op, [x, name], outputs, in_features=_WIDTH, out_features=rows, **settings)

    def _project(self, x, widths):
        self._weighted(ops.PROJECT, x, widths, sum(widths.values()), widths=tuple(widths.values()))

    def _added(self, x, y):
        self.add(ops.POINTWISE, [x, y], {f"{y}+": np.float32}, formula="Add x0 x1")
        return f"{y}+"

    def _recurrent(self, at, x):
        layer = _LAYERS[at]
        for name, width in layer.inputs.items():
            self._project(x, {f"_{at}{name}": width})
            self._values[at + name] = self._values[f"_{at}{name}"]
        for name, values in layer.weights.items():
            self.constant(at + name, values)
        layer.add(self, at, f"_{at}y")
        return self._added(x, f"_{at}y")

    def _attention(self, x, form):
        self.constant("frequencies", np.geomspace(1, 0.01, 8, dtype=np.float32))
        self.constant("axes", np.arange(8) % 3)
        rest = ["", "", "", "axes"] if form == "ones" else []
        waves = dict.fromkeys(["_cos", "_sin"], np.float32)
        self.add(ops.ROTARY_ANGLES, ["_positions", "frequencies", *rest], waves)
        if not rest:
            del self._graph.initializers["axes"]
        self._project(x, {"_qkv": 2 * _WIDTH})
        stored = dict.fromkeys(["_query", *_CACHES.values()], np.float32)
        appended = ["_qkv", "", "", *_CACHES, "_spans", "_occupied", *waves]
        self.add(ops.APPEND, appended, stored, **_HEADS, rotary_size=16)
        self.add(ops.ATTENTION, [*stored, "_spans"], {"_seen": np.float32}, **_HEADS, scale=0.25)
        return self._added(x, "_seen")


def write(form, folder):
    model = _Hybrid(form).model()
    model.metadata_props[METADATA_KEY] = layout_of(model, 0).to_json()
    files.save(model, folder / "model.onnx")
    write_tokenizer(folder, VOCABULARY)
    return folder


@functools.cache
def oracle(folder):
    """From tokens to their logits, [tokens, vocabulary]."""
    session = stock_session(folder / "model.onnx")

    def logits_of(tokens):
        count = len(tokens)
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, count), np.int64),
            "position_ids": np.tile(np.arange(count), (3, 1, 1)),
            "seqlens_k": np.array([count - 1], np.int32),
            "total_sequence_length": np.array(count, np.int32),
            **dict.fromkeys(_CACHES, np.zeros((1, 1, 0, 16), np.float32)),
            **{name: np.zeros((1, *shape), np.float32) for name, shape in _STATES.items()},
        }
        return session.run(["logits"], {x.name: feed[x.name] for x in session.get_inputs()})[0][0]

    return logits_of
