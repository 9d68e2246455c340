"""The examples for Ray, each on a new cluster that talks only to itself."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest
import tokenizers

from tests.support.api import foreign, stock
from tests.support.api.manual import ROOT

# No setting keeps a Serve replica from opening its gRPC port on every address.
SITE = """
from ray._common import tls_utils

add = tls_utils.add_port_to_grpc_server
tls_utils.add_port_to_grpc_server = lambda server, at: add(server, at.replace("[::]", "127.0.0.1"))
"""
COMPILE_AGENT = """
from ray.dashboard import agent, utils

utils.get_all_modules(utils.DashboardAgentModule)
"""
LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


@pytest.fixture
def private_ray():
    """The variables for such a cluster. Check them on an upgrade."""
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket's name
        home = Path(folder)
        # Without this file, Ray asks the clouds' metadata addresses even if usage reports are off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": folder,
            "PYTHONPATH": foreign.python_path("ray"),
            "PYTHONDONTWRITEBYTECODE": "",  # or each of its processes would compile all of Ray
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it means loopback only
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "TPU": 0}',  # a TPU is described by metadata
            "RAY_TMPDIR": folder,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def continuation(folder, prompt):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.decode(stock.greedy(tokenizer.encode(prompt).ids, 5))


def listening_addresses(home):
    """Of the processes that have this HOME, as /proc spells them."""
    links = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"HOME={home}".encode() in (process / "environ").read_bytes().split(b"\0"):
                links |= {file.readlink().name for file in (process / "fd").iterdir()}
    tables = (table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    listening = {f"socket:[{row[9]}]": row[1] for row in rows if row[3] == "0A"}
    return {listening[link].split(":")[0] for link in links & listening.keys()}


def test_ray_data(rewritten, private_ray, tmp_path):
    prompts = ["One prompt", "Two", "A third", "Fourth", "5"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), "utf-8-sig", newline="\r\n")
    arguments = rewritten(), tmp_path / "prompts.txt", "--tokens=5", "--batch=2"
    out = foreign.run(sys.executable, ROOT / "examples" / "ray_data.py", *arguments, **private_ray)
    rows = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert sorted((row["prompt"], row["continuation"]) for row in rows) == sorted(
        (prompt, continuation(rewritten(), prompt)) for prompt in prompts
    )


def test_ray_serve(rewritten, private_ray, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    private_ray["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{foreign.python_path('ray', 'ray-serve')}"
    # Ray gives its agent only seconds to start, which is too few to compile it on a busy machine.
    foreign.run(sys.executable, "-c", COMPILE_AGENT, **private_ray)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder, url = rewritten(), f"http://127.0.0.1:{port}"
    command = [sys.executable, ROOT / "examples" / "ray_serve.py", folder, f"--port={port}"]
    command[:0] = ["env", "--default-signal=INT"]  # a background job inherits that it is ignored
    environment = os.environ | private_ray | {"KVFUSE_API_KEY": "secret"}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)

    def complete(prompt):
        options = {"max_tokens": 5, "temperature": 0, "stream": True}
        chunks = client.completions.create(model=folder.name, prompt=prompt, **options)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = []
            is_ready = any(log.append(line) or "is ready at" in line for line in process.stderr)
            assert is_ready, "".join(log)
            prompts = [f"Prompt {index}" for index in range(24)]
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(complete, prompts)) == [
                    continuation(folder, prompt) for prompt in prompts
                ]
            metrics = httpx.get(f"{url}/metrics", headers={"Authorization": "Bearer secret"}).text
            share = float(metrics.split("\nkvfuse_requests_total ")[1].split()[0])
            assert 0 < share < len(prompts)  # each replica counts its own
            assert httpx.get(f"{url}/v1/models").status_code == 401
            addresses = listening_addresses(private_ray["HOME"])
            assert addresses
            assert addresses <= set(LOOPBACK)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.communicate(timeout=120)
            finally:
                process.terminate()
    assert process.returncode == 0
