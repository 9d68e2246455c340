"""The source that the provider writes for a model on each chip, without compiling it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.provider.vendors import idle_compiler, idle_driver, idle_gpu_environment

_PLAN = """
import os, sys, kvfuse, onnx, onnxruntime
cache, chips, *models = sys.argv[1:]
for model in models:
    graph = onnx.load(model, load_external_data=False).graph
    is_decoder = graph.output[0].name == "logits"
    # By default, a model with states never gets the monokernel.
    is_single = is_decoder and not any(each.name.endswith("_state") for each in graph.input)
    for index, chip in enumerate(chips.split()):
        os.environ["KVFUSE_CACHE"] = f"{cache}/{chip}"
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("ep.kvfuse.monokernel", "on" if is_single else "off")
        kvfuse.session(model, f"gpu:{index}", options, samples=is_decoder)
"""
_DEFINITION = re.compile(
    r'namespace kvfuse \{\nextern "C" (.*?\)) (\w+)_\d+\((.*?)\) \{ (.*?) \}\n\}\n', re.S
)


class Kernel(NamedTuple):
    headers: str
    qualifiers: str
    function: str
    parameter: str
    body: str

    def definition(self, name):
        declaration = f'extern "C" {self.qualifiers} {name}({self.parameter})'
        return f"namespace kvfuse {{ {declaration} {{ {self.body} }} }}\n"


def planned_kernels(models, chips, folder):
    """For each chip, the kernels of all the models. ORT takes eight chips at most."""
    environment = idle_gpu_environment(" ".join(f"{c.name}/{c.multiprocessors}" for c in chips))
    paths = [idle_compiler(), idle_driver() / "lib", *os.environ.get("LD_LIBRARY_PATH", "").split()]
    environment["LD_LIBRARY_PATH"] = ":".join(map(str, paths))
    environment["CUDA_PATH"] = str(idle_compiler())  # which comes before NVRTC's wheel
    names = " ".join(chip.name for chip in chips)
    subprocess.run(
        [sys.executable, "-c", _PLAN, folder, names, *models], env=environment, check=True
    )
    return {chip: kernels_in(Path(folder, chip.name)) for chip in chips}


def kernels_in(cache):
    kernels = set()
    for path in cache.glob("kernels/*.hip"):
        source = path.read_text()
        headers = source[: _DEFINITION.search(source).start()]
        kernels |= {Kernel(headers, *parts) for parts in _DEFINITION.findall(source)}
    return kernels
