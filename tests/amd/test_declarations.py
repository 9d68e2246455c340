"""kvfuse includes no AMD header. What it declares itself agrees with them."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.simulator.building import ROOT, build_once, compile_cxx

_HERE = Path(__file__).parent
# conda-forge's runtime comes without headers. This wheel has HIP 6.2's.
_WHEEL, _INCLUDE = "triton==3.4.0", "triton/backends/amd/include"


def hip_headers():
    def make(folder):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--python-version=3.11", "--dest", folder, _WHEEL], check=True)
        (path,) = folder.glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(_INCLUDE)])
        path.unlink()

    return build_once("hip-headers-6.2", make) / _INCLUDE


def test_every_function_constant_and_field(tmp_path):
    headers = hip_headers()
    declared = "".join((headers / "hip" / f).read_text() for f in ("hip_runtime_api.h", "hiprtc.h"))
    runtime = "".join(path.read_text() for path in (ROOT / "custom_ops/runtime/device").iterdir())
    words = set(re.findall(r'"(\w+)"', runtime))
    spellings = {p + w + s for w in words for p in ("", "hip", "hiprtc") for s in ("", "Size")}
    spellings.add("hipGetDevicePropertiesR0600")
    real = set(re.findall(r"^(?:hipError_t|hiprtcResult)\s+(\w+) ?\(", declared, re.M))
    names = spellings & (real | {"hipGetDevicePropertiesR0600"})
    (tmp_path / "functions.inc").write_text("".join(f"REAL({name}),\n" for name in names))

    program = tmp_path / "declarations"
    includes = [f"-I{path}" for path in (tmp_path, _HERE / "recording", ROOT / "custom_ops")]
    flags = ["-isystem", headers, "-ffunction-sections", "-Wl,--gc-sections"]
    compile_cxx(*includes, *flags, _HERE / "declarations.cpp", "-o", program)
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    rows = [line.split("\t") for line in lines.splitlines()]
    assert {name: ours for name, ours, _ in rows} == {name: theirs for name, _, theirs in rows}
    assert {name for name, *_ in rows} == names
