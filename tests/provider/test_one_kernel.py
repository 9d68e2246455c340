"""No head shape, feature or cache type decodes on another attention kernel than plain fp16."""

import pytest

from tests.simulator.trace import tracing
from tests.support.ops.catalogue import BARE, FEATURES, HEAD_SHAPES, PAGED, QUANTISED
from tests.support.ops.paged import PagedSequences
from tests.support.ops.sequences import start

pytestmark = pytest.mark.simulator

MODELS = {"heads": HEAD_SHAPES, "features": FEATURES, "quantised": QUANTISED, "paged": PAGED}


def decode_kernels(model):
    """The function behind each launch, but for those that the layers share."""
    if model is PAGED:
        rows, tokens = PagedSequences(model, "gpu:0", [40], 16, 4), [1]
    else:
        rows, tokens = start(model, "gpu:0", [40], 64), 1
    with tracing() as trace:
        rows.step(tokens)
    functions = (name.rpartition("_")[0] for name in trace.details("launch", "replayed"))
    return sorted(name for name in functions if not name.startswith(("locate", "rotary")))


@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
def test_every_layer_launches_what_a_plain_one_does(model):
    assert decode_kernels(model) == sorted(decode_kernels(BARE) * len(model.layers))
