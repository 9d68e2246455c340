"""A file whose node breaks its op's definition never reaches a kernel."""

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from fixtures.op_graphs import OpGraph
from kvfuse.format import ops

FEED = {
    "query": np.ones((1, 1, 8), np.float32),
    "keys": np.ones((1, 1, 2, 8), np.float32),
    "values": np.ones((1, 1, 2, 8), np.float32),
    "spans": np.int32([[1, 2]]),
}


def saved(folder, retyped, **attributes):
    """Spoilt after the builder has checked it."""
    graph = OpGraph(**{name: array.dtype for name, array in FEED.items()})
    graph.add(
        ops.ATTENTION, list(FEED), {"y": np.float32}, num_heads=1, kv_num_heads=1, head_size=8
    )
    model = graph.model()
    for value in model.graph.inputs:
        value.dtype = ir.DataType.from_numpy(
            np.dtype(retyped.get(value.name, FEED[value.name].dtype))
        )
    ops.attach_functions(model)
    for name, number in attributes.items():
        model.graph[0].attributes[name] = ir.AttrInt64(name, number)
    ir.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize(
    ("retyped", "attributes", "message"),
    [
        ({"values": np.float16}, {}, "value_cache cannot have ONNX type 10"),
        ({"keys": np.int64, "values": np.int64}, {}, "key_cache cannot have ONNX type 7"),
        ({}, {"window": -1}, "window is -1, not from 0 to"),
    ],
)
def test_it_is_refused_by_name(device, tmp_path, capfd, retyped, attributes, message):
    feed = {name: array.astype(retyped.get(name, array.dtype)) for name, array in FEED.items()}
    with pytest.raises(Exception, match=message):
        kvfuse.session(saved(tmp_path, retyped, **attributes), device).run(None, feed)
    assert device == "cpu" or "runs on the CPU" in capfd.readouterr().err
