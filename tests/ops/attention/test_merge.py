"""The GPU's merge of a query's slots, once they are split among blocks."""

import numpy as np

from tests.simulator.trace import launching
from tests.support.ops.catalogue import CONCAT, EVERYDAY
from tests.support.ops.sequences import start


def test_a_query_that_sees_nothing_of_a_long_row_gives_zeros(backend):
    rows = start(CONCAT, backend, [150], 160)
    rows.held[:] = False
    with launching(backend, decode=len(CONCAT.layers)):
        outputs = rows.step(1, real=[[0]])
    for output in outputs:
        np.testing.assert_array_equal(output, 0)


def test_a_last_round_of_few_jobs_is_split(gpu, pytestconfig):
    """The last row's heads are left over by the simulator's 8 multiprocessors, or by 132."""
    others = 66 if pytestconfig.getoption("--gpu") else 4
    rows = start(EVERYDAY, gpu, [*range(30, 30 + others), 700], 710)
    for _ in range(2):
        rows.step(1)


def test_another_mask_of_the_same_length(gpu):
    """Where kernels overlap, a block's first loads do not wait for the mask."""
    rows = start(CONCAT, gpu, [300], 310)
    for period in (1, 2, 3, 1, 40):
        rows.restart([300])
        rows.held &= np.arange(300) % period == 0
        rows.step(1)
