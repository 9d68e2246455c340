"""kvfuse's own provider inside onnxruntime-migraphx, whose provider takes no custom op."""

from functools import partial

import onnxruntime as ort
import pytest

import kvfuse
from tests.released.test_released import Released
from tests.support.provider.decoders import DECODERS, Conversation
from tests.support.provider.hosted import RELEASED, decode_by_copying, own_session

FP16 = DECODERS["fp16"]


def test_this_is_the_wheel():
    assert ort.__version__ == "1.27.1"
    assert "MIGraphXExecutionProvider" in ort.get_available_providers()


def test_a_decoder_runs_whole_on_kvfuses_provider():
    session = FP16.session("gpu")
    assert (session.get_providers()[0], kvfuse.cpu_nodes(session)) == ("kvfuse", {})
    talk = Conversation(FP16, kvfuse.KVCache(session, 2, 16))
    talk.step(5, real=[5, 3])
    for _ in range(3):
        talk.step(1)
    with pytest.raises(kvfuse.Error, match="256"):
        talk.cache.step([[256], [0]])
    talk.step(2)
    decode_by_copying(FP16, session)


@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_a_file_that_was_written_for_the_rocm_provider(name, tmp_path):
    kvfuse.rewrite(RELEASED / name, tmp_path, provider="rocm")
    for session in (
        kvfuse.session(tmp_path, "gpu"),
        own_session(tmp_path / "model.onnx", False, "gpu"),
    ):
        assert kvfuse.cpu_nodes(session) == {}
        Released(RELEASED / name).check_logits(partial(kvfuse.KVCache, session, capacity=32))
