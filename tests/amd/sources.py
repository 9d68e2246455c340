"""The source that the provider writes for a model on each chip, without compiling it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.provider.vendors import idle_compiler, idle_gpu_environment

from .chips import CHIPS

_PLAN = """
import os, sys, kvfuse, onnx, onnxruntime
cache, chips, *models = sys.argv[1:]
for model in models:
    is_decoder = onnx.load(model, load_external_data=False).graph.output[0].name == "logits"
    for index, chip in enumerate(chips.split()):
        os.environ["KVFUSE_CACHE"] = f"{cache}/{chip}"
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("ep.kvfuse.monokernel", "on" if is_decoder else "off")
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


def planned_kernels(models, folder):
    """For each chip, the kernels of all the models."""
    environment = idle_gpu_environment(" ".join(f"{c.name}/{c.multiprocessors}" for c in CHIPS))
    paths = [str(idle_compiler()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    names = " ".join(chip.name for chip in CHIPS)
    subprocess.run(
        [sys.executable, "-c", _PLAN, folder, names, *models],
        env=environment | {"LD_LIBRARY_PATH": ":".join(paths)},
        check=True,
    )
    return {chip: kernels_in(Path(folder, chip.name)) for chip in CHIPS}


def kernels_in(cache):
    kernels = set()
    for path in cache.glob("kernels/*.hip"):
        source = path.read_text()
        headers = source[: _DEFINITION.search(source).start()]
        kernels |= {Kernel(headers, *parts) for parts in _DEFINITION.findall(source)}
    return kernels
