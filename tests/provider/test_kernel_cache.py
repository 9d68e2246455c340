"""Compiled kernels are kept on disk, and a bad cache costs only a compile."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import kvfuse
from tests.simulator import faults
from tests.simulator.building import ROOT, compile_cxx
from tests.simulator.trace import tracing
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import Sequences
from tests.support.provider.decoders import DECODERS, Conversation
from tests.support.provider.vendors import (
    idle_compiler,
    idle_driver,
    idle_gpu_environment,
    without_drivers,
)

MODEL = AttentionModel([Layer("fp32", heads=1, kv_heads=1, size=8)], extras=())
WIDER = AttentionModel([Layer("fp32", heads=1, kv_heads=1, size=16)], extras=())
_OPEN_WHEN_TOLD = """
import sys, kvfuse, onnxruntime
input("ready\\n")
kvfuse.session(sys.argv[1], "gpu:0")
"""
# The real cache around a compiler whose options are the program's arguments, and whose binary is
# a process's id.
_CACHE_WITH_OPTIONS = """
#include <unistd.h>
#include <iostream>
#include "runtime/device/cache_files.cpp"
#include "runtime/device/dealing.cpp"
#include "runtime/device/kernel_cache.cpp"
using namespace kvfuse::gpu;
using std::string;
std::vector<string> given;
Library::Library(void*) {}
const string& kvfuse::gpu::all_kernel_headers() { static string none; return none; }
string kvfuse::gpu::kernel_headers_for(const string&) { return ""; }
string Library::release() const { return ""; }
Compiler::Compiler(Vendor vendor, const Library& library) : vendor_(vendor), library_(library) {}
std::vector<string> Compiler::options(const string&) const { return given; }
string Compiler::compile(const string&, const string&) const { return std::to_string(getpid()); }
int main(int count, char** arguments) {
  given.assign(arguments + 1, arguments + count);
  const Compiler compiler(Vendor::kAmd, Library(nullptr));
  std::cout << compile_cached(compiler, {"", {{"name", "source"}}}, "gfx1100", nullptr)[0].binary;
}
"""


def run_with(cache, device="gpu:0"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFUSE_CACHE", str(cache))
        Sequences(MODEL, kvfuse.session(MODEL.rewritten, device), [3], 4).step(1)


def entries(cache):
    """A file that was written again has another inode."""
    return {path.name: path.stat().st_ino for path in cache.glob("kernels/*")}


def kinds(names):
    return sorted({name.rpartition(".")[2] for name in names})


def compiled(cache):
    """The kernels of each module."""
    sources = (path.read_text() for path in cache.glob("kernels/*.hip"))
    return [re.findall(r"__launch_bounds__\(.*?\) (\w+)", source) for source in sources]


@pytest.fixture(scope="session")
def first_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    run_with(folder)
    return folder


@pytest.fixture
def cache(first_cache, tmp_path):
    return shutil.copytree(first_cache, tmp_path / "cache")


def test_a_second_session_reads_the_first_one_s_binary(cache):
    before = entries(cache)
    assert kinds(before) == ["bin", "hip", "kernel"]
    run_with(cache)
    assert entries(cache) == before


@pytest.mark.simulator
def test_only_another_architecture_compiles_again(cache):
    for device, compiles in [("gpu:0", 0), ("gpu:1", 1), ("gpu:1", 0)]:
        with tracing() as trace:
            run_with(cache, device)
        assert trace.kinds().count("compile") == compiles


@pytest.mark.simulator
def test_a_tile_s_height_is_compiled_by_the_first_step_that_needs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFUSE_CACHE", str(tmp_path))
    model = DECODERS["fp16"]

    def compiled_by(session, tokens):
        before = {name for module in compiled(tmp_path) for name in module}
        Conversation(model, kvfuse.KVCache(session, 1, 64)).step(tokens)
        names = [name for module in compiled(tmp_path) for name in module if name not in before]
        return {name.rpartition("_")[0] for name in names}

    first = kvfuse.session(model.rewritten, "gpu:0")
    assert not any("staged" in name for module in compiled(tmp_path) for name in module)
    assert compiled_by(first, 1) == compiled_by(first, 3) == set()
    with faults.failing_compiles(), pytest.raises(kvfuse.Error, match="told to refuse"):
        compiled_by(first, 20)
    for source in tmp_path.glob("kernels/*.hip"):
        if not source.with_suffix(".bin").exists():
            source.unlink()
    assert compiled_by(first, 20) == {"project_staged"}
    with faults.failing_compiles():
        compiled_by(first, 21)
        compiled_by(kvfuse.session(model.rewritten, "gpu:0"), 20)


def test_a_kernel_that_two_models_share_is_compiled_once(cache):
    before = sum(map(len, compiled(cache)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFUSE_CACHE", str(cache))
        Sequences(WIDER, kvfuse.session(WIDER.rewritten, "gpu:0"), [3], 4).step(1)
    names = [name for module in compiled(cache) for name in module]
    assert before < len(names) == len(set(names)) < 2 * before


@without_drivers
def test_nvrtc_gets_a_module_for_each_core_without_unrelated_headers(tmp_path):
    environment = idle_gpu_environment("sm_90") | {"CUDA_PATH": str(idle_compiler())}
    environment["LD_LIBRARY_PATH"] = str(idle_driver() / "lib")
    cores, kernels = sorted(os.sched_getaffinity(0))[:2], []
    for count in range(1, len(cores) + 1):
        cache = tmp_path / str(count)
        program = f"import os; os.sched_setaffinity(0, {cores[:count]})" + _OPEN_WHEN_TOLD
        command = [sys.executable, "-c", program, MODEL.rewritten]
        variables = environment | {"KVFUSE_CACHE": str(cache)}
        subprocess.run(command, input=b"\n", env=variables, check=True)
        assert len(compiled(cache)) == count
        assert not any("void delta_step(" in file.read_text() for file in cache.glob("*/*.hip"))
        kernels.append(sorted(name for module in compiled(cache) for name in module))
    assert kernels[0] == kernels[-1]


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_binary_is_replaced(cache, damage):
    binary = min(cache.glob("kernels/*.bin"))
    content = bytearray(binary.read_bytes())
    content[len(content) // 2] ^= 1
    binary.write_bytes(content[:9] if damage == "cut" else content)
    before = entries(cache)
    run_with(cache)
    after = entries(cache)
    assert any(name.endswith(".bin") and after[name] != before.get(name) for name in after)
    run_with(cache)
    assert entries(cache) == after


def test_two_processes_that_write_one_entry_at_once_leave_it_whole(tmp_path):
    command = [sys.executable, "-c", _OPEN_WHEN_TOLD, MODEL.rewritten]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"KVFUSE_CACHE": str(tmp_path)}
    writers = [subprocess.Popen(command, env=environment, **pipes) for _ in range(2)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        assert b"cannot write" not in writer.communicate()[1]
        assert writer.returncode == 0
    written = entries(tmp_path)
    assert kinds(written) == ["bin", "hip", "kernel"]
    run_with(tmp_path)
    assert entries(tmp_path) == written


def test_another_release_of_hiprtc_compiles_again(tmp_path):
    counts = []
    for release in ("6.3", "6.4"):
        library = tmp_path / release / f"libhiprtc.so.{release}"
        library.parent.mkdir()
        shutil.copy(idle_compiler() / "libhiprtc.so", library)
        library.with_name("libhiprtc.so").symlink_to(library)
        variables = {"KVFUSE_CACHE": str(tmp_path), "LD_LIBRARY_PATH": str(library.parent)}
        command = [sys.executable, "-c", _OPEN_WHEN_TOLD, MODEL.rewritten]
        environment = idle_gpu_environment("gfx1100") | variables
        subprocess.run(command, input=b"\n", env=environment, check=True)
        counts.append(len(entries(tmp_path)))
    assert counts[1] == 2 * counts[0] > 0


def test_other_compiler_options_compile_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFUSE_CACHE", str(tmp_path))
    source, program = tmp_path / "cache.cpp", tmp_path / "cache"
    source.write_text(_CACHE_WITH_OPTIONS)
    compile_cxx(f"-I{ROOT / 'custom_ops'}", source, "-o", program)
    first, other, more, again = (
        subprocess.check_output([program, *options.split()])
        for options in ("-O3", "-O2", "-O3 -g", "-O3")
    )
    assert len({first, other, more}) == 3
    assert again == first


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, capfd):
    (tmp_path / "file").touch()
    run_with(tmp_path / "file")
    assert f'cannot write to "{tmp_path / "file" / "kernels"}"' in capfd.readouterr().err
