"""SampleRequests alone in a model, and its race in float64."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from fixtures.op_graphs import requests_graph
from kvfuse.cache.binding import Binding
from kvfuse.engine.sampling import BatchSampler, Draw, RequestSampler, SamplingSettings
from kvfuse.engine.settings.generation_settings import NO_SETTINGS
from tests.support.graphs import open_session

_PRIME = 2**31 - 1
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def saved(dtype=np.float32):
    return requests_graph(dtype).save(Path(_FOLDER.name, f"{np.dtype(dtype)}.onnx"))


@functools.cache
def opened(backend, dtype=np.float32):
    return open_session(saved(dtype), backend)


def request(vocabulary, prompt=(1, 2), answer=(), model=NO_SETTINGS, grammars=None, **settings):
    made = RequestSampler(
        SamplingSettings(**settings),
        prompt,
        vocabulary=vocabulary,
        max_tokens=99,
        end_tokens={0},
        model_settings=model,
        grammars=grammars,
    )
    for token in answer:
        made.accept(int(token))
    return made


class Batch:
    """Its texts start out full of a token that no test uses."""

    def __init__(self, backend, requests, longest=64, dtype=np.float32):
        self.session, self.requests, self.dtype = opened(backend, dtype), requests, dtype
        self.sampler = BatchSampler(self.session, len(requests), longest)
        self.sampler.step([None]).texts.write(np.int32(3))
        for each in requests:
            self.sampler.admit(each)

    def run(self, logits, wanted=None):
        return self.finish(self.prepare(wanted), logits)

    def prepare(self, wanted=None):
        return self.sampler.step(wanted or [Draw(each, len(each.tokens)) for each in self.requests])

    def finish(self, step, logits):
        io, logits = self.session.io_binding(), np.array(logits, self.dtype)[:, None]
        step.tokens[:], step.table[:] = -7, np.nan
        io.bind_cpu_input("logits", logits)
        step.bind(Binding(io))
        self.session.run_with_iobinding(io)
        return step


def winners(scores, seeds):
    """Of each row's race in float64, and whether rounding could make it another."""
    x = (np.arange(scores.shape[1]) + seeds) % _PRIME
    for _ in range(3):
        x = (x * x + seeds) % _PRIME
    raced = scores - np.log(-np.log(((x >> 8) + 0.5) * 2.0**-23))
    second, first = np.sort(raced)[:, -2:].T
    return raced.argmax(axis=1), first - second < 1e-4
