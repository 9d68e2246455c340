"""optimum needs an older transformers, so its tests run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

from fixtures.exports import optimum_packages


def test_optimum(pytestconfig):
    suite = Path(__file__).with_name("optimum_suite.py")
    gpu = ["--gpu"] if pytestconfig.getoption("--gpu") else []
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--disable-plugin-autoload",
            suite,
            *gpu,
        ],
        env=os.environ | {"PYTHONPATH": str(optimum_packages())},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
