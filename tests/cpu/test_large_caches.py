"""A step at the end of a cache of more than 2^31 elements equals the same step in a small one."""

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.attention_feeds import heads, paged, random_feed
from fixtures.attention_layer import fused, run
from tests.support import graphs
from tests.support.buffers import gpu_of

CACHES = ("past_key", "past_value")
SETTINGS = heads(3, 3, 256, window=100)


def feeds(layout, tokens):
    """The small one, the large one, and where its caches hold the small one's.

    The rest is never touched, so it takes no memory on the host.
    """
    small = random_feed(SETTINGS, [130], tokens, 160, cache=np.int8)
    added = 2**31 // (3 * 256) + 1
    if layout == "paged":
        small, added = paged(small, [tokens], 16), added // 16 + 1
        large, end = {**small, "pages": small["pages"] + added}, np.s_[added:]
    else:
        large = small | {n: small[n] + added for n in ("seqlens_k", "total_sequence_length")}
        end = np.s_[:, :, added:]
    for name in CACHES:
        growth = [added, 0, 0, 0] if layout == "paged" else [0, 0, added, 0]
        large[name] = np.zeros(np.add(small[name].shape, growth), np.int8)
        large[name][end] = small[name]
        assert large[name].size > 2**31
    return small, large, end


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_more_than_two_to_the_31_elements_on_the_cpu(layout, tokens):
    small, large, end = feeds(layout, tokens)
    expected, actual = (
        run(fused(feed, SETTINGS), feed, "best", [small["query"]], in_place=True)
        for feed in (small, large)
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    for present, wanted in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(present[end], wanted)


@pytest.mark.parametrize(("layout", "tokens"), [("dense", 1), ("paged", 30)])
def test_more_than_two_to_the_31_elements_on_a_gpu(layout, tokens, tmp_path):
    """The output depends on the new tokens, so it shows whether they reached their slots."""
    small, large, _ = feeds(layout, tokens)
    (tmp_path / "model.onnx").write_bytes(fused(small, SETTINGS))
    session = graphs.open_session(tmp_path / "model.onnx", "gpu:0")
    assert not kvfuse.cpu_nodes(session)
    binding = session.io_binding()
    binding.bind_output("output", "cpu")
    for name in CACHES:
        cache = ort.OrtValue.ortvalue_from_shape_and_type(
            large[name].shape, np.int8, *gpu_of(session)
        )
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(large.pop(name))], [cache])
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(name.replace("past", "present"), cache)
    for name, array in large.items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    expected = run(fused(small, SETTINGS), small, "best", [small["query"]], in_place=True)
    graphs.assert_close(binding.get_outputs()[0].numpy(), expected[0], 4e-3)
