"""A loopback stand-in for the Hugging Face hub."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

TOKEN = "stand-in-hub-token"
# A data set is published under the name datasets/OWNER/NAME.
_INFO = re.compile(r"/api/(?:models/|(?=datasets/))(.+?)(?:/revision/(.+))?")
_TREE = re.compile(r"/api/(datasets/.+?)/(?:tree|paths-info)/([^/]+)(?:/(.+))?")
_FILE = re.compile(r"/(.+?)/resolve/([^/]+)/(.+)")
_XET = re.compile(r"/xet/(token|v\d/reconstructions|xorbs)/(\w+)")
_IN_LFS = (".safetensors", ".bin", ".pt", ".model")
_XET_CHUNK = 50_000
_PACED_PIECE = 1 << 20


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def safetensors(size, fill=b"w"):
    """A valid file with one tensor of this many bytes."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + hashlib.shake_128(fill).digest(size)


def etag_of(name, data):
    """The SHA-256 of a file in LFS, and the git id of any other."""
    if name.endswith(_IN_LFS):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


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
        self.limited_for = 0
        """For so many seconds from the next request, all get a 429 that says how long is left."""
        self.limit_ends = 0
        self.spoilt_downloads = 0
        """So many downloads of weights get one wrong byte."""
        self.offers_xet = False
        self.xet_files = {}
        self.xet_offsets = []
        """Where each piece that was fetched through Xet begins."""
        self.xet_breaks_at = None
        """Xet refuses, once, the piece that begins at this offset."""
        self.xorb_size = 10 * _XET_CHUNK
        """The real hub's have up to 64 MB."""
        self.connection_speed = None
        """Bytes a second, for each download by itself."""
        self.etag_of, self.xorbs_of = cache(etag_of), cache(_xorbs)
        self.largest_over_http = None
        """Where the real hub has 50 GB."""
        self.honours_ranges = True
        self.cut_after = None
        """Every download breaks after this many bytes."""
        self.hold_after = None
        """The next download that gets this far waits there for `release`, and sets `holding`."""
        self.holding, self.release = threading.Event(), threading.Event()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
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


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # Xet opens many connections at once, and a dropped one waits 1 s.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        info, file = _TREE.fullmatch(path) or _INFO.fullmatch(path), _FILE.fullmatch(path)
        now = time.monotonic()
        if hub.limited_for:
            hub.limit_ends, hub.limited_for = now + hub.limited_for - 0.001, 0
        if now < hub.limit_ends:
            return self._answer(429, {"RateLimit": f'"api";r=0;t={int(hub.limit_ends - now) + 1}'})
        if not hub.outage and (xet := _XET.fullmatch(path)):
            return self._serve_xet(*xet.groups())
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
        if info and info.re is _TREE:
            return self._send_tree(files, unquote(info[3] or ""))
        if info:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            return self._answer(200, body=body)
        if repository.access == "gated" and not allowed:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if unquote(file[3]) not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        return self._send_file(name, commit, unquote(file[3]))

    do_HEAD = do_POST = do_GET

    def _send_tree(self, files, folder):
        """List a folder or, for a POST, the paths that it names."""
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
        entries = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        for name, data in files.items():
            size, oid = len(data), etag_of(name, data)
            entries.append({"type": "file", "path": name, "size": size, "oid": oid})
        if self.command == "POST":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            entries = [entry for entry in entries if entry["path"] in asked["paths"]]
        elif folder and folder not in folders:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            rest = ".+" if "recursive=true" in self.path.lower() else "[^/]+"
            inside = re.escape(folder and f"{folder}/") + rest
            entries = [entry for entry in entries if re.fullmatch(inside, entry["path"])]
        return self._answer(200, body=json.dumps(sorted(entries, key=lambda e: e["path"])).encode())

    def _send_file(self, name, commit, file):
        hub = self.server.hub
        repository = hub.repositories[name]
        data = repository.commits[commit][file]
        etag = hub.etag_of(file, data)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if hub.offers_xet and file.endswith(_IN_LFS):
            hub.xet_files[etag] = data
            headers |= {"X-Xet-Hash": etag, "X-Xet-Refresh-Route": f"{hub.url}/xet/token/{commit}"}
        if self.command == "HEAD":
            size = repository.claimed_sizes.get(file, len(data))
            return self._answer(200, headers | {"Content-Length": size})
        if len(data) > (hub.largest_over_http or len(data)):
            return self._answer(400)
        if hub.spoilt_downloads and file.endswith(_IN_LFS):
            hub.spoilt_downloads -= 1
            data = data[:-1] + bytes([data[-1] ^ 1])
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        offset = int(asked[1]) if asked and hub.honours_ranges else 0
        hub.downloads.append(Download(name, file, offset))
        rest = memoryview(data)[offset : int(asked[2]) + 1 if asked and asked[2] else None]
        self._answer(206 if offset else 200, headers | {"Content-Length": len(rest)})
        with suppress(ConnectionError):
            if hub.hold_after and len(rest) > hub.hold_after:
                sent, hub.hold_after = hub.hold_after, None
                self.wfile.write(rest[:sent])
                hub.holding.set()
                hub.release.wait()
                rest = rest[sent:]
            self._send(rest[: hub.cut_after])
        return None

    def _serve_xet(self, route, key):
        """Xet's download protocol: a file is a list of xorbs, each a run of chunks."""
        hub = self.server.hub
        if route == "token":
            access = {"casUrl": f"{hub.url}/xet", "accessToken": "x", "exp": int(time.time()) + 900}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self._answer(
                200, dict(zip(names, access.values(), strict=True)), json.dumps(access).encode()
            )
        data, step = hub.xet_files[key[:64]], hub.xorb_size
        xorbs = hub.xorbs_of(data, step)
        if route == "xorbs":
            offset = int(key[64:])
            if offset == hub.xet_breaks_at:
                hub.xet_breaks_at = None
                return self._answer(404)
            hub.xet_offsets.append(offset)
            return self._answer(206, body=xorbs[offset])
        first, last = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
        if not route.startswith("v1") or int(first) >= len(data):
            return self._answer(416 if route.startswith("v1") else 404)
        plan = {"offset_into_first_range": int(first) % step, "terms": [], "fetch_info": {}}
        for offset in range(int(first) // step * step, min(int(last) + 1, len(data)), step):
            size, url = min(step, len(data) - offset), f"{hub.url}/xet/xorbs/{key}{offset}"
            name = hashlib.sha256(url.encode()).hexdigest()
            chunks = {"start": 0, "end": -(-size // _XET_CHUNK)}
            plan["terms"].append({"hash": name, "unpacked_length": size, "range": chunks})
            span = {"start": 0, "end": len(xorbs[offset]) - 1}
            plan["fetch_info"][name] = [{"range": chunks, "url": url, "url_range": span}]
        return self._answer(200, body=json.dumps(plan).encode())

    def _answer(self, status, headers=None, body=b""):
        # The real hub sends this with every answer, so it explains a failure only with r=0.
        headers = {"RateLimit": '"api";r=499;t=300', **(headers or {})}
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self._send(memoryview(body))

    def _send(self, body):
        if not (speed := self.server.hub.connection_speed):
            self.wfile.write(body)
            return
        began = time.monotonic()
        for start in range(0, len(body), _PACED_PIECE):
            time.sleep(max(0, began + start / speed - time.monotonic()))
            self.wfile.write(body[start : start + _PACED_PIECE])

    def log_message(self, *_):
        pass


def _xorbs(data, size):
    return {start: _xorb(data[start : start + size]) for start in range(0, len(data), size)}


def _xorb(data):
    """Each chunk is stored uncompressed, after a header that gives its size twice."""
    chunks = (data[start : start + _XET_CHUNK] for start in range(0, len(data), _XET_CHUNK))
    return b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)
