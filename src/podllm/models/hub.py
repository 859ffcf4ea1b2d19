"""Asks the hub about a repository, and tells a mistake from an outage."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    get_token,
    hf_hub_url,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    XetFileData,
    build_hf_headers,
    hf_raise_for_status,
)

from podllm.errors import HostError, StartupError
from podllm.models.refs import ModelRef, Role
from podllm.system.retries import Backoff, CallFailed, wait_asked_by, with_blocking_retries

T = TypeVar("T")
log = logging.getLogger(__name__)

PATIENCE = 330.0
"""Seconds, where no STARTUP_TIMEOUT applies. The hub counts calls in windows of five minutes."""
_OUTAGE_PATIENCE = 60.0
"""For an answer that names no time."""
_TLS_RECORD, _MOST_JOINED = 1 << 14, 8
_TRIES = 6
_AT_ONCE = 16


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    etag: str
    size: int
    xet: XetFileData | None


def list_files(ref: ModelRef, patience: float = PATIENCE) -> tuple[str, list[str]]:
    """Return the commit that its revision points at, and the names of its files."""
    if constants.HF_HUB_OFFLINE:
        raise StartupError(
            f"{ref} has no complete copy here, and HF_HUB_OFFLINE forbids fetching it. "
            "Unset that, or fetch it first with `podllm download`."
        )

    def ask() -> tuple[str, list[str]]:
        revision = None if ref.hub_revision == "main" else ref.hub_revision
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = HfApi().model_info(ref.repository, revision=revision, timeout=timeout)
        if not info.sha:
            raise ConnectionError("its answer names no commit")
        return info.sha, [file.rfilename for file in info.siblings or []]

    return call_hub(ask, ref, patience=patience)


def data_set_commit(name: str, revision: str) -> str:
    """Return the commit that a data set's revision points at."""
    ref = ModelRef(Role.DATA_SET, name, "the input", revision, "the part after @")
    if constants.HF_HUB_OFFLINE:
        raise StartupError(f"{ref} is streamed from the hub, which HF_HUB_OFFLINE forbids.")
    ask = partial(HfApi().dataset_info, name, revision=revision, expand=["sha"])
    return str(call_hub(lambda: ask(timeout=constants.HF_HUB_ETAG_TIMEOUT), ref).sha)


def describe_files(
    ref: ModelRef, commit: str, names: Iterable[str], patience: float = PATIENCE
) -> list[RemoteFile]:
    def ask(name: str) -> RemoteFile:
        url = hf_hub_url(ref.repository, name, revision=commit)
        found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not found.etag or found.size is None:
            raise ConnectionError(f"its answer gives no checksum or size for {name}")
        return RemoteFile(name, url, found.etag, found.size, found.xet_file_data)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(
            pool.map(lambda name: call_hub(lambda: ask(name), ref, patience=patience), names)
        )


def tensor_shapes(ref: ModelRef, commit: str, name: str) -> dict[str, list[int]]:
    """The shape of each tensor in a safetensors file, from its header alone."""
    ask = partial(HfApi().parse_safetensors_file_metadata, ref.repository, name, revision=commit)
    header = call_hub(lambda: ask(timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT), ref)
    return {name: tensor.shape for name, tensor in header.tensors.items()}


def read_file(file: RemoteFile, offset: int) -> Generator[bytes, None, None]:
    """Stream its bytes from `offset` on, through Xet where that is offered."""
    if not file.xet or constants.HF_HUB_DISABLE_XET or not find_spec("hf_xet"):
        return _read_with_http(file, offset)
    from podllm.models import xet

    return xet.read_from(file.xet, file.size, offset)


