"""A seeded random transformers Llama, small enough to export in seconds."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

_VOCABULARY = 256
_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
_CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>"


def write_tiny_llama(folder: Path) -> None:
    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=2,
        hidden_size=144,  # four and a half int4 blocks
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        intermediate_size=208,
        vocab_size=_VOCABULARY,
        max_position_embeddings=512,
        initializer_range=0.15,  # attention sharp enough for a wrong mask to show
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model: torch.nn.Module = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):  # all ones would hide a dropped or swapped gain
            torch.nn.init.uniform_(parameter, 0.7, 1.3)
    assert isinstance(model, transformers.PreTrainedModel)
    model.save_pretrained(folder)
    _write_tokenizer(folder)


def _write_tokenizer(folder: Path) -> None:
    """One token a character, in files that transformers 4 and 5 both read."""
    characters = string.printable + "".join(map(chr, range(0xC0, 0xC0 + _VOCABULARY)))
    tokens = [*_SPECIAL_TOKENS, *characters][:_VOCABULARY]
    tokenizer = Tokenizer(BPE({token: i for i, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL_TOKENS, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
