"""Drawing a batch's tokens on the GPU, beside the same in PyTorch. Both are replayed graphs."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import kvfuse
from fixtures.op_graphs import requests_graph
from kvfuse.cache.binding import Binding
from kvfuse.engine.sampling import BatchSampler, Draw, RequestSampler, SamplingSettings
from kvfuse.format.types import DataType
from kvfuse.session import devices, memory

from . import torch_peer, trace

VOCABULARY, TEXT = 128256, 1024
CASES = {
    "greedy": SamplingSettings(),
    "temperature": SamplingSettings(temperature=0.8),
    "top-p": SamplingSettings(temperature=0.8, top_p=0.9),
    "top-k, top-p": SamplingSettings(temperature=0.8, top_k=40, top_p=0.9),
    "temperature, penalty": SamplingSettings(temperature=0.8, repetition_penalty=1.1),
    "greedy, 20 logprobs": SamplingSettings(logprobs=20),
}
_REPLAYS = 20


def runner(
    session: Any, logits: NDArray[np.float32], texts: NDArray[np.int64], settings: SamplingSettings
) -> Callable[[], object]:
    batch = BatchSampler(session, len(texts), TEXT + 1)
    requests = [
        RequestSampler(settings, text, vocabulary=VOCABULARY, max_tokens=1, end_tokens=())
        for text in texts.tolist()
    ]
    for request in requests:
        batch.admit(request)
    gpu = devices.input_memories(session)["logits"]
    buffer = memory.allocate((len(texts), 1, VOCABULARY), DataType.FLOAT, gpu)
    io = session.io_binding()
    buffer.write(logits[:, None])

    def run() -> object:
        step = batch.step([Draw(request, TEXT) for request in requests])
        buffer.bind_input(io, "logits")
        step.bind(Binding(io))
        session.run_with_iobinding(io)
        return step

    return run


def peer(logits: torch.Tensor, texts: torch.Tensor, settings: SamplingSettings) -> object:
    """As transformers' processors, with the exponential race in place of `multinomial`."""
    logprobs = settings.logprobs and logits.log_softmax(1).topk(settings.logprobs)
    if penalty := settings.repetition_penalty:
        seen = logits.gather(1, texts)
        logits = logits.scatter(1, texts, torch.where(seen < 0, seen * penalty, seen / penalty))
    if not settings.temperature:
        return logits.argmax(1), logprobs
    tokens = None
    if settings.top_p:
        logits, tokens = logits.topk(settings.top_k) if settings.top_k else logits.sort(1, True)
    chances = (logits / settings.temperature).softmax(1)
    if settings.top_p:
        chances = chances * (chances.cumsum(1) - chances < settings.top_p)
    winners = (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True)
    return winners if tokens is None else tokens.gather(1, winners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    torch.zeros(1, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        session = kvfuse.session(requests_graph().save(Path(folder, "model.onnx")), "gpu")
    print(f"{torch.cuda.get_device_name()}\n")
    print("| Settings | Batch | kvfuse, µs | PyTorch, µs | Ratio |\n" + "|---" * 5 + "|")
    random = np.random.default_rng(0)
    for rows in parser.parse_args().batches:
        logits = 3 * random.standard_normal((rows, VOCABULARY), np.float32)
        texts = random.integers(VOCABULARY, size=(rows, TEXT))
        their_inputs = torch.from_numpy(logits).cuda(), torch.from_numpy(texts).cuda()
        for name, settings in CASES.items():
            ours = trace.replay_microseconds(runner(session, logits, texts, settings), _REPLAYS)
            theirs = torch_peer.replay_microseconds(partial(peer, *their_inputs, settings))
            print(f"| {name} | {rows} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
