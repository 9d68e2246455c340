"""Writes ops.md from the ops' definitions: `python docs/write_ops.py`."""

import inspect
from pathlib import Path

from kvfuse.format import ops

PATH = Path(__file__).with_name("ops.md")
_INTRODUCTION = f"""# Ops

<!-- Written by write_ops.py; edit the definitions in src/kvfuse/format/ops. -->

The domain is `{ops.DOMAIN}`, version {ops.VERSION}.
Each op is also a function in the model, which is its specification and lets stock ONNX Runtime run
it. An op has one function for each combination of
input types and attributes; a file names them `Project`, `Project_2` and so on. Every node also has
the attribute `version`. Optional inputs are omitted with an empty name.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, *map(_section, ops.OPS.values())])


def _section(op: ops.Op) -> str:
    attributes = [f"{name}={default!r}" for name, default in op.attributes.items()]
    lists = {"Inputs": op.inputs, "Outputs": op.outputs, "Attributes": attributes}
    lines = [f"- {title}: `{'`, `'.join(names)}`" for title, names in lists.items() if names]
    return "\n".join([f"## {op.name}\n", *lines, "", inspect.getdoc(op.body) or "", ""])


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