def _read_with_http(file: RemoteFile, offset: int) -> Generator[bytes, None, None]:
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", file.url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        if response.status_code == 400 and file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            raise StartupError(
                f"{file.name} is over 50 GB, which the hub serves only through Xet. "
                "Install hf_xet, and unset HF_HUB_DISABLE_XET."
            )
        hf_raise_for_status(response)
        repeated = 0 if response.status_code == 206 else offset  # Not every mirror can resume.
        for piece in _joined(response.iter_bytes()):
            yield piece[repeated:]
            repeated = max(0, repeated - len(piece))


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join reads of whole buffers, behind which more waits. Each piece costs a GIL handover."""
    held = []
    for piece in pieces:
        held.append(piece)
        if len(piece) % _TLS_RECORD or len(held) == _MOST_JOINED:
            yield b"".join(held)
            held.clear()
    yield b"".join(held)


def call_hub(
    ask: Callable[[], T],
    ref: ModelRef,
    progress: Callable[[], int] = lambda: 0,
    patience: float = PATIENCE,
) -> T:
    """Try again while the hub is not answering. Progress resets the count of tries.

    A busy hub is waited for as long as it asks, up to `patience` seconds in all.
    """
    backoff, since = Backoff(), time.monotonic()

    def attempt() -> T:
        nonlocal since
        before = progress()
        try:
            return ask()
        except StartupError:
            raise
        except Exception as error:  # Each HTTP library that the hub's client has used has its own.
            if progress() > before:
                backoff.reset()
                since = time.monotonic()
            if _is_refusal(error):
                raise _explain(error, ref) from None
            wait = wait_asked_by(getattr(getattr(error, "response", None), "headers", {}))
            left = (
                (patience if wait else min(patience, _OUTAGE_PATIENCE)) + since - time.monotonic()
            )
            is_busy = wait or _status(error) in (429, 503)
            if wait > left or (backoff.failures >= _TRIES - 1 and not is_busy):
                raise _explain(error, ref, wait) from None
            if wait:
                log.warning("The hub answered HTTP %s. Waiting %.0f s.", _status(error), wait)
            raise CallFailed(str(error), wait) from None

    return with_blocking_retries(attempt, backoff)


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_refusal(error: Exception) -> bool:
    """Whether the hub said no, as opposed to not answering."""
    return isinstance(error, HFValidationError) or _status(error) in (400, 401, 403, 404, 451)


def _explain(error: Exception, ref: ModelRef, wait: float = 0) -> StartupError:
    if wait:
        return HostError(
            f"{ref} cannot be fetched now: the hub answered HTTP {_status(error)} and asks for a "
            f"wait of {wait:.0f} s, which is too long. Without HF_TOKEN, all "
            "callers from one address share its rate limit."
        )
    if not _is_refusal(error):
        status = _status(error)
        cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
        return HostError(
            f"{ref} cannot be fetched now: the hub at {constants.ENDPOINT} is not "
            f"answering properly ({cause}). This is an outage; a later try may succeed."
        )
    token = (
        "check that HF_TOKEN is valid and may read it"
        if get_token()
        else "set HF_TOKEN to a token that may read it"
    )
    if isinstance(error, HFValidationError):
        return StartupError(f"{ref} is neither a folder nor a hub id of the form org/name.")
    if isinstance(error, GatedRepoError):
        return StartupError(
            f"{ref} is gated. Accept its terms at {constants.ENDPOINT}/{ref.repository}, "
            f"and {token}."
        )
    unknown = isinstance(error, RepositoryNotFoundError)
    if isinstance(error, RevisionNotFoundError) or (
        _status(error) == 404 and ref.revision and not unknown
    ):
        return StartupError(
            f"{ref} has no revision '{ref.hub_revision}'. "
            f"Set {ref.revision_source} to one of its branches, tags or commits, or unset it."
        )
    if unknown or _status(error) == 404:
        return StartupError(
            f"{ref} is not a folder here and was not found on the hub. "
            f"Check its spelling; if it is private, {token}."
        )
    return StartupError(f"{ref} was refused by the hub (HTTP {_status(error)}): {token}.")
