"""A Hugging Face Hub on loopback, with as much of its HTTP API as a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from kvfuse.format.paths import files_under

REPOSITORY = "someone/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.requests = {}, {}, []
        self.status = 200
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, folder, branch="main"):
        files = {name: file.read_bytes() for name, file in sorted(files_under(folder).items())}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def downloads(self):
        """The names of the files that were asked for."""
        found = (re.search(r"/resolve/[^/]+/(.+)", path) for path in self.requests)
        return {match[1] for match in found if match}

    def use(self, monkeypatch, cache):
        """huggingface_hub reads its environment once, at import."""
        endpoint = f"http://127.0.0.1:{self.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.status != 200:
            return self._reply(b"", hub.status)
        route = rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?"
        if not (match := re.fullmatch(route, path)):
            return self._reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = match.groups()
        revision = unquote(revision or "main")
        commit = hub.branches.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self._reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "resolve":
            return self._reply(files[name], 200, {"X-Repo-Commit": commit, "ETag": tags[name]})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self._reply(json.dumps(tree if kind == "tree" else info).encode())

    def do_HEAD(self):
        self.do_GET()

    def _reply(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
