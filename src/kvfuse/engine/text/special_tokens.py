"""The tokens that a tokenizer's configs name or add, as transformers reads them."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ...format.errors import Error
from ..settings.configs import Json, read_json, section

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_LISTS = "extra_special_tokens", "additional_special_tokens"
# In the order in which transformers gives ids to those that the vocabulary lacks.
_USUAL = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def add(tokenizer: tokenizers.Tokenizer, folder: Path, config: Json) -> dict[str, str]:
    """Adds those that tokenizer.json lacks. Returns the special ones that have names, by name.

    `config` is tokenizer_config.json. If it lists the added tokens, the older files do not count.
    """
    try:
        is_whole = "added_tokens_decoder" in config
        older = {} if is_whole else read_json(folder / "special_tokens_map.json")
        named, listed = _special(config, older)
        held = tokenizer.get_added_tokens_decoder()
        if is_whole:
            added = {int(i): _token(t, False) for i, t in config["added_tokens_decoder"].items()}
        else:
            special = {token.content for token in (*named.values(), *listed)}
            ids = read_json(folder / "added_tokens.json")
            added = {index: _token(text, text in special) for text, index in ids.items()} | held
        known = set(map(repr, held.values()))
        new = [token for _, token in sorted(added.items()) if repr(token) not in known]
        spelled = {token.content for token in (*held.values(), *new)}
        new += [token for token in (*named.values(), *listed) if token.content not in spelled]
        names = {token.content for token in named.values()}
        for token in new:
            token.special |= token.content in names
        tokenizer.add_tokens(new)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise Error(
            f"{folder}: tokenizer_config.json, special_tokens_map.json or added_tokens.json "
            f"describes a token wrongly ({error!r})"
        ) from error
    return {name: token.content for name, token in named.items()}


def _special(config: Json, older: Json) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    both = config | older
    named = {name: both.get(name) for name in _USUAL}
    for part in (older, config):
        named |= {n: t for n, t in part.items() if n.endswith("_token") and n not in _USUAL}
    named |= section(config, *_LISTS) | section(older, *_LISTS)
    lists = (part.get(name) for part in (config, older) for name in _LISTS)
    return (
        {name: _token(t, True) for name, t in named.items() if isinstance(t, str | dict)},
        [_token(token, True) for each in lists if isinstance(each, list) for token in each],
    )


def _token(entry: Any, special: bool) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))
