"""Writes custom_ops/generated and docs/ops.md from the ops' definitions.

Run `python custom_ops/generate.py` and commit the files: the build does not run it.
"""

import inspect
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from kvfuse.format import ops
from kvfuse.format.ops import OPS, Kernels, Op, limits
from kvfuse.format.ops.signature import UNLIMITED, Bounded, Operand

ROOT = Path(__file__).parents[1]
_NOTICE = "Written by custom_ops/generate.py; edit the definitions in src/kvfuse/format/ops."
_PREFIXES = {"q": "query", "k": "key", "v": "value"}
_TYPES = {"FLOAT16": "kHalf", "BFLOAT16": "kBFloat", "FLOAT8E4M3FN": "kFloat8"}
_INTRODUCTION = f"""# Ops

<!-- {_NOTICE} -->

The domain is `{ops.DOMAIN}`, version {ops.VERSION}.
Each op is also a function in the model, which is its specification and lets stock ONNX Runtime run
it. An op has one function for each combination of input types and attributes; a file names them
`Project`, `Project_2` and so on. Every node also has the attribute `version`. Optional inputs are
omitted with an empty name.
"""


def files() -> dict[Path, str]:
    sources = {
        "ops.h": _ops_header(),
        "ops.cpp": _signatures(),
        "cpu_ops.h": _cpu_ops(),
        "gpu_ops.h": _gpu_ops(),
    }
    return {
        **{
            ROOT / "custom_ops/generated" / name: _formatted(name, s) for name, s in sources.items()
        },
        ROOT / "docs/ops.md": "\n".join([_INTRODUCTION, *map(_section, OPS.values())]),
    }


def _formatted(name: str, source: str) -> str:
    command = [Path(sys.executable).with_name("clang-format"), f"--assume-filename={name}"]
    return subprocess.check_output(command, input=f"// {_NOTICE}\n{source}", text=True, cwd=ROOT)


def _namespace(name: str, *blocks: Iterable[str]) -> str:
    body = "\n\n".join("\n".join(block) for block in blocks)
    return f"\n\nnamespace {name} {{\n\n{body}\n\n}}  // namespace {name}\n"


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _constant(name: str) -> str:
    """k_scale is kKeyScale."""
    first, *rest = name.lower().split("_")
    return "k" + "".join(word.capitalize() for word in [_PREFIXES.get(first, first), *rest])


def _maker(op: Op) -> str:
    return "make" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), op.name)


def _ops_header() -> str:
    def declaration(op: Op) -> list[str]:
        inputs = _braces([*map(_constant, op.inputs), "kCount"])
        return [f"struct {op.name} {{ enum {inputs}; static const Signature kSignature; }};"]

    names = [
        f'constexpr const char* kDomain = "{ops.DOMAIN}";',
        f"constexpr int kFormatVersion = {ops.VERSION};",
    ]
    sizes = [
        f"constexpr int64_t {_constant(name)} = {value};"
        for name, value in vars(limits).items()
        if name.isupper()
    ]
    return (
        '#pragma once\n\n#include "shared/signature.h"'
        + _namespace("kvfuse", names, sizes)
        + _namespace("kvfuse::ops", *map(declaration, OPS.values()))
    )


def _signatures() -> str:
    def parameters(op: Op, operands: Mapping[str, Operand]) -> str:
        rows = ""
        for name, each in operands.items():
            types = (f"DType::{_TYPES.get(t.name, _constant(t.name))}" for t in each.types)
            like = op.inputs.index(each.like) if each.like else "kOwnType"
            rows += _braces([f'"{name}"', _braces(types), like, each.fewest, each.most]) + ","
        return f"{{{rows}}}"

    def bounds(name: str, each: Bounded) -> str:
        ends = (str(end).replace("inf", "INFINITY") for end in (each.lowest, each.highest))
        step = "kReal" if isinstance(each.default, float) else each.step
        return _braces([f'"{name}"', *ends, step, f'"{each}"'])

    def signature(op: Op) -> list[str]:
        attributes = _braces(bounds(*item) for item in op.bounds.items())
        parts = f'"{op.name}"', parameters(op, op.takes), parameters(op, op.gives), attributes
        return [f"const Signature {op.name}::kSignature{_braces(parts)};"]

    includes = '#include "generated/ops.h"\n\n#include <cmath>'
    return includes + _namespace("kvfuse::ops", *map(signature, OPS.values()))


def _cpu_ops() -> str:
    own = [OPS[name] for name in ops.CPU_OPS]
    rows = "".join(f"{{&ops::{op.name}::kSignature, {_maker(op)}}}," for op in own)
    return '#pragma once\n\n#include "ort/cpu/kernel.h"' + _namespace(
        "kvfuse::ort",
        [f"MakeKernel {_maker(op)};" for op in own],
        [f"inline constexpr CpuOp kCpuOps[] = {{{rows}}};"],
    )


def _gpu_ops() -> str:
    declarations, rows = [], ""
    for op in OPS.values():
        if op.kernels & (Kernels.GPU | Kernels.FOLDING_GPU):
            folds = Kernels.FOLDING_GPU in op.kernels
            declarations.append(f"{'MakeFoldingStage' if folds else 'MakeStage'} {_maker(op)};")
            makers = ["nullptr", _maker(op)] if folds else [_maker(op), "nullptr"]
            rows += _braces([f"&ops::{op.name}::kSignature", *makers]) + ","
    return '#pragma once\n\n#include "runtime/plan/gpu_op.h"' + _namespace(
        "kvfuse::gpu", declarations, [f"inline constexpr GpuOp kGpuOps[] = {{{rows}}};"]
    )


def _section(op: Op) -> str:
    rows = [f"| Input | `{name}` | {_described(each)} |" for name, each in op.takes.items()]
    rows += [f"| Output | `{name}` | {_described(each)} |" for name, each in op.gives.items()]
    for name, default in op.attributes.items():
        bounds = op.bounds.get(name)
        is_required = bounds is not None and not bounds.allows(bounds.default)
        notes = [str(bounds)] * bool(bounds) + [f"default `{default!r}`"] * (not is_required)
        rows.append(f"| Attribute | `{name}` | {'; '.join(notes)} |")
    places = {"CPU": Kernels.CPU, "GPU": Kernels.GPU | Kernels.FOLDING_GPU}
    kernels = ", ".join(place for place, kinds in places.items() if op.kernels & kinds) or "none"
    table = "\n".join(["| | Name | Values |", "|---|---|---|", *rows])
    return f"## {op.name}\n\n{inspect.getdoc(op.body)}\n\n{table}\n\nKernels: {kernels}.\n"


def _described(operand: Operand) -> str:
    types = ", ".join(dtype.name.lower() for dtype in operand.types) or "any type"
    notes = [f"as `{operand.like}`" if operand.like else types]
    if not operand.fewest:
        notes.append("optional")
    if operand.most > 1:
        notes.append("one or more" if operand.most == UNLIMITED else f"one to {operand.most}")
    return "; ".join(notes)


if __name__ == "__main__":
    for path, text in files().items():
        if not path.exists() or path.read_text("utf-8") != text:  # or everything would recompile
            path.write_text(text, "utf-8")
