"""A loopback stand-in for the Hugging Face hub."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "stand-in-hub-token"
_INFO = re.compile(r"/api/models/(.+?)(?:/revision/(.+))?")
_FILE = re.compile(r"/(.+?)/resolve/([^/]+)/(.+)")


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def safetensors(size, fill=b"w"):
    """A valid file with one tensor of this many bytes."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + hashlib.shake_128(fill).digest(size)


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    access: str = "public"  # Or "gated", or "private".
    claimed_sizes: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Download:
    repository: str
    name: str
    offset: int


class Hub:
    """Serves on threads of its own inside a `with` block. Give a process its `environment`."""

    def __init__(self):
        self.repositories = {}
        self.requests = []
        self.downloads = []
        self.outage = None
        """A status for every request."""
        self.honours_ranges = True
        self.cut_after = None
        """Every download breaks after this many bytes."""
        self.hold_after = None
        """The next download that gets this far waits there for `release`, and sets `holding`."""
        self.holding, self.release = threading.Event(), threading.Event()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"HF_ENDPOINT": self.url}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, name, files, ref="main", **traits):
        """Return the commit."""
        repository = self.repositories.setdefault(name, Repository(**traits))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.refs[ref] = files, commit
        return commit

    def downloaded(self):
        return {download.name for download in self.downloads}


@contextmanager
def hub_in_this_process():
    """The hub's client read `HF_ENDPOINT` when it was imported, so it has to be redirected."""
    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        with mock.patch.multiple(constants, ENDPOINT=hub.url, HUGGINGFACE_CO_URL_TEMPLATE=template):
            yield hub


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        info, file = _INFO.fullmatch(path), _FILE.fullmatch(path)
        if hub.outage or not (info or file):
            return self._answer(hub.outage or 404)
        name, ref = (info or file).group(1, 2)
        repository = hub.repositories.get(name)
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if not repository or (repository.access == "private" and not allowed):
            return self._answer(404 if allowed else 401, {"X-Error-Code": "RepoNotFound"})
        ref = unquote(ref or "main")
        commit = repository.refs.get(ref, ref)
        if commit not in repository.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if info:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            return self._answer(200, body=body)
        if repository.access == "gated" and not allowed:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if unquote(file[3]) not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        return self._send_file(name, commit, unquote(file[3]))

    do_HEAD = do_GET

    def _send_file(self, name, commit, file):
        hub = self.server.hub
        repository = hub.repositories[name]
        data = repository.commits[commit][file]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "HEAD":
            size = repository.claimed_sizes.get(file, len(data))
            return self._answer(200, headers | {"Content-Length": size})
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        offset = int(asked[1]) if asked and hub.honours_ranges else 0
        hub.downloads.append(Download(name, file, offset))
        rest = data[offset:]
        self._answer(206 if offset else 200, headers | {"Content-Length": len(rest)})
        with suppress(ConnectionError):
            if hub.hold_after and len(rest) > hub.hold_after:
                sent, hub.hold_after = hub.hold_after, None
                self.wfile.write(rest[:sent])
                hub.holding.set()
                hub.release.wait()
                rest = rest[sent:]
            self.wfile.write(rest[: hub.cut_after])
        return None

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
