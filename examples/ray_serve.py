"""Runs replicas of `kvfuse serve`'s app behind Ray Serve's one address, until Ctrl-C."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

import ray
from fastapi import FastAPI
from ray import serve

import kvfuse
from kvfuse.server import create_app


@serve.deployment(max_ongoing_requests=1024, graceful_shutdown_timeout_s=600)
@serve.ingress()
class Replica:
    def __init__(self, model: Path, device: str, threads: int, api_key: str | None) -> None:
        self.server = create_app(kvfuse.LLM(model, device, threads), model.name, api_key)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.server


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a rewritten folder, at the same path on every node")
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--cpus", type=int, default=1, help="the threads of each replica")
parser.add_argument("--gpus", action="store_true", help="give each replica a GPU")
parser.add_argument("--host", default="127.0.0.1", help="any other needs KVFUSE_API_KEY")
parser.add_argument("--port", type=int, default=8000)
args = parser.parse_args()
key = os.environ.get("KVFUSE_API_KEY") or None
if args.host != "127.0.0.1" and not key:
    parser.error("--host needs a key in KVFUSE_API_KEY")

ray.init(include_dashboard=False)  # RAY_ADDRESS names a running cluster
serve.start(http_options={"host": args.host, "port": args.port})
resources = {"num_cpus": 0, "num_gpus": 1} if args.gpus else {"num_cpus": args.cpus}
replicas = Replica.options(num_replicas=args.replicas, ray_actor_options=resources)
app = replicas.bind(args.model.resolve(), "gpu" if args.gpus else "cpu", args.cpus, key)
with suppress(KeyboardInterrupt):
    serve.run(app, blocking=True)
