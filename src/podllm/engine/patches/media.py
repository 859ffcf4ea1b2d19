"""Applies the rules on where media may come from, and on its size, to vLLM's renderer."""

import os
from typing import Any

import aiohttp
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from podllm.errors import InvalidRequest
from podllm.system.patching import require, wrap
from podllm.system.safe_fetch import HostRule, guarded_session

require(
    "keep media downloads away from private addresses",
    lambda: (
        HTTPConnection.get_async_client,
        HTTPConnection.get_sync_client,
        HTTPConnection.async_get_bytes,
        MediaConnector._load_file_url,
        envs.VLLM_MEDIA_CONNECTOR,
    ),
)

CONNECTOR_NAME = "podllm"


class GuardedDownloads(HTTPConnection):  # type: ignore[misc]
    """vLLM's HTTP client, on a session that checks each address."""

    def __init__(self, allowed_hosts: list[str] | None) -> None:
        super().__init__()
        self.rule = HostRule(tuple(allowed_hosts or ()))
        self._session: aiohttp.ClientSession | None = None

    async def get_async_client(self, *_: Any, **__: Any) -> aiohttp.ClientSession:
        self._session = self._session or guarded_session(self.rule)
        return self._session

    async def async_get_bytes(self, url: str, *args: Any, **options: Any) -> Any:
        try:
            return await super().async_get_bytes(url, *args, **options)
        except InvalidRequest as error:
            raise refusal(error.message) from None
        except (aiohttp.ClientConnectorError, aiohttp.TooManyRedirects) as error:
            raise refusal(f"{url[:200]} could not be fetched: {error}") from None

    def get_sync_client(self, *_: Any, **__: Any) -> Any:
        raise refusal("This route takes media only as a data URL.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def guard_media(allowed_hosts: list[str] | None, base: Any, **fixed: Any) -> GuardedDownloads:
    """Have vLLM load media with a `base` connector, which gets the `fixed` options."""
    downloads = GuardedDownloads(allowed_hosts)

    class GuardedConnector(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            # vLLM would check the list on the first URL only; the rule checks it on every one.
            options["allowed_media_domains"] = None
            super().__init__(*args, connection=downloads, **options, **fixed)

        def _load_file_url(self, url: Any, *args: Any, **options: Any) -> Any:
            if self.allowed_local_media_path is None:
                raise refusal("Local files need ALLOWED_LOCAL_MEDIA_PATH, which is not set.")
            try:
                return super()._load_file_url(url, *args, **options)
            except OSError as error:
                raise refusal(f"The media at {url.url[:60]} cannot be read: {error}") from None

    MEDIA_CONNECTOR_REGISTRY.register(CONNECTOR_NAME)(GuardedConnector)
    os.environ["VLLM_MEDIA_CONNECTOR"] = CONNECTOR_NAME
    return downloads


def intercept_processing(renderer: Any, process: Any, process_async: Any) -> Any:
    """Wrap the last stage of rendering. Return the one thread that may run the media processor."""
    require(purpose := "size media before it is processed", lambda: renderer._mm_executor)
    wrap(renderer, "process_for_engine", process, purpose)
    wrap(renderer, "process_for_engine_async", process_async, purpose)
    return renderer._mm_executor


def refusal(message: str) -> Exception:
    return VLLMValidationError(message, parameter="messages")  # type: ignore[no-any-return]
