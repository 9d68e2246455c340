"""Compiles a source for an AMD chip, and reads what the code object says of each kernel."""

import os
import re
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

from tests.support.provider.vendors import conda_packages, hiprtc_libraries

LLVM_VERSION = "21.1.8"
OPTIONS = ("-std=c++17", "-O3", "-ftrivial-auto-var-init=zero")  # as in runtime/device/compiler.cpp

_HIPRTC = """
import sys
from ctypes import *
library, *options = sys.argv[1:]
hiprtc, program, size = CDLL(library), c_void_p(), c_size_t()
hiprtc.hiprtcCreateProgram(byref(program), sys.stdin.buffer.read(), b"kvfuse.hip", 0, None, None)
words = (c_char_p * len(options))(*map(str.encode, options))
failed = hiprtc.hiprtcCompileProgram(program, len(words), words)
what = "hiprtcGetProgramLog" if failed else "hiprtcGetCode"
getattr(hiprtc, what + "Size")(program, byref(size))
result = create_string_buffer(size.value)
getattr(hiprtc, what)(program, result)
(sys.stderr if failed else sys.stdout).buffer.write(result.raw)
sys.exit(failed)
"""
_HIPRTC_HEADER = """
import sys
from ctypes import *
library = CDLL(sys.argv[1])
size = c_uint.in_dll(library, "__hipRTC_header_size").value
sys.stdout.buffer.write((c_char * size).in_dll(library, "__hipRTC_header").value)
"""


class Code(NamedTuple):
    scratch_bytes: int  # of a thread: spilled registers, and arrays that did not stay in registers
    shared_bytes: int
    instructions: Counter

    def count(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))


def _run(*command, source=b"", **variables):
    result = subprocess.run(command, input=source, capture_output=True, env=os.environ | variables)
    if result.returncode:
        raise RuntimeError(f"exit status {result.returncode}\n{result.stderr.decode()}")
    return result.stdout


def _llvm():
    tools = (f"{name} ={LLVM_VERSION}" for name in ("clang-21", "lld", "llvm-tools-21"))
    return conda_packages(f"llvm-{LLVM_VERSION}", *tools, "rocm-device-libs =6.4.3")


def _with_hiprtc(source, chip):
    standard_library, hiprtc = hiprtc_libraries()
    command = [sys.executable, "-S", "-c", _HIPRTC, hiprtc, f"--offload-arch={chip}", *OPTIONS]
    return _run(*command, source=source, LD_PRELOAD=str(standard_library))


def _with_clang(source, chip):
    """With hipRTC's own header and mathematics library, which do not depend on the chip."""
    builtins = hiprtc_libraries()[-1].with_name("libhiprtc-builtins.so")
    header = _run(sys.executable, "-S", "-c", _HIPRTC_HEADER, builtins)
    flags = f"-x hip --offload-arch={chip} --cuda-device-only --no-gpu-bundle-output -nogpuinc"
    flags += " -nogpulib -D__HIPCC_RTC__ -w -c - -o -"
    libraries = ("ocml", "ockl", "oclc_isa_version_950", "oclc_wavefrontsize64_on")
    libraries += ("oclc_daz_opt_off", "oclc_finite_only_off", "oclc_unsafe_math_off")
    libraries += ("oclc_correctly_rounded_sqrt_on", "oclc_abi_version_600")
    (bitcode,) = _llvm().glob("**/amdgcn/bitcode")
    links = [
        word
        for name in libraries
        for word in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", bitcode / f"{name}.bc")
    ]
    return _run(_llvm() / "bin/clang-21", *flags.split(), *OPTIONS, *links, source=header + source)


def compile_for(chip, source):
    """The hipRTC that conda-forge has does not know gfx950, and crashes on it."""
    return (_with_clang if chip == "gfx950" else _with_hiprtc)(source.encode(), chip)


def read_code(path, disassembles):
    """The Code of each kernel, by name. Disassembly takes a third as long as compiling."""
    notes = _run(_llvm() / "bin/llvm-readelf-21", "--notes", path).decode()
    listing = _run(_llvm() / "bin/llvm-objdump-21", "-d", path).decode() if disassembles else ""
    bodies = dict(re.findall(r"^\w+ <(\w+)>:\n(.*?)(?:\n\n|\Z)", listing, re.M | re.S))
    kernels = {}
    for entry in re.split(r"^  - ", notes.partition("amdhsa.kernels:")[2], flags=re.M)[1:]:
        if fields := dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.M)):
            sizes = ("private_segment_fixed_size", "group_segment_fixed_size")
            instructions = Counter(re.findall(r"^\t(\w+)", bodies.get(fields["name"], ""), re.M))
            kernels[fields["name"]] = Code(*(int(fields[size]) for size in sizes), instructions)
    return kernels
