"""Unpacks conda-forge's onnxruntime-cpp into a folder, for its headers: no wheel has them."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, install

# The headers are the same on every platform, and nothing else in the package is used.
PACKAGE = "onnxruntime-cpp ==1.24.2 hc421db2_0_cpu"
SHA256 = "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c"


async def fetch(folder: Path) -> None:
    found = await Gateway().query(["conda-forge"], ["linux-64"], [PACKAGE], recursive=False)
    records = [
        record
        for records in found
        for record in records
        if record.sha256 is not None and record.sha256.hex() == SHA256
    ]
    if not records:
        sys.exit(f"conda-forge has no {PACKAGE} with the pinned checksum; set KVFUSE_ORT_INCLUDE")
    await install(records[:1], folder, show_progress=False)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    if not (target / "include").exists():
        asyncio.run(fetch(target))
        os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
