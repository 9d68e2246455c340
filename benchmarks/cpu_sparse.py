"""The sparse ops' CPU kernels beside their function bodies, and SelectTop beside ORT's TopK.

One thread, in CPU time. The two take turns, and each one's shortest time counts.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import kvfuse
from kvfuse.session.opening import stock_session

from .sparse_cases import Sizes, cases

_TURNS = 7
_TOP_K = [(1, 1024), (50, 1024), (1024, 1024), (1, 131072), (50, 131072), (512, 131072)]


def _one_thread() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def _row(name: str, *runs: Callable[[], object]) -> None:
    def microseconds(run: Callable[[], object]) -> float:
        start = time.thread_time()
        run()
        return 1e6 * (time.thread_time() - start)

    ours, other = np.min([[microseconds(run) for run in runs] for _ in range(_TURNS)], axis=0)
    print(f"| {name} | {ours:.0f} | {other:.0f} | {other / ours:.1f} |")


def top_k_runs(k: int, scores: np.ndarray) -> list[Callable[[], object]]:
    """The rewritten model, and the original."""
    x = ir.val("x", ir.DataType.from_numpy(scores.dtype), scores.shape)
    count = ir.val("k", const_value=ir.tensor(np.array([k])))
    outputs = [ir.val("values", x.dtype), ir.val("indices", ir.DataType.INT64)]
    nodes = [ir.node("TopK", [x, count], outputs=outputs)]
    graph = ir.Graph([x], outputs, nodes=nodes, initializers=[count], opset_imports={"": 21})
    with tempfile.TemporaryDirectory() as folder:
        original, rewritten = Path(folder, "original.onnx"), Path(folder, "rewritten.onnx")
        ir.save(ir.Model(graph, ir_version=10), original)
        kvfuse.rewrite(original, rewritten)
        ours = kvfuse.session(rewritten, "cpu", _one_thread())
        sessions = ours, stock_session(original, _one_thread())
    return [partial(session.run, None, {"x": scores}) for session in sessions]


def main() -> None:
    print("| | kernel, µs | body, µs | ratio |\n|---|---|---|---|")
    for case in cases(Sizes()):
        _row(case.name, *(case.ours(name, options=_one_thread()) for name in ("cpu", "bodies")))
    print("\n| 6 rows | rewritten, µs | TopK, µs | ratio |\n|---|---|---|---|")
    for k, width in _TOP_K:
        scores = np.random.default_rng(0).standard_normal((6, width), np.float32)
        _row(f"top-{k} of {width}", *top_k_runs(k, scores))


if __name__ == "__main__":
    main()
