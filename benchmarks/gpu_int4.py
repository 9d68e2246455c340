"""One row times a 14336 by 4096 int4 matrix in blocks of 32, beside PyTorch's int4 kernel."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

import kvfuse
from kvfuse.format import ops
from kvfuse.format.nodes import make_node

from . import torch_peer, trace

_OUT, _IN, _BLOCK = 14336, 4096, 32
_MATRICES = 12  # enough to keep L2 cold


def time_ours() -> float:
    random = np.random.default_rng(0)
    x = ir.val("x", ir.DataType.FLOAT16, [1, 1, _IN])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 21})
    sizes = {"in_features": _IN, "out_features": _OUT, "bits": 4, "block_size": _BLOCK}
    for index in range(_MATRICES):
        codes = random.integers(256, size=(_OUT, _IN // _BLOCK, _BLOCK // 2), dtype=np.uint8)
        scales = random.uniform(0.001, 0.004, codes.shape[:2]).astype(np.float16)
        inputs = {"x": x}
        for name, array in (("weight", codes), ("scales", scales)):
            tensor = ir.tensor(array)
            inputs[name] = ir.val(f"{name}{index}", tensor.dtype, array.shape, const_value=tensor)
            graph.register_initializer(inputs[name])
        graph.outputs.append(y := ir.val(f"y{index}", ir.DataType.FLOAT16))
        graph.append(make_node(ops.PROJECT, inputs, [y], widths=(_OUT,), **sizes))
    model = ir.Model(graph, ir_version=10)
    ops.attach_functions(model)
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, Path(folder, "model.onnx"), external_data="data")
        session = kvfuse.session(folder, "gpu")

    feed = {"x": random.standard_normal((1, 1, _IN)).astype(np.float16)}
    weights = (np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, -1) - 8.0) * scales[
        ..., None
    ]
    expected = weights.reshape(_OUT, _IN) @ feed["x"].ravel()
    actual = session.run(None, feed)[-1].ravel()
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return trace.replay_microseconds(lambda: session.run_with_iobinding(binding), 20) / _MATRICES


def time_peer() -> float:
    x = torch.randn(1, _IN, device="cuda", dtype=torch.bfloat16)
    matrices = [
        (
            torch._convert_weight_to_int4pack(
                torch.randint(256, (_OUT, _IN // 2), device="cuda", dtype=torch.uint8), 8
            ),
            torch.rand(_IN // _BLOCK, _OUT, 2, device="cuda", dtype=torch.bfloat16),
        )
        for _ in range(_MATRICES)
    ]

    def run() -> object:
        return [torch._weight_int4pack_mm(x, codes, _BLOCK, scales) for codes, scales in matrices]

    return torch_peer.replay_microseconds(run) / _MATRICES


if __name__ == "__main__":
    peer, ours = time_peer(), time_ours()
    print(
        f"{torch.cuda.get_device_name()}: {ours:.1f} µs, PyTorch {peer:.1f} µs, {peer / ours:.2f}x"
    )
