"""The sparse benchmark's PyTorch code must do the ops' work, or its time means nothing."""

import pytest

from benchmarks.gpu_draft_head import Head
from benchmarks.sparse_cases import Sizes, cases
from tests.simulator.trace import tracing

SMALL = Sizes(2, 4, 16, 24, 8, 4, 16, 5, 2, 16, 100, contexts=(64, 128, 256))
CASES = {case.name: case for case in cases(SMALL)}


@pytest.mark.parametrize("name", CASES)
def test_the_peer_chooses_the_same(name):
    CASES[name].ours("cpu")  # raises if it does not


@pytest.mark.simulator
def test_what_is_timed_is_one_replay_with_every_copy():
    run = CASES["pack"].ours("gpu:0", copies=3)
    run(), run()
    with tracing() as trace:
        run()
    assert trace.kinds().count("graph_launch") == 1
    assert len(trace.details("replayed")) == 3


@pytest.mark.simulator
def test_the_draft_head_is_right_and_one_replay_with_every_copy():
    head = Head("gpu:0", vocabulary=100, width=64)
    for rows in (1, 5):
        run = head.runner(rows)  # raises if the logits are wrong
        run()
        with tracing() as trace:
            run()
        assert trace.kinds().count("graph_launch") == 1
        assert sum(name.startswith("project") for name in trace.details("replayed")) == 2
