"""Runs podllm on vLLM's own image, so that a first deployment needs no Docker."""

import inspect
import json
import re
from contextlib import suppress

from podllm.deploy import stock_start
from podllm.errors import InvalidRequest
from podllm.system.logs import HIDDEN
from podllm.vllm_releases import RELEASES, SHIPPED

IMAGE = SHIPPED.image
IMAGES = [release.image for release in RELEASES.values()]
"""The newest comes first."""
_MIN_CUDA = {release.image: release.cuda for release in RELEASES.values()}
URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S+")
"""The login of a package's URL, and the query that signs it."""

ARCHIVE = re.compile(
    r"(https?://|file:///|/)[^\s?#]+(\.whl|\.tar\.gz|\.tgz|\.zip|/tarball/\w+)"
    r"(\?[^\s#]*)?(#(md5|sha256|sha384|sha512)=\w+)?"
)
"""A wheel or a source archive, at a URL or on the worker's disk."""


def is_stock(image: str | None) -> bool:
    return image in _MIN_CUDA


def repository(image: str | None) -> str:
    """An image's name, without its tag or digest."""
    return re.sub(r"(:[^/@]+)?(@.*)?$", "", image or "")


def package_in(args: str | None) -> str | None:
    """The URL that an endpoint's start command installs podllm from, if it does."""
    with suppress(ValueError, LookupError, TypeError):
        if match := re.fullmatch("podllm @ (.+)", json.loads(args or "")["cmd"][-1]):
            return match[1]
    return None


def shown(package: str) -> str:
    return URL_SECRETS.sub(HIDDEN, package)


def min_cuda(image: str | None) -> str:
    """The oldest CUDA that a host may have. Any other image is taken to be built on `IMAGE`."""
    return _MIN_CUDA.get(image or IMAGE, SHIPPED.cuda)


def start_command(package: str) -> list[str]:
    """The container's whole command: install podllm from `package`, then take jobs."""
    if not ARCHIVE.fullmatch(package):
        # A bare name would install whatever a stranger has published under it.
        raise InvalidRequest(
            "--package must be a wheel's URL (https://.../podllm-0.1.0-py3-none-any.whl), a source "
            "archive's (.tar.gz or .zip) or a git URL (git+https://.../podllm@v0.1.0), "
            f"got {shown(package)!r}.",
            "package",
        )
    url = re.sub("^/", "file:///", package)
    program = re.sub(r'(?m)^ *""".*"""\n|  # .*', "", inspect.getsource(stock_start))
    return ["python3", "-c", program, f"podllm @ {url}"]
