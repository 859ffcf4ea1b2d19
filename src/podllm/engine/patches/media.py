"""Applies the rule on where media may come from to vLLM's downloads."""

import os
from typing import Any

import aiohttp
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from podllm.errors import InvalidRequest
from podllm.system.patching import require
from podllm.system.safe_fetch import HostRule, guarded_session

require(
    "keep media downloads away from private addresses",
    lambda: (
        HTTPConnection.get_async_client,
        HTTPConnection.get_sync_client,
        HTTPConnection.async_get_bytes,
        MediaConnector.load_from_url_async,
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
        except InvalidRequest as refusal:
            raise _refused(refusal.message) from None
        except (aiohttp.ClientConnectorError, aiohttp.TooManyRedirects) as error:
            raise _refused(f"{url[:200]} could not be fetched: {error}") from None

    def get_sync_client(self, *_: Any, **__: Any) -> Any:
        raise _refused("This route takes media only as a data URL.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def guard_media(allowed_hosts: list[str] | None) -> GuardedDownloads:
    downloads = GuardedDownloads(allowed_hosts)

    class GuardedConnector(MediaConnector):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            # vLLM would check the list on the first URL only; the rule checks it on every one.
            options["allowed_media_domains"] = None
            super().__init__(*args, connection=downloads, **options)

        async def load_from_url_async(self, url: str, *args: Any, **options: Any) -> Any:
            is_file = url.strip().lower().startswith("file:")
            if is_file and self.allowed_local_media_path is None:
                raise _refused("Local files need ALLOWED_LOCAL_MEDIA_PATH, which is not set.")
            try:
                return await super().load_from_url_async(url, *args, **options)
            except (aiohttp.ClientError, TimeoutError):
                raise
            except OSError as error:  # A missing file, or bytes that are no image.
                raise _refused(f"The media at {url[:60]} cannot be read: {error}") from None

    MEDIA_CONNECTOR_REGISTRY.register(CONNECTOR_NAME)(GuardedConnector)
    os.environ["VLLM_MEDIA_CONNECTOR"] = CONNECTOR_NAME
    return downloads


def _refused(message: str) -> Exception:
    return VLLMValidationError(message, parameter="messages")  # type: ignore[no-any-return]
