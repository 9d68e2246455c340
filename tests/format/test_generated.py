"""The C++ signatures, the registries and docs/ops.md agree with the ops' definitions."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_generated_file_is_stale():
    files = runpy.run_path(ROOT / "custom_ops/generate.py")["files"]()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "run python custom_ops/generate.py"
    assert set((ROOT / "custom_ops/generated").iterdir()) <= files.keys()
