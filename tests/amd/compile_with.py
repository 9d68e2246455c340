"""Gives its standard input to a vendor's library, and writes the machine code.

    python -S compile_with.py hiprtc|nvrtc LIBRARY OPTION...     for source
    python -S compile_with.py llvm LIBRARY CHIP                  for bitcode

It is a process of its own, because the libraries crash, and compile one thing at a time.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p


def run_time_compiler(prefix, library, source, options):
    def call(name, *arguments):
        return getattr(library, prefix + name)(*arguments)

    program, size = c_void_p(), c_size_t()
    call("CreateProgram", byref(program), source, b"kvfuse.hip", 0, None, None)
    failed = call("CompileProgram", program, len(options), (c_char_p * len(options))(*options))
    what = "GetProgramLog" if failed else {"hiprtc": "GetCode", "nvrtc": "GetCUBIN"}[prefix]
    call(what + "Size", program, byref(size))
    call(what, program, result := ctypes.create_string_buffer(size.value))
    if failed:
        sys.exit(result.value.decode())
    return result.raw


def llvm(library, bitcode, chip):
    """Its optimiser and back end, at -O3."""

    def call(name, *arguments):
        function = getattr(library, "LLVM" + name)
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def check(name, *arguments):
        if getattr(library, "LLVM" + name)(*arguments):
            sys.exit(f"LLVM{name} failed: {message.value}")

    triple, aggressive, position_independent, as_object = b"amdgcn-amd-amdhsa", 3, 2, 1
    module, target, code, message = c_void_p(), c_void_p(), c_void_p(), c_char_p()
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        call("InitializeAMDGPU" + part)
    buffer = call("CreateMemoryBufferWithMemoryRange", bitcode, c_size_t(len(bitcode)), b"", 0)
    check("ParseBitcode2", buffer, byref(module))
    check("GetTargetFromTriple", triple, byref(target), byref(message))
    machine = call(
        "CreateTargetMachine", target, triple, chip, b"", aggressive, position_independent, 0
    )
    call("SetModuleDataLayout", module, call("CreateTargetDataLayout", machine))
    passes = call("CreatePassBuilderOptions")
    call("PassBuilderOptionsSetSLPVectorization", passes, 1)  # as clang does
    check("RunPasses", module, b"default<O3>", machine, passes)
    check(
        "TargetMachineEmitToMemoryBuffer", machine, module, as_object, byref(message), byref(code)
    )
    return ctypes.string_at(call("GetBufferStart", code), call("GetBufferSize", code).value)


if __name__ == "__main__":
    kind, path, *words = sys.argv[1:]
    given = ctypes.CDLL(path), sys.stdin.buffer.read()
    options = [word.encode() for word in words]
    code = llvm(*given, *options) if kind == "llvm" else run_time_compiler(kind, *given, options)
    sys.stdout.buffer.write(code)
