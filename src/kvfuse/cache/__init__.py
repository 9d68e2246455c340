"""A KV cache that a rewritten model writes in place.

`kvcache` is the interface, and `feeding` divides a call into steps. `rows` holds the state, and
divides a step into runs. `runner` makes one run. `carried` is for layers that forget.
"""

from .kvcache import KVCache
from .runner import PREFILL_CHUNK

__all__ = ["PREFILL_CHUNK", "KVCache"]
