"""What a layer computes, in float64, one query at a time."""

import numpy as np

from fixtures.attention_feeds import encode


def spans(feed):
    """Each row's first new slot and its total, and the present's length."""
    if "pages" in feed:
        return feed["past_lengths"], feed["past_lengths"] + np.diff(feed["offsets"]), None
    (batch, tokens, _), past = feed["query"].shape, feed["past_key"].shape[2]
    if "write_indices" in feed:
        starts = feed["write_indices"]
        return starts, feed.get("nonpad_kv_seqlen", starts + tokens), past
    if "seqlens_k" in feed:
        totals, width = feed["seqlens_k"].ravel() + 1, feed["total_sequence_length"].item()
    else:
        width = feed["attention_mask"].shape[1] if "attention_mask" in feed else past + tokens
        totals = np.full(batch, width)
        if "attention_mask" in feed:
            totals = totals + np.minimum(feed["attention_mask"][:, -1], 0)
    starts = totals - feed.get("query_seqlens", totals if width == tokens else tokens)
    return starts, totals, max(past, width)


def _rotate(x, feed, settings, position):
    pairs = settings.get("rotary_size", 0) // 2
    if not pairs:
        return x
    cos, sin = (feed[name][position].astype(float) for name in ("cos_table", "sin_table"))
    interleaved = settings.get("interleaved")
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (x[:, first] + 1j * x[:, second]) * (cos + 1j * sin)
    x[:, first], x[:, second] = turned.real, turned.imag
    return x


def _token(feed, settings, index, position):
    """One token's Q, K and V, each [heads,size]."""
    names = [name for name in ("query", "key", "value") if name in feed]
    row = np.concatenate([feed[name].reshape(-1, feed[name].shape[-1])[index] for name in names])
    ends = np.cumsum([settings["num_heads"], settings["kv_num_heads"]])
    parts = np.split(row.astype(float).reshape(-1, settings["head_size"]), ends)
    for part, x in zip("qk", parts, strict=False):
        if f"{part}_norm_weight" in feed:
            x /= np.sqrt((x * x).mean(1, keepdims=True) + settings.get(f"{part}_epsilon", 1e-6))
            x *= feed[f"{part}_norm_weight"].astype(float)
        _rotate(x, feed, settings, position)
    return parts


def _attend(q, keys, values, bias, feed, settings):
    group = settings["num_heads"] // settings["kv_num_heads"]
    scores = np.einsum("hc,thc->ht", q, keys.repeat(group, 1)) * settings["scale"]
    if cap := settings.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    sinks = feed["sinks"].astype(float) if "sinks" in feed else np.full(len(q), -np.inf)
    logits = np.column_stack([scores + bias, sinks])
    weights = np.exp(logits - logits.max(1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(1, keepdims=True), 1)
    return np.einsum("ht,thc->hc", weights[:, :-1], values.repeat(group, 1))


def reference(feed, settings, stored=None):
    """The output and the presents, and masks of their specified elements.

    Given `stored` presents, attention reads those: a tie rounded the other way is then no error.
    """
    starts, totals, length = spans(feed)
    tokens, size = feed["query"].shape[-2], settings["head_size"]
    offsets = feed.get("offsets", np.arange(len(starts) + 1) * tokens)
    caches = [feed["past_key"].copy(), feed["past_value"].copy()]
    if length is not None:
        caches = [np.pad(x, [(0, 0), (0, 0), (0, length - x.shape[2]), (0, 0)]) for x in caches]
    scales = [
        np.broadcast_to(feed.get(name, np.ones(1)).ravel(), settings["kv_num_heads"] * size)
        .astype(float)
        .reshape(-1, size)
        for name in ("k_scale", "v_scale")
    ]

    def place(row, slots):
        if length is not None:
            return row, slice(None), slots
        return feed["pages"][row, slots // caches[0].shape[1]], slots % caches[0].shape[1]

    output = np.zeros((offsets[-1], settings["num_heads"], size))
    is_real, is_held = np.zeros(output.shape, bool), np.zeros(caches[0].shape, bool)
    if (given := feed.get("position_ids")) is not None:
        given = np.broadcast_to(given, (len(starts), tokens))
    for row, (start, total) in enumerate(zip(starts, totals, strict=True)):
        queries, slots = [], np.arange(total)
        for slot in range(start, total):
            position = slot if given is None else given[row, slot - start]
            q, *new = _token(feed, settings, offsets[row] + slot - start, position)
            queries.append(q.astype(feed["query"].dtype).astype(float))
            for cache, x, scale in zip(caches, new, scales, strict=True):
                cache[place(row, slot)] = encode(x / scale, cache.dtype)
        unmasked = (
            feed["attention_mask"][row, :total] != 0 if "attention_mask" in feed else slots >= 0
        )
        is_held[place(row, slots[unmasked])] = True
        keys, values = (
            cache[place(row, slots)].astype(float) * scale
            for cache, scale in zip(stored or caches, scales, strict=True)
        )
        for token, q in enumerate(queries):
            own = start + token
            seen = unmasked & ((slots <= own) | (not settings.get("causal", 1)))
            if settings.get("window"):
                seen &= slots > own - settings["window"]
            bias = 0
            if "bias" in feed:
                bias = feed["bias"][row % len(feed["bias"]), :, token, :total][:, seen].astype(
                    float
                )
            output[offsets[row] + token] = _attend(
                q, keys[seen], values[seen], bias, feed, settings
            )
            is_real[offsets[row] + token] = True
    shape = (*feed["query"].shape[:-1], -1)
    return [output.reshape(shape), *caches], [is_real.reshape(shape), is_held, is_held]
