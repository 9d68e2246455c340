"""Times one peer's attention on every case, and prints a line of JSON for each.

XQA and FlashInfer come from the wheels flashinfer-python and apache-tvm-ffi; cuDNN and Flash are
PyTorch's back ends. Each runs in a process of its own, as a fault ends the process.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .attention_cases import DECODE, PAGE_SIZE, PREFILL, Case
from .torch_peer import replay_microseconds

# Given the query [batch, heads, tokens, size] and K and V [batch, KV heads, context, size].
Peer = Callable[[Case, torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]]

_WORKSPACE_BYTES = 256 << 20
_FEWEST_LAYERS = 8


def _sdpa(
    backend: SDPBackend, case: Case, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> Callable[[], torch.Tensor]:
    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            causal = case.tokens > 1
            return scaled_dot_product_attention(
                query, keys, values, is_causal=causal, enable_gqa=True
            )

    return run


def _flashinfer(
    case: Case, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> Callable[[], torch.Tensor]:
    from flashinfer import single_decode_with_kv_cache as decode

    return partial(decode, query[0, :, 0], keys[0], values[0], "HND", use_tensor_cores=True)


_shared: dict[str, torch.Tensor] = {}


def _xqa(
    case: Case, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> Callable[[], torch.Tensor]:
    from flashinfer import xqa

    if not _shared:
        _shared["workspace"] = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        _shared["semaphores"] = torch.zeros(1 << 20, dtype=torch.uint32, device="cuda")
    shape = (-1, PAGE_SIZE, case.kv_heads, case.head_size)
    pages = [x.transpose(1, 2).contiguous().view(shape) for x in (keys, values)]
    table = torch.arange(len(pages[0]), dtype=torch.int32, device="cuda").view(case.batch, -1)
    lengths = torch.full((case.batch, 1), case.context, dtype=torch.uint32, device="cuda")
    query = query.transpose(1, 2).contiguous()
    output = torch.empty_like(query)

    def run() -> torch.Tensor:
        xqa(query, *pages, table, lengths, output, *_shared.values(), case.kv_heads, PAGE_SIZE)
        return output

    return run


PEERS: dict[str, tuple[Peer, torch.dtype, list[Case]]] = {
    "XQA": (_xqa, torch.float16, DECODE),
    "XQA fp8": (_xqa, torch.float8_e4m3fn, sorted(DECODE, key=lambda case: case.head_size)),
    "FlashInfer": (_flashinfer, torch.float16, [case for case in DECODE if case.batch == 1]),
    "cuDNN": (partial(_sdpa, SDPBackend.CUDNN_ATTENTION), torch.float16, DECODE + PREFILL),
    "Flash": (partial(_sdpa, SDPBackend.FLASH_ATTENTION), torch.float16, DECODE + PREFILL),
}


def microseconds(peer: Peer, dtype: torch.dtype, case: Case) -> float:
    def draw(heads: int, length: int) -> torch.Tensor:
        return torch.randn(
            case.batch, heads, length, case.head_size, dtype=torch.half, device="cuda"
        )

    query = draw(case.heads, case.tokens)
    keys, values = (draw(case.kv_heads, case.context).to(dtype) for _ in range(2))
    copies = case.cold_caches(dtype.itemsize) if case.tokens == 1 else 1
    layers = [peer(case, query, keys.clone(), values.clone()) for _ in range(copies)]
    expected = _sdpa(SDPBackend.FLASH_ATTENTION, case, query, keys.half(), values.half())().float()
    error = float((layers[0]().float().flatten() - expected.flatten()).norm() / expected.norm())
    if not error < 0.1:
        sys.exit(f"{case}: the result is off by {error:.2g}")
    if case.tokens == 1:
        layers *= -(-_FEWEST_LAYERS // copies)
    return replay_microseconds(lambda: [layer() for layer in layers]) / len(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    peer, dtype, cases = PEERS[parser.parse_args().peer]
    torch.manual_seed(0)
    for case in cases:
        print(json.dumps([case, microseconds(peer, dtype, case)]), flush=True)


if __name__ == "__main__":
    main()
