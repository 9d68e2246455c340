"""Models that released versions wrote still open, and give their originals' logits."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from tokenizers import Tokenizer

import kvfuse
from fixtures.families import LONGROPE_SWITCH
from kvfuse.cache.copying import CopyingCache
from kvfuse.format.layout import read_layout
from tests.api.conftest import command, store_root  # noqa: F401

from .write import PROMPT

TOLERANCES = {
    "float32": 1e-4,
    "bf16": 2e-2,
    "fp8": 0.1,
    "fp8-unscaled": 0.1,
    "int4": 1e-2,
    "longrope": 1e-4,
}
FOLDERS = sorted(file.parent for file in Path(__file__).parent.glob("*/*/expected.npz"))
FIRST = len(PROMPT)  # tokens


class Released:
    def __init__(self, folder):
        self.folder = folder
        with np.load(folder / "expected.npz") as expected:
            self.tokens, self.logits = expected["tokens"][None], expected["logits"]
        self.slack = TOLERANCES[folder.name] * np.abs(self.logits).max()

    def check_logits(self, new_cache):
        """A prompt and single steps; then, afresh, a prompt past LongRoPE's switch and the rest."""
        for first, end in ((FIRST, LONGROPE_SWITCH), (LONGROPE_SWITCH + 1, len(self.logits))):
            cache, steps = new_cache(), np.hsplit(self.tokens[:, :end], range(first, end))
            logits = [cache.step(ids)[0, -1].astype(np.float32) for ids in steps]
            expected = self.logits[first - 1 : end]
            np.testing.assert_allclose(logits, expected, rtol=0, atol=self.slack)

    def check_choice(self, token, length):
        """Rounding may settle a near tie either way."""
        logits = self.logits[length - 1]
        assert logits[token] >= logits.max() - self.slack


@pytest.fixture(params=FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def released(request):
    return Released(request.param)


@pytest.fixture(params=["cpu", "gpu:0"], ids=["cpu", "gpu"])
def place(request):
    """A file's format does not depend on the wave size, so one GPU is enough."""
    return request.param


def test_none_is_missing():
    assert {f.name for f in FOLDERS if f.parent.name == "11f114e"} == set(TOLERANCES)


def test_stock_onnxruntime_runs_it(released):
    session = ort.InferenceSession(released.folder / "model.onnx")
    layout = read_layout(session.get_modelmeta().custom_metadata_map)
    released.check_logits(lambda: CopyingCache(session, layout))


def test_it_steps_in_place(released, place):
    session = kvfuse.session(released.folder, place)
    assert place == "cpu" or kvfuse.cpu_nodes(session) == {}
    released.check_logits(lambda: kvfuse.KVCache(session, capacity=32))


def test_it_samples(released, place):
    cache = kvfuse.KVCache(kvfuse.session(released.folder, place, samples=True), capacity=32)
    steps = np.hsplit(released.tokens, range(FIRST, released.tokens.size))
    for length, ids in enumerate(steps, FIRST):
        released.check_choice(cache.sample(ids).item(), length)


def test_it_generates_the_originals_text(released, command):  # noqa: F811
    tokenizer = Tokenizer.from_file(str(released.folder / "tokenizer.json"))
    text = tokenizer.decode(released.tokens[0, FIRST : FIRST + 2].tolist())
    options = "--raw", "--max-tokens=2", "--device=cpu"
    assert command("generate", released.folder, PROMPT, *options)[:2] == (0, text + "\n")


def test_inspect_finds_it_whole(released):
    found = kvfuse.inspect(released.folder)
    assert (found.is_rewritten, found.fused_layers, len(found.layers)) == (True, 2, 2)
    assert (found.declined, found.cpu_nodes) == ([], [])


def test_it_can_be_rewritten_again(released, tmp_path):
    report = kvfuse.rewrite(released.folder, tmp_path)
    assert (report.fused_layers, report.declined) == (2, [])
    session = kvfuse.session(tmp_path, "cpu")
    released.check_logits(lambda: kvfuse.KVCache(session, capacity=32))
    stock = ort.InferenceSession(tmp_path / "model.onnx")
    layout = read_layout(stock.get_modelmeta().custom_metadata_map)
    released.check_logits(lambda: CopyingCache(stock, layout))
