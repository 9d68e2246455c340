"""What kvfuse finds on this machine, and the one thing to do about whatever is missing."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

from .. import store
from ..format.errors import Error
from ..session import devices, runtime
from ..session.libraries import library_path
from ..version import __version__
from .self_test import GpuReport, check_gpu

_EXTRAS = {
    "kvfuse serve": ("fastapi", "prometheus-client", "uvicorn"),
    "Exporting": ("torch", "transformers"),
    "kvfuse.optimum": ("optimum-onnx",),
    "Plots": ("matplotlib",),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    found: bool
    detail: str  # what was found, or else what to do
    required: bool = False  # whether no model runs without it


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def can_run(self) -> bool:
        return all(finding.found for finding in self.findings if finding.required)

    def __str__(self) -> str:
        def line(finding: Finding) -> str:
            state = "ok" if finding.found else "ERROR" if finding.required else "absent"
            return f"{state:7}{finding.subject:17}{finding.detail}"

        return "\n".join(map(line, self.findings))


@dataclass(frozen=True)
class SelfTest(Diagnosis):
    gpus: list[GpuReport]

    @property
    def passed(self) -> bool:
        return all(result.passed for gpu in self.gpus for result in gpu.results)

    def __str__(self) -> str:
        results = (result for gpu in self.gpus for result in gpu.results)
        verdicts = [r.passed for r in results if r.error is not None or not r.passed]
        summary = f"{sum(verdicts)} of {len(verdicts)} cases passed."
        return "\n\n".join([super().__str__(), *map(str, self.gpus), summary])


def self_test(announce: Callable[[str], None]) -> SelfTest:
    reports = [check_gpu(gpu, announce) for gpu in first_of_each_kind()]
    return SelfTest(diagnose().findings, reports)


def first_of_each_kind() -> list[devices.Device]:
    try:
        gpus = devices.gpus()
    except Error as error:
        raise Error(f"the self-test needs a usable GPU: {error}") from error
    kinds: dict[tuple[str, str], devices.Device] = {}
    for gpu in gpus:
        kinds.setdefault((gpu.name, gpu.architecture), gpu)
    return list(kinds.values())


def diagnose() -> Diagnosis:
    python = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    findings = [Finding("kvfuse", True, f"{__version__}, {python}"), *_onnxruntime()]
    findings += [*_gpus(), *_extras(), Finding("Store", True, str(store.root()))]
    return Diagnosis(findings)


def _onnxruntime() -> Iterator[Finding]:
    try:
        ort = runtime.onnxruntime()
    except Error as error:
        yield Finding("ONNX Runtime", False, str(error), required=True)
        return
    wheels = runtime.wheels()
    providers = ", ".join(
        name.removesuffix("ExecutionProvider") for name in ort.get_available_providers()
    )
    yield Finding("ONNX Runtime", True, f"{ort.__version__} ({', '.join(wheels)}): {providers}")
    if len(wheels) > 1:
        remedy = f"pip uninstall {' '.join(wheels)}, and install one again"
        yield Finding("One ORT wheel", False, f"they overwrite each other's files: {remedy}")
    try:
        ort.SessionOptions().register_custom_ops_library(library_path())
    except Exception as error:  # ORT's exceptions share no narrower base
        yield Finding("CPU kernels", False, runtime.cause(error), required=True)
    else:
        yield Finding("CPU kernels", True, library_path())


def _gpus() -> Iterator[Finding]:
    try:
        for subject, found, detail in devices.vendor_software():
            yield Finding(subject, found, detail)
        for gpu in devices.gpus():
            yield Finding(gpu.id, True, f"{gpu.name} ({gpu.architecture})")
    except Error as error:
        yield Finding("GPU", False, str(error))


def _extras() -> Iterator[Finding]:
    for subject, names in _EXTRAS.items():
        try:
            versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
        except metadata.PackageNotFoundError:
            yield Finding(subject, False, f"pip install {' '.join(names)}")
        else:
            yield Finding(subject, True, versions)
