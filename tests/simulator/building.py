"""Builds what tests need on demand, once, under build/."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = (ROOT / "build").resolve()
CXX = shlex.split(os.environ.get("CXX", "c++"))


def digest(files, *words):
    parts = [*(path.read_bytes() for path in sorted(files)), *(str(w).encode() for w in words)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def build_once(name, make):
    """The folder build/`name`, filled by `make(folder)`. Parallel test workers share one build."""
    folder = BUILD / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".complete").touch()
    return folder


def compile_cxx(*arguments):
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*CXX, *flags, *map(str, arguments), "-ldl", "-pthread"], check=True)
