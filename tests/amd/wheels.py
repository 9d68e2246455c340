"""Files from wheels that AMD and others publish, unpacked under build/."""

import subprocess
import sys
import zipfile

from tests.simulator.building import build_once, digest


def unpacked(*requirements, prefixes=("",), python=None):
    """A folder with those of the wheels' files whose names start with one of `prefixes`."""
    python = python or "{}.{}".format(*sys.version_info)

    def make(folder):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*pip, f"--python-version={python}", *requirements], check=True)
        for path in list(folder.glob("*.whl")):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(prefixes)])
            path.unlink()

    return build_once(f"wheels/{digest([], *requirements, *prefixes, python)}", make)
