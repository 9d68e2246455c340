"""Runs the suites, each in a process that has its wheel.

`python -m tests.rocm [SUITE [PYTEST'S OPTIONS]]`. With `--gpu`, the real ROCm takes the place of
the simulator and the stand-in.
"""

import os
import subprocess
import sys
from pathlib import Path

from fixtures.exports import optimum_packages

from .installation import MIGRAPHX_WHEEL, ROCM_WHEEL, stand_in, wheel_folder

SUITES = {
    "session": ROCM_WHEEL,
    "own_session": ROCM_WHEEL,
    "optimum": ROCM_WHEEL,
    "migraphx": MIGRAPHX_WHEEL,
}


def passes(suite, options):
    packages = [wheel_folder(SUITES[suite]), *([optimum_packages()] if suite == "optimum" else [])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, packages))}
    if "--gpu" not in options:
        variables["LD_LIBRARY_PATH"] = str(stand_in())
    file = Path(__file__).with_name(f"{suite}_suite.py")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-q", file, *options]
    return subprocess.run(command, env=os.environ | variables).returncode == 0


def main(arguments):
    is_chosen = bool(arguments) and arguments[0] in SUITES
    suites, options = (arguments[:1], arguments[1:]) if is_chosen else (SUITES, arguments)
    failed = [suite for suite in suites if not passes(suite, options)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main(sys.argv[1:])
