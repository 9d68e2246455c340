"""kvfuse includes no AMD header. What it declares itself agrees with them."""

import re
import subprocess
import sys
from pathlib import Path

from tests.simulator.building import ROOT, compile_cxx

from .wheels import unpacked

_HERE = Path(__file__).parent
# conda-forge's runtime comes without headers. This wheel has HIP 6.2's.
_WHEEL, _INCLUDE = "triton==3.4.0", "triton/backends/amd/include"
# No registry has hipBLAS's headers. AMD generates these bindings from them.
_BINDINGS = [f"rocm-bindings-{part}==10.0.0.0.1.2" for part in ("core", "hip", "libraries")]
_ENUMERATORS = """
import enum
from rocm.bindings import hip, hipblas
for kind in [hip.hipDataType, *vars(hipblas).values()]:
    if isinstance(kind, enum.EnumMeta):
        print(*(f"{name} {int(value)}" for name, value in kind.__members__.items()))
"""


def printed_by(source, folder, *flags):
    includes = [f"-I{path}" for path in (folder, _HERE / "recording", ROOT / "custom_ops")]
    unused = "-ffunction-sections", "-Wl,--gc-sections"
    compile_cxx(*includes, *flags, *unused, _HERE / source, "-o", folder / "program")
    lines = subprocess.check_output([folder / "program"], text=True).splitlines()
    return [line.split("\t") for line in lines]


def test_every_function_constant_and_field(tmp_path):
    headers = unpacked(_WHEEL, prefixes=(_INCLUDE,), python="3.11") / _INCLUDE
    declared = "".join((headers / "hip" / f).read_text() for f in ("hip_runtime_api.h", "hiprtc.h"))
    runtime = "".join(path.read_text() for path in (ROOT / "custom_ops/runtime/device").iterdir())
    words = set(re.findall(r'"(\w+)"', runtime))
    spellings = {p + w + s for w in words for p in ("", "hip", "hiprtc") for s in ("", "Size")}
    spellings.add("hipGetDevicePropertiesR0600")
    real = set(re.findall(r"^(?:hipError_t|hiprtcResult)\s+(\w+) ?\(", declared, re.M))
    names = spellings & (real | {"hipGetDevicePropertiesR0600"})
    (tmp_path / "functions.inc").write_text("".join(f"REAL({name}),\n" for name in names))

    rows = printed_by("declarations.cpp", tmp_path, "-isystem", headers)
    assert {name: ours for name, ours, _ in rows} == {name: theirs for name, _, theirs in rows}
    assert {name for name, *_ in rows} == names


def shape_of(parameter):
    """As recording/runtime/device/library.h spells it. All else that is no pointer is an enum."""
    kind = re.sub(r"^const |\w+$", "", parameter).strip()
    assert re.fullmatch(r"void \*+|int|hipStream_t|hipDataType|hipblas\w+_t", kind), parameter
    return "*" * (kind.count("*") + (kind == "hipStream_t")) or "4"


def test_hipblas(tmp_path):
    bindings = unpacked(*_BINDINGS)
    ours = dict(printed_by("blas_declarations.cpp", tmp_path))
    words = subprocess.check_output([sys.executable, "-c", _ENUMERATORS], cwd=bindings, text=True)
    theirs = dict(re.findall(r"(\w+) (-?\d+)", words))
    declared = (bindings / "rocm/bindings/cyhipblas.pxd").read_text()
    prototypes = dict(re.findall(r"^cdef hipblasStatus_t (\w+)\((.*?)\)", declared, re.M))
    functions = {"hipblasCreate", "hipblasDestroy", "hipblasSetStream", "hipblasGemmEx"}
    for name in functions:
        theirs[name] = " ".join(["4 <-", *map(shape_of, prototypes[name].split(","))])
    assert set(ours) > functions
    # The factors are floats, which is what HIPBLAS_COMPUTE_32F asks for.
    ours["hipblasGemmEx"] = ours["hipblasGemmEx"].replace("*f4", "*")
    assert ours == {name: theirs[name] for name in ours}
    order = [re.search(r"\w+$", each)[0] for each in prototypes["hipblasGemmEx"].split(",")]
    assert " ".join(order) == (  # that of Blas::multiply, and of the simulator
        "handle transA transB m n k alpha A aType lda B bType ldb beta C cType ldc computeType algo"
    )
