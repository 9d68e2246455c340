"""Sessions and bindings that users make themselves."""

import sys
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from fixtures import seeded
from fixtures.exports import export
from tests.support.api import stock

_SMALL = replace(seeded.SHAPES["tiny"], hidden=32, mlp=32, head_size=8, positions=16)


@pytest.fixture(scope="module")
def six_variants(tmp_path_factory):
    def vary_the_scale(graph):
        layers = (node for node in graph if node.op_type == "GroupQueryAttention")
        for index, node in enumerate(layers, 1):
            node.attributes["scale"] = ir.AttrFloat32("scale", 0.2 / index)

    folder = tmp_path_factory.mktemp("variants")
    original = seeded.write_llama(folder / "seeded", replace(seeded.SHAPES["tiny"], layers=6))
    kvfuse.rewrite(stock.edited(original.parent, folder / "in", vary_the_scale), folder / "out")
    return folder


def _own_session(path, options):
    options.register_custom_ops_library(kvfuse.library_path())
    return ort.InferenceSession(path / "model.onnx", options)


def test_every_variant_of_an_op_has_its_own_name(six_variants):
    """Old runtimes tell functions apart by name alone."""
    functions = ir.load(six_variants / "out/model.onnx").functions.values()
    assert len({function.name for function in functions}) == len(functions)
    assert kvfuse.verify(six_variants / "in", six_variants / "out", "cpu").passed


@pytest.mark.parametrize("is_own", [False, True])
def test_every_variant_of_an_op_has_a_kernel(six_variants, tmp_path, is_own):
    options, model = ort.SessionOptions(), six_variants / "out"
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    _own_session(model, options) if is_own else kvfuse.session(model, "cpu", options)
    kept = {node.op_type for node in ir.load(tmp_path / "run.onnx").graph}
    assert {"Attention", *(f"Attention_{number}" for number in range(2, 7))} <= kept


def test_a_variant_past_the_registered_ones_is_an_error(six_variants):
    options = ort.SessionOptions()
    options.add_session_config_entry("kvfuse.variants", "4")
    with pytest.raises(Exception, match=r"more variants.*kvfuse\.variants"):
        _own_session(six_variants / "out", options)


def test_a_model_whose_value_info_was_stripped_gives_the_same_logits(six_variants, tmp_path):
    def strip(graph):
        for value in (value for node in graph for value in node.outputs):
            if not value.is_graph_output():
                value.type = value.shape = None

    folders = six_variants / "out", stock.edited(six_variants / "out", tmp_path, strip)
    caches = (kvfuse.KVCache(kvfuse.session(folder, "cpu"), capacity=4) for folder in folders)
    np.testing.assert_array_equal(*(cache.step(np.array([[1, 2, 3]])) for cache in caches))


class _HostCache:
    """Decodes one token a run, with caches in host memory."""

    def __init__(self, session):
        self.session, self.tokens = session, []
        self.pasts = [value.name for value in session.get_inputs() if "past" in value.name]

    def buffers(self):
        zeros = (np.zeros((1, 2, 8, 32), np.float32) for _ in self.pasts)
        return list(map(ort.OrtValue.ortvalue_from_numpy, zeros))

    def bind(self, binding, pasts, presents):
        for name, past, present in zip(self.pasts, pasts, presents, strict=True):
            binding.bind_ortvalue_input(name, past)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), present)
        return binding

    def step(self, binding, token):
        tokens = [*self.tokens, token]
        binding.bind_cpu_input("input_ids", np.array([[token]]))
        binding.bind_cpu_input("attention_mask", np.ones((1, len(tokens)), np.int64))
        logits = np.empty((1, 1, self.session.get_outputs()[0].shape[2]), np.float32)
        binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        self.session.run_with_iobinding(binding)
        stock.assert_close(logits[0, 0], stock.logits_of(tokens, "genai-fp32")[-1])
        self.tokens = tokens


def test_a_host_buffer_bound_once_as_past_and_present_is_refused_on_a_gpu(opened, gpu):
    cache = _HostCache(opened("genai-fp32", gpu))
    buffers = cache.buffers()
    binding = cache.bind(cache.session.io_binding(), buffers, buffers)
    cache.step(binding, 5)
    with pytest.raises(RuntimeError, match="host memory is bound as both"):
        cache.step(binding, 9)
    for token in (9, 14, 3):
        cache.step(cache.bind(binding, buffers, buffers), token)


def test_two_host_buffers_that_take_turns_are_refused_too(opened, gpu):
    cache = _HostCache(opened("genai-fp32", gpu))
    one, other = cache.buffers(), cache.buffers()
    there, back = (cache.bind(cache.session.io_binding(), *p) for p in ((one, other), (other, one)))
    cache.step(there, 5)
    with pytest.raises(RuntimeError, match="host memory is bound as both"):
        cache.step(back, 9)


def test_a_past_that_no_run_overwrites_may_stay_bound(opened, gpu):
    cache = _HostCache(opened("genai-fp32", gpu))
    pasts, presents = cache.buffers(), cache.buffers()
    binding = cache.bind(cache.session.io_binding(), pasts, presents)
    for token in (5, 9, 14):
        cache.tokens = []
        cache.step(binding, token)


@pytest.mark.parametrize(
    ("exporter", "family"), [("optimum", "tiny"), ("dynamo18", "tiny"), ("optimum", "gpt2")]
)
@pytest.mark.parametrize("backend", ["bodies", "cpu", "gpu:0"])
def test_one_row_of_position_ids_serves_a_batch(rewritten, opened, exporter, family, backend):
    original = ort.InferenceSession(export(exporter, family) / "model.onnx")
    ids = np.random.default_rng(0).integers(100, size=(3, 5))
    feed = stock.feed(original, ids, np.ones_like(ids), lambda past: int(past.shape[3]))
    feed["position_ids"] = np.array([[2, 3, 5, 7, 11]])
    if backend == "bodies":
        session = ort.InferenceSession(rewritten(exporter, family) / "model.onnx")
    else:
        session = opened(exporter, backend, family)
    stock.assert_close(session.run(["logits"], feed)[0], original.run(["logits"], feed)[0])


def _calls_to_open(path):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        kvfuse.KVCache(kvfuse.session(path, "cpu"), capacity=1)
    finally:
        sys.setprofile(None)
    return calls


def test_the_work_of_opening_grows_no_faster_than_the_layers(tmp_path):
    calls, body_nodes = {}, {}
    for layers in (4, 8, 40):
        source = seeded.write_llama(tmp_path / f"in{layers}", replace(_SMALL, layers=layers))
        kvfuse.rewrite(source, path := tmp_path / f"out{layers}" / "model.onnx")
        kvfuse.session(path, "cpu")
        calls[layers] = _calls_to_open(path)
        body_nodes[layers] = sum(map(len, ir.load(path).functions.values()))
    assert calls[40] - calls[4] <= 1.05 * 9 * (calls[8] - calls[4])
    assert body_nodes[40] - body_nodes[4] == 2 * 36  # one for each cache
