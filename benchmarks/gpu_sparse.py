"""The sparse ops on the GPU, beside PyTorch doing the same in a CUDA graph. L2 is warm for both."""

import torch

from . import torch_peer, trace
from .sparse_cases import Case, Sizes, cases

_COPIES, _REPLAYS = 8, 20


def microseconds(case: Case) -> tuple[float, float]:
    peer = case.theirs("cuda")
    ours = trace.replay_microseconds(case.ours("gpu", _COPIES), _REPLAYS)
    theirs = torch_peer.replay_microseconds(lambda: [peer() for _ in range(_COPIES)])
    return ours / _COPIES, theirs / _COPIES


def main() -> None:
    sizes, bandwidth = Sizes(), torch_peer.read_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {sizes.rows} rows\n")
    print("| | kvfuse, µs | PyTorch, µs | ratio |\n|---|---|---|---|")
    for case in cases(sizes):
        ours, theirs = microseconds(case)
        print(f"| {case.name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |")
        if (projection := case.feed.get("projection")) is not None:
            share = 1e6 * sizes.draft_tokens * projection.nbytes / ours / bandwidth
            print(f"\nA Markov step reads its projection at {share:.0%} of measured bandwidth.")


if __name__ == "__main__":
    main()
