"""The words for what stays on the CPU."""

from collections import Counter


def describe_cpu_nodes(counts: Counter[str]) -> str:
    kinds = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
    nodes = "1 node" if counts.total() == 1 else f"{counts.total()} nodes"
    return f"{nodes} on the CPU" + (f" ({kinds})" if counts else "")
