"""Finds the archive that workers install podllm from: a git commit's, by default this podllm's."""

import json
import re
import subprocess
import tarfile
from importlib import metadata
from io import BytesIO
from urllib.parse import SplitResult, quote, urlsplit
from urllib.request import url2pathname

import requests

from podllm.client.management import Json
from podllm.deploy import stock_image
from podllm.deploy.choices import Choices
from podllm.deploy.stock_image import shown
from podllm.errors import InvalidRequest

_URL = re.compile(r"(git\+)?https?://")
_ARCHIVES = ("/archive/{}.tar.gz", "/-/archive/{}/podllm.tar.gz", "/get/{}.tar.gz")
"""Where GitHub and Gitea, GitLab, and Bitbucket serve a revision."""


class _Unusable(Exception):
    """Its text names no secret."""


def pinned(choices: Choices, existing: Json) -> Choices:
    """Fill in the default package, and replace a git URL with the archive of its commit."""
    package = choices.package
    try:
        if not package and _needs_one(choices.image, {} if choices.from_file else existing):
            package = _own_archive()
        elif package and _URL.match(package) and not stock_image.ARCHIVE.fullmatch(package):
            package = _resolve(package)
    except _Unusable as reason:
        if package:
            raise InvalidRequest(f"--package cannot be used: {reason}.", "package") from None
        raise InvalidRequest(
            f"Workers cannot install this podllm: {reason}. Give --package (the URL of a wheel, a "
            "source archive or a git repository) or --image, or push it to a public repository."
        ) from None
    return choices.model_copy(update={"package": package})


def _needs_one(image: str | None, existing: Json) -> bool:
    if not image:
        return not existing
    is_stock = stock_image.repository(image) == stock_image.repository(stock_image.IMAGE)
    return is_stock and not stock_image.package_in(existing.get("args"))


def _own_archive() -> str:
    """Where this podllm came from. A login is left out, so that only a public place passes."""
    origin = json.loads(metadata.distribution("podllm").read_text("direct_url.json") or "{}")
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    if "dir_info" in origin:
        folder = url2pathname(urlsplit(url).path)
        if _git(folder, "status", "--porcelain", "src", "pyproject.toml"):
            raise _Unusable(f"{folder} has changes that are not committed")
        url, commit = _git(folder, "ls-remote", "--get-url"), _git(folder, "rev-parse", "HEAD")
    url = re.sub(r"^(?:ssh://([^/:]+)(?::\d+)?|([^/:]+):(?!//))/?", r"https://\1\2/", url)
    url = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
    if not _URL.match(url):
        raise _Unusable(f"it came from {url or 'a package index'}, which is no public address")
    if commit:
        return _resolve(f"{url}@{commit}")
    _fetch(url)
    return url


def _git(folder: str, *arguments: str) -> str:
    command = ["git", "-C", folder, *arguments]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        raise _Unusable(f"{folder} is no git checkout with a remote") from None


def _resolve(git_url: str) -> str:
    """Fetch the revision's archive, whose header names the commit, and see that it is podllm."""
    url = urlsplit(git_url.removeprefix("git+"))
    path, _, revision = url.path.partition("@")
    url = url._replace(path=path.rstrip("/").removesuffix(".git"), fragment="")
    revision, failures = revision or "HEAD", []
    for template in _archive_urls(url):
        try:
            content = _fetch(template.replace("{}", quote(revision, safe="/%")))
            with tarfile.open(fileobj=BytesIO(content)) as archive:
                names, commit = archive.getnames(), archive.pax_headers["comment"]
        except _Unusable as failure:
            failures.append(str(failure))
        except (tarfile.TarError, EOFError, KeyError):  # Such as a page to sign in on.
            failures.append(f"{shown(url.geturl())} serves no archive of a commit")
        else:
            if sum(name.endswith("/src/podllm") for name in names) != 1:
                raise _Unusable(f"{shown(url.geturl())} does not hold podllm at {revision}")
            return template.replace("{}", commit)
    raise _Unusable(
        f"{failures[0]}. The repository must be readable, have {revision}, and be on a host that "
        "serves archives, as GitHub, GitLab, Gitea and Bitbucket do"
    )


def _archive_urls(url: SplitResult) -> list[str]:
    if url.hostname == "github.com" and url.username:  # Its documented way to a private one.
        api = url.netloc.rpartition("@")[0] + "@api.github.com"
        return [url._replace(netloc=api, path=f"/repos{url.path}/tarball/{{}}").geturl()]
    return [url._replace(path=url.path + path).geturl() for path in _ARCHIVES]


def _fetch(url: str) -> bytes:
    with requests.Session() as session:
        try:
            settings = session.merge_environment_settings(url, {}, None, None, None)
            session.trust_env = False  # A login in ~/.netrc is one that no worker has.
            response = session.get(url, timeout=30, **settings)
        except (OSError, ValueError) as error:
            raise _Unusable(f"{shown(url)} did not answer ({type(error).__name__})") from None
    if not response.ok:
        raise _Unusable(f"{shown(url)} answered HTTP {response.status_code}")
    return response.content
