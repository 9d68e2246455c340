"""On CDNA, a block's stores must have been waited for before it tells another block of them."""

import re

_WAIT = r"s_waitcnt.* vmcnt\(0\)"
_STORE_OR_JUMP = r"(global|flat)_store|s_c?branch"
# The atomic that says that a block is done: `Progress::ended`, and Markov's arrivals.
_ANNOUNCEMENTS = {
    "monokernel": r"global_atomic_add_x2 .* offset:128$",
    "markov_step": r"global_atomic_add ",
}
FAULTS_OF_WAITS = _OF_L2, _OF_ATOMIC, _OF_STORES = (
    "no wait for the write-back of L2",
    "no atomic that announces a block's end",
    "no wait for every wave's stores before the barrier",
)


def _first(lines, *patterns):
    """Which of the patterns is met first."""
    return next((p for line in lines for p in patterns if re.match(p, line)), None)


def missing_waits(function, instructions):
    """Reads the listing from top to bottom, so it also fails where it cannot tell."""
    for at, line in enumerate(instructions):
        if line.startswith("buffer_wbl2"):
            following = instructions[at + 1 : at + 200]
            if _first(following, _WAIT, r"(global|flat)_atomic|s_barrier|s_endpgm") != _WAIT:
                yield _OF_L2
    if pattern := _ANNOUNCEMENTS.get(function):
        places = [at for at, line in enumerate(instructions) if re.match(pattern, line)]
        if not places:
            yield _OF_ATOMIC
        for at in places:
            barrier = max(n for n in range(at) if instructions[n] == "s_barrier")
            if _first(reversed(instructions[:barrier]), _WAIT, _STORE_OR_JUMP) != _WAIT:
                yield _OF_STORES
