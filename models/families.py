"""Tiny models of each decoder family, as the config.json that transformers 4 and 5 both read."""

from typing import Any

Config = dict[str, Any]

WINDOW = 6
LONGROPE_SWITCH = 24  # the length past which phi3-longrope takes its long factors

_COMMON: Config = {
    "vocab_size": 112,  # genai takes any layer of this width for the head
    "initializer_range": 0.15,  # attention sharp enough for a wrong mask to show
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DENSE: Config = _COMMON | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "max_position_embeddings": 128,
}
_GROUPED: Config = _DENSE | {"num_key_value_heads": 2}
_GPT: Config = _COMMON | {
    "n_layer": 2,
    "n_embd": 64,
    "n_head": 4,
    "n_inner": 96,
    "n_positions": 128,
}
_MIXED: Config = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA: Config = _GROUPED | _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 24}
# GroupQueryAttention rotates 16 channels or more, so a partial rotation needs heads of 32.
_HALF_ROTATED: Config = _DENSE | {"num_attention_heads": 2, "partial_rotary_factor": 0.5}
_PHI3: Config = _HALF_ROTATED | {"model_type": "phi3", "num_key_value_heads": 1}

DESIGNED_FOR: dict[str, Config] = {
    "tiny": _GROUPED
    | {
        "model_type": "llama",
        "hidden_size": 144,  # four and a half int4 blocks
        "head_dim": 32,
        "intermediate_size": 208,
        "vocab_size": 256,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "pad_token_id": None,
    },
    "llama3": _GROUPED
    | {
        "model_type": "llama",
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": _GROUPED | {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": _GROUPED | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"model_type": "qwen3", "head_dim": 16},
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    "phi3": _PHI3 | {"original_max_position_embeddings": 128, "sliding_window": WINDOW},
    "phi3-longrope": _PHI3
    | {
        "original_max_position_embeddings": LONGROPE_SWITCH,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 16 for pair in range(8)],
            "long_factor": [2.0 + pair for pair in range(8)],
        },
    },
    "gpt2": _GPT | {"model_type": "gpt2"},
    "gpt-neox": _DENSE | {"model_type": "gpt_neox", "rotary_pct": 0.25},
}
# No pass names a family. These show that the passes go by what a graph computes.
OTHERS: dict[str, Config] = {
    "olmo": _GROUPED | {"model_type": "olmo", "clip_qkv": 1.5},
    "stablelm": _GROUPED | {"model_type": "stablelm", "use_qkv_bias": True},
    "phi2": _HALF_ROTATED | {"model_type": "phi"},
    "gptj": _GPT | {"model_type": "gptj", "rotary_dim": 8},
    "opt": _DENSE
    | {"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.15},
    "falcon": _DENSE | {"model_type": "falcon", "ffn_hidden_size": 96},
    "granite": _GROUPED
    | {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
    "cohere": _GROUPED | {"model_type": "cohere", "logit_scale": 0.5},
    "starcoder2": _GROUPED | {"model_type": "starcoder2", "sliding_window": WINDOW},
    "gpt-bigcode": _GPT | {"model_type": "gpt_bigcode"},
    "olmo2": _GROUPED | {"model_type": "olmo2"},
    "glm": _GROUPED | {"model_type": "glm", "head_dim": 16},
    "smollm3": _GROUPED | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "nemotron": _HALF_ROTATED | {"model_type": "nemotron", "num_key_value_heads": 1},
    "codegen": _GPT | {"model_type": "codegen", "rotary_dim": 8},
    "gpt-neo": _COMMON
    | {
        "model_type": "gpt_neo",
        "num_layers": 2,
        "hidden_size": 64,
        "num_heads": 4,
        "max_position_embeddings": 128,
        "attention_types": [[["global", "local"], 1]],
        "window_size": WINDOW,
    },
    "bloom": _COMMON | {"model_type": "bloom", "n_layer": 2, "hidden_size": 64, "n_head": 4},
    "gpt-oss": _GROUPED
    | _MIXED
    | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
}
FAMILIES = DESIGNED_FOR | OTHERS

DEPTHS = (6, 60)
SEEDED = FAMILIES | {
    f"llama3-{layers}-layers": FAMILIES["llama3"] | {"num_hidden_layers": layers}
    for layers in DEPTHS
}
