"""The GPU's merge of a query's slots, once they are split among blocks."""

import numpy as np

from tests.simulator.trace import launching
from tests.support.ops.catalogue import CONCAT
from tests.support.ops.sequences import start


def test_a_query_that_sees_nothing_of_a_long_row_gives_zeros(backend):
    rows = start(CONCAT, backend, [150], 160)
    rows.held[:] = False
    with launching(backend, decode=len(CONCAT.layers)):
        outputs = rows.step(1, real=[[0]])
    for output in outputs:
        np.testing.assert_array_equal(output, 0)
