"""The benchmark's peer must do a real Llama's work, or its time means nothing."""

import pytest
import torch
import transformers

from benchmarks.torch_peer import Llama
from fixtures.seeded import NORM_EPSILON, SHAPES


@pytest.mark.parametrize("count", [1, 9])
@torch.no_grad()
def test_peer_computes_what_transformers_does(count):
    shape, tokens = SHAPES["tiny"], torch.arange(2 * count) * 7
    peer = Llama(shape, batch=2, context=9, device="cpu", dtype=torch.float32, tokens=count)
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.mlp,
        vocab_size=shape.vocabulary,
        rms_norm_eps=NORM_EPSILON,
    )
    model, cache = transformers.LlamaForCausalLM(config), transformers.DynamicCache()
    weights = [peer.table]
    for layer, block in enumerate(peer.blocks):
        cache.update(block.keys[:, :, :-count], block.values[:, :, :-count], layer)
        weights += [block.qkv, block.output, block.gate_up, block.down]
        weights += [block.attention_gain, block.mlp_gain]
    flat = torch.cat([weight.flatten() for weight in (*weights, peer.final_gain, peer.table)])
    torch.nn.utils.vector_to_parameters(flat, model.parameters())

    expected = model(tokens.view(2, count), past_key_values=cache).logits[:, -1]
    torch.testing.assert_close(peer.step(tokens), expected, atol=1e-4, rtol=1e-4)
