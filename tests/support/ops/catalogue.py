"""The attention models that several test files share."""

from .attention_models import AttentionModel
from .layers import Layer
from .paged import PagedModel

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
FEATURES = AttentionModel(
    [
        Layer("fp16", packed=True, rotary=64, head_norm=True, sinks="learned", window=5),
        Layer("fp32", heads=3, kv_heads=1, size=80, rotary=32, head_norm=True, bias=(True, False)),
        Layer("bf16", size=16, sinks="smooth", softcap=2.0, bias=(False, True)),
        Layer("fp32", size=16, sinks="learned", softcap=2.0, window=9, bias=(True, True)),
    ]
)
QUANTISED = AttentionModel(
    [
        Layer("fp16", packed=True, rotary=64, cache="fp8", scales="tensor"),
        Layer("fp32", 2, 1, 256, cache="fp8", scales="channel", window=6, softcap=2.0),
        Layer("bf16", size=24, cache="fp8", scales="channel", sinks="learned", head_norm=True),
        Layer("fp16", size=32, rotary=16, cache="int8", scales="channel", window=40),
        Layer("fp32", size=8, cache="int8", scales="tensor", sinks="smooth"),
    ]
)
OFFSET = AttentionModel(
    [
        Layer(
            "fp16", packed=True, rotary=64, cache="fp8", scales="tensor", offset=True, softcap=2.0
        ),
        Layer(
            "fp32", size=24, rotary=8, cache="fp8", scales="channel", offset=True, sinks="learned"
        ),
    ]
)
PAGED = PagedModel(
    [
        Layer("fp16", packed=True, rotary=64),
        Layer("bf16", size=16, window=7, softcap=2.0, sinks="learned", head_norm=True),
        Layer("fp16", size=32, rotary=16, interleaved=True, cache="fp8", scales="channel"),
    ]
)
