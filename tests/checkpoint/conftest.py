"""A Hub of our own on 127.0.0.1, which the real client is pointed at."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.checkpoint.files import PASS, as_bytes

_API = re.compile(r"/api/models/([^/]+/[^/?]+)(?:/(revision|tree)/([^/?]+))?.*")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, asked = self.server.hub, _API.fullmatch(self.path) or _FILE.fullmatch(self.path)
        for part, fault in hub.faults.items():
            if part in f"{self.command} {self.path}" and fault(self) is not PASS:
                return None
        if hub.status or not asked:
            return self.reply(hub.status or 404)
        name, what, revision = asked[1], asked[2], asked[3] or "main"
        if (name, "main") not in hub.revisions:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if (name, revision) not in hub.revisions:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.revisions[name, revision]
        if what == "tree":
            rows = [
                {"type": "file", "path": p, "size": len(b), "oid": "0"} for p, b in files.items()
            ]
            return self.reply(200, json.dumps(rows).encode())
        if what != "resolve":
            return self.reply(200, json.dumps({"id": name, "sha": commit}).encode())
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, X_Error_Code="GatedRepo")
        return self.send_file(asked[4], files[asked[4]], commit)

    do_HEAD = do_GET

    def send_file(self, file, body, commit):
        hub, wanted = self.server.hub, re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or "")
        if hub.weights_status and file.endswith(".safetensors"):
            return self.reply(hub.weights_status)
        tag, ranged = hashlib.sha256(body).hexdigest(), wanted and hub.honours_ranges
        body = body[: int(wanted[1]) + 1] if ranged else body
        if self.command == "GET":
            hub.sent[file] = max(hub.sent.get(file, 0), len(body))
        return self.reply(206 if ranged else 200, body, ETag=f'"{tag}"', X_Repo_Commit=commit)


class Hub:
    token = "hf_made_up"

    def __init__(self, unplug):
        self.revisions, self.gated, self.sent = {}, set(), {}
        self.status, self.weights_status, self.honours_ranges = 0, 0, True
        self.unplug = unplug
        self.faults = {}  # Each answers the requests that hold its key, unless it returns PASS.

    def add(self, name, files, revision="main"):
        files = {file: as_bytes(content) for file, content in files.items()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.revisions[name, revision] = self.revisions[name, commit] = commit, files
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    def point_at(port):
        address = f"http://127.0.0.1:{port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH"):
        monkeypatch.setattr(constants, name, str(tmp_path / name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        server.hub = Hub(lambda: point_at(deaf.getsockname()[1]))
        server.handle_error = lambda *_: None  # a client may hang up once it has enough
        point_at(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.daemon_threads, server.block_on_close = True, False
        yield server.hub
        server.shutdown()
