"""An oracle that shares no code with kvfuse: an original under stock ORT, one row at a time."""

import functools
import json

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from fixtures.exports import export


@functools.cache
def _session(exporter, family):
    return ort.InferenceSession(export(exporter, family) / "model.onnx")


def feed(session, ids, mask, head_size):
    """The inputs of a first step."""
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    values = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {
        value.name: values[value.name]
        if value.name in values
        else np.zeros((len(ids), int(value.shape[1]), 0, head_size(value)), np.float32)
        for value in session.get_inputs()
    }


def logits_of(tokens, exporter="optimum", family="tiny"):
    """[tokens, vocabulary], all in one step."""
    session, ids = _session(exporter, family), np.array([tokens], np.int64)

    def head_size(past):
        if str(past.shape[3]).isdecimal():
            return int(past.shape[3])
        config = json.loads((export(exporter, family) / "genai_config.json").read_text())
        return config["model"]["decoder"]["head_size"]

    return session.run(["logits"], feed(session, ids, np.ones_like(ids), head_size))[0][0]


def greedy(prompt, count, exporter="optimum", family="tiny"):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(tokens, exporter, family)[-1].argmax()))
    return tokens[len(prompt) :]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def converse(cache, masks, exporter="optimum", family="tiny"):
    """Steps through `masks` with seeded tokens, and holds each row to its own run."""
    random = np.random.default_rng(0)
    tokens, logits = ([[] for _ in range(cache.batch)] for _ in range(2))
    for mask in map(np.array, masks):
        ids = np.where(mask, random.integers(cache.vocabulary, size=mask.shape), -100)
        result = cache.step(ids, None if mask.all() else mask)
        assert result.shape == (*mask.shape, cache.vocabulary)
        assert np.isfinite(result).all()
        for row, real in enumerate(mask == 1):
            tokens[row] += ids[row, real].tolist()
            logits[row] += list(result[row, real])
    assert cache.lengths.tolist() == list(map(len, tokens))
    for row_tokens, row_logits in zip(tokens, logits, strict=True):
        assert_close(np.array(row_logits), logits_of(row_tokens, exporter, family))


def edited(source, destination, edit):
    """Saves a copy of the model in the folder `source`, after `edit(graph)`."""
    model = ir.load(source / "model.onnx")
    edit(model.graph)
    destination.mkdir(exist_ok=True)
    ir.save(model, destination / "model.onnx", external_data="model.onnx.data")
    return destination
