"""quick.txt, the tests of `make test-quick`, reaches every part and names only tests that exist."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
QUICK = ROOT / "tests" / "quick.txt"


def test_every_folder_has_a_quick_test():
    files = (ROOT / line.partition("::")[0] for line in QUICK.read_text().splitlines())
    folders = {path.parent for path in ROOT.glob("tests/**/test_*.py")}
    assert folders == {path.parent for path in files}


def test_pytest_finds_each_entry():
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", f"@{QUICK}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + result.stdout[-2000:]
