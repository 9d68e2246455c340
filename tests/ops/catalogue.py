"""The attention models that several test files share."""

from .attention_models import AttentionModel
from .layers import Layer

EVERYDAY = AttentionModel(
    [
        Layer("fp16", packed=True, rotary=64),
        Layer("fp32", size=32, rotary=32, interleaved=True, scale=0.3),
        Layer("bf16", size=32, packed=True, rotary=16),
        Layer("fp16", rotary=32, window=4),
        Layer("fp32", heads=2, size=16, window=70, softcap=2.0),
    ]
)
HEAD_SHAPES = AttentionModel(
    [
        Layer("fp16", heads=16, kv_heads=1, size=8),
        Layer("fp16", heads=6, kv_heads=2, size=80, rotary=32, packed=True),
        Layer("bf16", heads=5, kv_heads=1, size=96, rotary=96),
        Layer("fp16", heads=7, kv_heads=1, size=128),
        Layer("fp32", heads=2, kv_heads=2, size=256),
        Layer("fp16", heads=3, kv_heads=1, size=512, softcap=3.0),
    ]
)
COUNTED = AttentionModel([Layer("fp16", packed=True, rotary=64)], lengths="ones")
CONCAT = AttentionModel(
    [Layer("fp16"), Layer("fp32", heads=3, kv_heads=1, size=16, window=6)], lengths="width"
)
# Nothing but the node, with seqlens_k as an input.
BARE = AttentionModel([Layer("fp16")], extras=())
