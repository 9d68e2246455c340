"""Seeded steps over a shared buffer, valid or not, and the rule that tells them apart."""

from typing import NamedTuple

import numpy as np

from fixtures.attention_feeds import FP8, heads, random_feed

from .reference import spans

LENGTHS = (
    *("seqlens_k", "total_sequence_length", "position_ids", "query_seqlens", "attention_mask"),
    *("write_indices", "nonpad_kv_seqlen", "pages", "offsets", "past_lengths", "spans"),
)


class Layer(NamedTuple):
    settings: dict
    options: dict  # for random_feed


WIDE = Layer(heads(6, 2, 24, rotary_size=16, window=9), {"extras": ["sinks", "bias"]})
NARROW = Layer(
    heads(4, 2, 32, rotary_size=32, softcap=3.0),
    {"dtype": np.float16, "cache": FP8, "packed": True, "extras": ["per_channel", "norms"]},
)
LAYOUTS = {"seqlens": WIDE, "mask": WIDE, "chunks": NARROW, "static": NARROW, "pages": NARROW}


def valid_step(layout, rng):
    """Every slot of its caches holds a number."""
    settings, options = LAYOUTS[layout]
    batch, tokens = rng.integers(1, 4), rng.choice([1, 1, 2, 5, 19])
    page_size = rng.choice([1, 3, 16])
    capacity = -(-(tokens + rng.choice([0, 1, 7, 70])) // page_size) * page_size
    feed = random_feed(settings, [capacity] * batch, tokens, capacity, **options)
    del feed["seqlens_k"], feed["total_sequence_length"]
    pasts = rng.integers(capacity - tokens + 1, size=batch)
    counts, width = rng.integers(1, tokens + 1, batch), pasts.max() + tokens
    if "bias" in feed:
        feed["bias"] = feed["bias"][..., : rng.integers(width, capacity + 2)].copy()
    if layout in ("seqlens", "chunks"):
        fresh = counts if layout == "chunks" or width == tokens else tokens
        feed["seqlens_k"] = np.int32(pasts + fresh - 1)
        feed["total_sequence_length"] = np.int32([width])
    if layout == "seqlens":
        feed["position_ids"] = rng.integers(len(feed["cos_table"]), size=(batch, tokens))
    elif layout == "chunks":
        feed["query_seqlens"] = np.int32(counts)
    elif layout == "mask":
        feed["attention_mask"] = np.int64(rng.random((batch, width)) < 0.8)
    elif layout == "static":
        feed.update(write_indices=pasts, nonpad_kv_seqlen=pasts + counts)
    else:
        counts[rng.integers(batch)] *= batch == 1 or rng.random() < 0.7
        feed["query"] = feed["query"].reshape(1, batch * tokens, -1)[:, : counts.sum()]
        for name in ("past_key", "past_value"):
            pages = feed[name].swapaxes(1, 2)
            feed[name] = pages.reshape(-1, page_size, *pages.shape[2:]).copy()
        feed["pages"] = np.int32(rng.permutation(len(feed["past_key"])).reshape(batch, -1))
        feed.update(offsets=np.int32([0, *counts.cumsum()]), past_lengths=np.int32(pasts))
    return feed


def change_a_length(feed, rng):
    """Moves one number a little, or to an edge of the step, the cache or its own type."""
    array = feed[rng.choice([name for name in LENGTHS if name in feed])].reshape(-1)
    index, limits = rng.choice([rng.integers(array.size), -1]), np.iinfo(array.dtype)
    sizes = (size for name in ("query", "past_key", "cos_table") for size in feed[name].shape)
    centre = rng.choice([array[index], array[index], 0, rng.choice(list(sizes))])
    far = [limits.min, limits.max, limits.max - 1, limits.max // 2 + 1, -(2**31), 2**31 - 1]
    is_near = rng.random() < 0.8 and abs(int(centre)) < 2**20
    array[index] = centre + rng.integers(-2, 3) if is_near else rng.choice(far)


def is_valid(feed):
    """The docstrings of Locate and LocatePages, in integers that cannot overflow."""
    given = {name: feed[name].astype(object) for name in LENGTHS if name in feed}
    if "pages" in feed:
        return _fits_pages(feed, **given)
    tokens, capacity = feed["query"].shape[1], feed["past_key"].shape[2]
    starts, totals, length = spans({**feed, **given})
    is_inside = (starts >= 0) & (starts + tokens <= capacity) & (length == capacity)
    rules = [is_inside, (starts <= totals) & (totals <= starts + tokens)]
    if "write_indices" not in feed:
        rules.append(totals > 0)
    if "total_sequence_length" in feed:
        rules.append(given["total_sequence_length"] >= tokens)
    if "query_seqlens" in feed:
        rules.append(totals <= given["total_sequence_length"])
    if "position_ids" in feed:
        rules.append((feed["position_ids"] >= 0) & (feed["position_ids"] < len(feed["cos_table"])))
    if "bias" in feed:
        rules.append(totals <= feed["bias"].shape[3])
    return all(np.all(rule) for rule in rules)


def _fits_pages(feed, pages, offsets, past_lengths):
    (count, page_size), totals = feed["past_key"].shape[:2], past_lengths + np.diff(offsets)
    used = pages[np.arange(pages.shape[1]) * page_size < totals[:, None]]
    rules = [
        (offsets[0], offsets[-1]) == (0, feed["query"].shape[1]),
        np.diff(offsets) >= 0,
        (past_lengths >= 0) & (totals <= pages.shape[1] * page_size),
        (used >= 0) & (used < count),
    ]
    return all(np.all(rule) for rule in rules) and slot_uses(feed)[1].max() <= 1


def slot_uses(feed):
    """How often a valid step keeps, and how often it writes, each element of a cache."""
    kept, written = (np.zeros(feed["past_key"].shape, int) for _ in range(2))
    for row, (start, total) in enumerate(zip(*spans(feed)[:2], strict=True)):
        if "pages" in feed:
            pages, places = np.divmod(np.arange(total), kept.shape[1])
            for uses, part in ((kept, slice(start)), (written, slice(start, None))):
                np.add.at(uses, (feed["pages"][row, pages[part]], places[part]), 1)
            continue
        kept[row, :, :start] = written[row, :, start : start + feed["query"].shape[1]] = 1
        if "attention_mask" in feed:
            kept[row, :, np.flatnonzero(feed["attention_mask"][row] == 0)] = 0
    return kept, written
