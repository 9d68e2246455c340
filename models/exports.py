"""Real exports from each exporter, made once and kept under build/exports/.

`python -m models.exports EXPORTER,...:SOURCE,... ...` makes them ahead of use.
"""

import contextlib
import fcntl
import io
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from .exporters import RECIPES
from .families import SEEDED

CONCAT_EXPORTERS = ("optimum", "dynamo18", "dynamo23")
GENAI_EXPORTERS = ("genai-fp32", "genai-fp16", "genai-int4", "genai-int4-cpu")
EXPORTERS = (*CONCAT_EXPORTERS, *GENAI_EXPORTERS)
# These name their caches input.cache.layers.N.keys and so on.
TRANSFORMERS_EXPORTERS = ("transformers", "transformers-gqa", "transformers-static")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROOT = Path(__file__).resolve().parent.parent
_EXPORTS = _ROOT / "build" / "exports"
# optimum needs an older transformers than the other exporters, so these go before the venv's.
_OPTIMUM_PACKAGES = _ROOT / "build" / "optimum-packages"
_OPTIMUM_REQUIREMENTS = (
    "optimum-onnx==0.1.0",
    "optimum==2.1.0",
    "transformers==4.57.6",
    "huggingface_hub==0.36.2",
    "tokenizers==0.22.2",
    "requests==2.32.5",
    "urllib3==2.5.0",
    "certifi==2025.11.12",
    "charset-normalizer==3.4.4",
)


class ExportFailed(RuntimeError):
    """The exporter does not take this model."""


def export(exporter: str, source: str = "tiny") -> Path:
    """The folder that holds `source`, a family or a Hugging Face id, as `exporter` writes it."""
    if failures := export_all([(exporter, source)]):
        raise ExportFailed(f"{exporter} cannot export {source}: {failures[exporter, source]}")
    return folder_of(exporter, source)


def export_all(pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Makes the missing (exporter, source) pairs with one round of imports; says why any failed."""
    missing = [pair for pair in pairs if not is_exported(*pair)]
    if older := [pair for pair in missing if _needs_other_packages(pair[0])]:
        _export_with_optimum(older)
    failures = {pair: _try_export(*pair) for pair in missing}
    return {pair: reason for pair, reason in failures.items() if reason}


def folder_of(exporter: str, source: str) -> Path:
    if exporter not in RECIPES:
        raise ValueError(f"exporter must be one of {', '.join(RECIPES)}, not {exporter!r}")
    return _EXPORTS / source.replace("/", "--") / exporter


def is_exported(exporter: str, source: str) -> bool:
    return _is_made(folder_of(exporter, source))


def recorded_failure(exporter: str, source: str) -> str | None:
    """Why the last try at an export failed, if it did."""
    log = _log_of(exporter, source)
    return log.read_text() if log.exists() and not is_exported(exporter, source) else None


def checkpoint(source: str = "tiny") -> Path:
    """The folder that holds `source` as transformers reads it."""
    # Imported late: a finished export needs neither torch nor the network.
    if source not in SEEDED:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.txt"]))

    def write() -> None:
        from .checkpoints import write_checkpoint

        write_checkpoint(SEEDED[source], folder)

    folder = _EXPORTS / source / "checkpoint"
    return _made_once(folder, write)


def _try_export(exporter: str, source: str) -> str | None:
    """None, or the exporter's error."""
    if _needs_other_packages(exporter):
        return recorded_failure(exporter, source)
    folder, weights, output = folder_of(exporter, source), checkpoint(source), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            _made_once(folder, lambda: RECIPES[exporter](weights, folder))
    except Exception as error:  # exporters refuse with every kind of exception
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {cause}".replace(str(weights), source)[:400]
        _log_of(exporter, source).write_text(reason)
        return reason
    return None


def _log_of(exporter: str, source: str) -> Path:
    return folder_of(exporter, source).with_name(f"{exporter}.log")


def _needs_other_packages(exporter: str) -> bool:
    return exporter.startswith("optimum") and str(_OPTIMUM_PACKAGES) not in sys.path


def packages(name: str, *requirements: str) -> Path:
    """A folder that holds just these packages, to go before the venv's on PYTHONPATH."""
    folder = _ROOT / "build" / name
    pip = ("pip", "install", "--no-deps", "--no-compile", "--target", str(folder), *requirements)
    return _made_once(folder, lambda: _run(*pip))


def optimum_packages() -> Path:
    return packages(_OPTIMUM_PACKAGES.name, *_OPTIMUM_REQUIREMENTS)


def _export_with_optimum(pairs: list[tuple[str, str]]) -> None:
    optimum_packages()
    for _, source in pairs:
        checkpoint(source)
    _run(__spec__.name, *map(":".join, pairs), PYTHONPATH=str(_OPTIMUM_PACKAGES))


def _is_made(folder: Path) -> bool:
    return folder.with_name(folder.name + ".done").exists() and folder.exists()


def _made_once(folder: Path, make: Callable[[], None]) -> Path:
    """Runs `make` in one process of however many ask, and again after an interrupted try."""
    done = folder.with_name(folder.name + ".done")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(folder.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_made(folder):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make()
            done.touch()
    return folder


def _run(*arguments: str | Path, **environment: str) -> None:
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=_ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(
            f"{' '.join(command)} failed:\n{(result.stdout + result.stderr)[-4000:]}"
        )


if __name__ == "__main__":
    wanted = [
        (exporter, source)
        for exporters, sources in (argument.split(":") for argument in sys.argv[1:])
        for source in sources.split(",")
        for exporter in exporters.split(",")
    ]
    for (exporter, source), reason in export_all(wanted).items():
        print(f"{exporter} cannot export {source}: {reason}")
