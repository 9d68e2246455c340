"""`kvfuse serve` over HTTP on loopback, beside `KVCache.sample` at the same batch."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

import kvfuse

_RUN = 32  # steps in one call of KVCache.sample, as in gpu_decode.py
_WORD = " w"  # each token's text starts so, and the client counts them by it
_random = np.random.default_rng(0)


@dataclass
class Stream:
    """When its request was sent, and when each of its tokens came."""

    sent: float
    times: list[float]
    cached_tokens: int


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    words = {f"{_WORD}{index}": index for index in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, f"{_WORD}0"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


@contextmanager
def serving(model: Path, vocabulary: int, *options: str) -> Iterator[int]:
    """Yields the port of the command, which runs in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), vocabulary)
        command = [sys.executable, "-m", "kvfuse", "serve", str(model), "--port=0", *options]
        command.append(f"--tokenizer={folder}")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            assert server.stderr
            try:
                for line in server.stderr:
                    print(line, end="", file=sys.stderr)
                    if port := re.search(r":(\d+)/v1$", line):
                        yield int(port[1])
                        return
                raise RuntimeError("the server did not start")
            finally:
                server.terminate()
                print(server.stderr.read(), end="", file=sys.stderr)


async def complete(port: int, prompt: list[int], tokens: int) -> Stream:
    """A client that costs little, so that it is the server that is timed."""
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    stream, other_lines = Stream(time.perf_counter(), [], 0), []
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write((head + body).encode())
    async for line in reader:
        if not line.startswith(b"data: {") or "error" in (chunk := json.loads(line[6:])):
            other_lines.append(line)
        elif chunk["usage"]:
            stream.cached_tokens = chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
        else:
            stream.times += [time.perf_counter()] * chunk["choices"][0]["text"].count(_WORD)
    writer.close()
    if len(stream.times) != tokens:
        raise RuntimeError(f"{len(stream.times)} tokens came, and {b''.join(other_lines)[-999:]!r}")
    return stream


def over_http(port: int, prompts: list[list[int]], tokens: int) -> list[Stream]:
    async def together() -> list[Stream]:
        return await asyncio.gather(*(complete(port, prompt, tokens) for prompt in prompts))

    return asyncio.run(together())


def rates_of(streams: list[Stream]) -> tuple[float, float]:
    """Tokens a second: from the time when every stream has begun, and over all."""
    times = np.array([stream.times for stream in streams])
    begun, end = times[:, 0].max(), times.max()
    whole = end - min(stream.sent for stream in streams)
    return (times > begun).sum() / (end - begun), times.size / whole


def rates_in_process(
    cache: kvfuse.KVCache, prompts: list[list[int]], tokens: int
) -> tuple[float, float]:
    """The same two, for the same work."""
    cache.reset()
    ids, start = np.array(prompts), time.perf_counter()
    drawn = cache.sample(ids)
    begun = time.perf_counter()
    for done in range(1, tokens, _RUN):
        drawn = cache.sample(drawn[:, -1:], min(_RUN, tokens - done))
    end = time.perf_counter()
    return len(ids) * (tokens - 1) / (end - begun), len(ids) * tokens / (end - start)


def milliseconds(seconds: list[float]) -> str:
    return "{:.1f}, {:.1f}".format(*1e3 * np.percentile(seconds, [50, 99]))


def compare(port: int, cache: kvfuse.KVCache, args: argparse.Namespace) -> list[str]:
    """A row of the table. The two take turns, each time with new prompts."""
    ours, theirs, streams = [], [], []
    for _ in range(args.repeats):
        prompts = _random.integers(cache.vocabulary, size=(cache.batch, args.prompt)).tolist()
        theirs.append(rates_in_process(cache, prompts, args.tokens))
        streams += (turn := over_http(port, prompts, args.tokens))
        ours.append(rates_of(turn))
    (rate, whole), (peer, whole_peer) = np.median(ours, axis=0), np.median(theirs, axis=0)
    return [
        *(str(cache.batch), f"{rate:.0f}", f"{peer:.0f}", f"{rate / peer:.1%}"),
        f"{whole / whole_peer:.1%}",
        milliseconds([stream.times[0] - stream.sent for stream in streams]),
        milliseconds([(s.times[-1] - s.times[0]) / (args.tokens - 1) for s in streams]),
        milliseconds([gap for s in streams for gap in np.diff(s.times) if gap]),
    ]


def cached_prefix(port: int, vocabulary: int, args: argparse.Namespace) -> str:
    """Each prompt is the prefix and then 16 tokens of its own."""
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(args.repeats):
        prefix = _random.integers(vocabulary, size=args.prefix).tolist()
        for is_cached in (False, True):
            prompt = prefix + _random.integers(vocabulary, size=16).tolist()
            (stream,) = over_http(port, [prompt], 1)
            assert (stream.cached_tokens >= args.prefix) == is_cached, stream.cached_tokens
            seconds[is_cached].append(stream.times[0] - stream.sent)
    cold, warm = (1e3 * statistics.median(each) for each in seconds)
    return (
        f"First token after a prefix of {args.prefix}: {cold:.1f} ms, "
        f"and {warm:.1f} ms when it is cached: {cold / warm:.1f} times sooner"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a fused model, in place of Llama-8B in int4")
    parser.add_argument("--folder", type=Path, help="keeps the seeded model for later runs")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--prefix", type=int, default=4096)
    parser.add_argument("--cache-tokens", type=int, help="a smaller pool than the server's default")
    parser.add_argument("--repeats", type=int, default=5)
    return parser.parse_args()


def seeded_model(folder: Path) -> Path:
    from .gpu_decode import CASES, prepare  # it imports torch

    return prepare(CASES["8b-int4"], folder)


def measure(model: Path, args: argparse.Namespace) -> None:
    session, length = kvfuse.session(model, args.device, samples=True), args.prompt + args.tokens
    caches = [kvfuse.KVCache(session, streams, length) for streams in args.streams]
    vocabulary, rows = caches[0].vocabulary, max(args.streams)
    options = [f"--device={args.device}", f"--rows={rows}"]
    options += [f"--cache-tokens={args.cache_tokens}"] * bool(args.cache_tokens)
    with serving(model, vocabulary, *options) as port:
        warm_up = argparse.Namespace(**vars(args) | {"repeats": 1, "tokens": min(args.tokens, 64)})
        for cache in caches:
            compare(port, cache, warm_up)
        cached_prefix(port, vocabulary, warm_up)
        report(port, caches, args)


def report(port: int, caches: list[kvfuse.KVCache], args: argparse.Namespace) -> None:
    rates = "Streams | Tokens/s | KVCache.sample | Ratio | With the prompts"
    print(f"| {rates} | First token | A token | Between chunks |\n{'| --- ' * 8}|")
    for cache in caches:
        print("|", " | ".join(compare(port, cache, args)), "|", flush=True)
    print("\nTimes are in ms: the median, and the 99th percentile.")
    print(cached_prefix(port, caches[0].vocabulary, args), flush=True)


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.model or seeded_model(args.folder or Path(scratch)), args)


if __name__ == "__main__":
    main()
