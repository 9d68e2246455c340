"""DeepSeek-V4.1's draft head, 1 to 8 rows times a bfloat16 matrix, beside PyTorch's product."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

import kvfuse
from fixtures.op_graphs import OpGraph
from kvfuse.format import files, ops
from kvfuse.tools.self_test.graphs import normal

from . import torch_peer, trace

_VOCABULARY, _WIDTH = 129280, 5120
_COPIES, _REPLAYS = 2, 20
_CHECKED_TOKENS = 64


class Head:
    """A seeded matrix, and a session that multiplies by it `_COPIES` times."""

    def __init__(self, device: str, vocabulary: int, width: int) -> None:
        weight = normal(ir.DataType.BFLOAT16, vocabulary, width, spread=width**-0.5)
        self.weight = torch.from_numpy(weight.view(np.uint16)).view(torch.bfloat16)
        graph = OpGraph(**{f"x{copy}": np.float32 for copy in range(_COPIES)})
        graph.constant("weight", weight)
        sizes: dict[str, Any] = {"in_features": width, "out_features": vocabulary}
        for copy in range(_COPIES):
            logits = {f"logits{copy}": np.float32}
            graph.add(ops.PROJECT, [f"x{copy}", "weight"], logits, widths=[vocabulary], **sizes)
        with tempfile.TemporaryDirectory() as folder:
            files.save(graph.model(), Path(folder, "model.onnx"))
            self._session = kvfuse.session(folder, device)

    def runner(self, rows: int) -> Callable[[], object]:
        """A run on fixed buffers, checked against float64."""
        x = np.random.default_rng(rows).standard_normal((1, rows, self.weight.shape[1]), np.float32)
        logits = np.full((_COPIES, 1, rows, len(self.weight)), np.nan, np.float32)
        binding, float32 = self._session.io_binding(), int(ir.DataType.FLOAT)
        for copy, output in enumerate(logits):
            binding.bind_cpu_input(f"x{copy}", x)
            binding.bind_output(
                f"logits{copy}", "cpu", 0, float32, output.shape, output.ctypes.data
            )

        def run() -> object:
            self._session.run_with_iobinding(binding)
            return x, logits  # the binding only borrows them

        run()
        tokens = np.linspace(0, len(self.weight) - 1, _CHECKED_TOKENS).astype(int)
        expected = x @ self.weight[tokens].double().numpy().T
        if not np.abs(logits[..., tokens] - expected).max() < 0.02:
            raise RuntimeError(f"the logits of {rows} rows are wrong")
        return run


def _peer_microseconds(rows: int, weight: torch.Tensor) -> float:
    x = torch.randn(rows, weight.shape[1], device=weight.device, dtype=weight.dtype)
    return torch_peer.replay_microseconds(lambda: [x @ weight.T for _ in range(_COPIES)]) / _COPIES


def main() -> None:
    head = Head("gpu", _VOCABULARY, _WIDTH)
    weight = head.weight.cuda()
    floor = 1e6 * weight.nbytes / torch_peer.read_bandwidth()
    print(f"{torch.cuda.get_device_name()}; the floor is {floor:.0f} µs\n")
    print("| rows | kvfuse, µs | PyTorch, µs | ratio | bandwidth |\n" + "|---" * 5 + "|")
    for rows in range(1, 9):
        ours = trace.replay_microseconds(head.runner(rows), _REPLAYS) / _COPIES
        theirs = _peer_microseconds(rows, weight)
        print(f"| {rows} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {floor / ours:.0%} |")


if __name__ == "__main__":
    main()
