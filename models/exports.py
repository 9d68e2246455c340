"""Real exports from each exporter, made once and kept under build/exports/."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CONCAT_EXPORTERS = ("optimum", "dynamo18", "dynamo23")
_GENAI_TARGETS = {
    "genai-fp32": ("fp32", "cpu"),
    "genai-fp16": ("fp16", "cuda"),
    "genai-int4": ("int4", "cuda"),
    "genai-int4-cpu": ("int4", "cpu"),
}
EXPORTERS = (*CONCAT_EXPORTERS, *_GENAI_TARGETS)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BUILD = Path(__file__).resolve().parent.parent / "build"
_EXPORTS = _BUILD / "exports"


def export(exporter: str, source: str = "tiny") -> Path:
    """The folder that holds `source`, "tiny" or a Hugging Face id, as `exporter` writes it."""
    if exporter not in EXPORTERS:
        raise ValueError(f"exporter must be one of {', '.join(EXPORTERS)}, not {exporter!r}")
    folder = _EXPORTS / source.replace("/", "--") / exporter
    return _made_once(folder, lambda: _export(exporter, checkpoint(source), folder))


def checkpoint(source: str = "tiny") -> Path:
    """The folder that holds `source` as transformers reads it."""
    # Imported late: a finished export needs neither torch nor the network.
    if source != "tiny":
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.txt"]))

    def write() -> None:
        from .tiny_llama import write_tiny_llama

        write_tiny_llama(folder)

    folder = _EXPORTS / source / "checkpoint"
    return _made_once(folder, write)


def _export(exporter: str, source: Path, folder: Path) -> None:
    if exporter == "optimum":
        command = ("-m", "optimum.exporters.onnx", "--task", "text-generation-with-past")
        _run(_optimum_python(), *command, "-m", source, folder)
    elif exporter in _GENAI_TARGETS:
        precision, provider = _GENAI_TARGETS[exporter]
        command = ("-m", "onnxruntime_genai.models.builder", "-p", precision)
        _run(
            sys.executable, *command, "-e", provider, "-i", source, "-o", folder, "-c", folder / "c"
        )
    else:
        from kvfuse.export import export_dynamo

        export_dynamo(str(source), folder, opset=int(exporter.removeprefix("dynamo")))


def _optimum_python() -> Path:
    """optimum needs an older transformers than the other exporters, so it lives apart."""
    folder = _BUILD / "optimum-venv"
    python = folder / "bin" / "python"

    def install() -> None:
        _run(sys.executable, "-m", "venv", folder)
        for requirement in ("torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0"):
            _run(python, "-m", "pip", "install", requirement)

    _made_once(folder, install)
    return python


def _made_once(folder: Path, make: Callable[[], None]) -> Path:
    """Runs `make` in one process of however many ask, and again after an interrupted try."""
    done = folder.with_name(folder.name + ".done")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make()
            done.touch()
    return folder


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-4000:]}")
