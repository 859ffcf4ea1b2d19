"""A loopback stand-in for GitHub and its like, which serves the archives of a real repository."""

import base64
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GITHUB = "/org/podllm/archive/{}.tar.gz"
GITLAB = "/org/podllm/-/archive/{}/podllm.tar.gz"
BITBUCKET = "/org/podllm/get/{}.tar.gz"


def git(folder, *arguments):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.test"]
    return subprocess.check_output(["git", "-C", folder, *author, *arguments], text=True).strip()


def commit_all(folder):
    """Commit the folder's files, and return the commit."""
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--no-gpg-sign", "--allow-empty", "--message", "Change")
    return git(folder, "rev-parse", "HEAD")


class GitHost:
    """Serves the repository in `folder` at `url`, inside a `with` block."""

    def __init__(self, folder):
        self.folder = folder
        self.layout = GITHUB
        self.login = None
        """With `name:password`, the repository is private."""
        self.has_sign_in_page = False
        """Whether a caller without the login gets a web page, as on GitLab, in place of a 404."""

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.host = self
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/org/podllm"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def archive_url(self, commit):
        return self.origin + self.layout.format(commit)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, path = self.server.host, unquote(urlsplit(self.path).path)
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if host.login and login != host.login.encode():
            return self._answer(200 if host.has_sign_in_page else 404, b"<html>Sign in</html>")
        before, after = host.layout.split("{}")
        if not (path.startswith(before) and path.endswith(after)):
            return self._answer(404)
        command = ["git", "archive", "--format=tar.gz", "--prefix=podllm-1/", "--end-of-options"]
        revision = path[len(before) : -len(after)]
        made = subprocess.run([*command, revision], cwd=host.folder, capture_output=True)
        return self._answer(404 if made.returncode else 200, made.stdout)

    def _answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
