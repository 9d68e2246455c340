"""Seeded random transformers models, small enough to export in seconds."""

import copy
import json
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from .families import Config

_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
_CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>"


def write_checkpoint(settings: Config, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    # Gains of one and biases of zero would hide a dropped or swapped one.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.empty_like(parameter).uniform_(-0.3, 0.3)
    model.save_pretrained(folder)
    # transformers 4 would silently ignore the rotary settings as version 5 writes them.
    portable = settings | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(portable))
    write_tokenizer(folder, config.vocab_size)


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """One token a character, in files that transformers 4 and 5 both read."""
    characters = string.printable + "".join(map(chr, range(0xC0, 0xC0 + vocabulary)))
    tokens = [*_SPECIAL_TOKENS, *characters][:vocabulary]
    tokenizer = Tokenizer(BPE({token: i for i, token in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(("unk_token", "bos_token", "eos_token"), _SPECIAL_TOKENS, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
