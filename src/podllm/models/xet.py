"""Reads a file through Xet: quicker than one HTTP stream, and the only way to one over 50 GB.

The hub client's public calls cannot resume, so this uses the session and token cache behind them.
"""

from collections.abc import Generator
from typing import Any

import hf_xet  # type: ignore[import-untyped]
from huggingface_hub import utils

from podllm.system.patching import require


def read_from(data: Any, size: int, offset: int) -> Generator[bytes, None, None]:
    """Stream the file from `offset` on. `data` is the hub's `XetFileData`."""
    hub: Any = utils
    require(
        "download through Xet (HF_HUB_DISABLE_XET=1 does without it)",
        lambda: (
            hub._xet.get_xet_session,
            hub._xet.refresh_xet_connection_info,
            hf_xet.XetSession.new_download_stream_group,
        ),
    )
    headers = hub.build_hf_headers()
    access = hub._xet.refresh_xet_connection_info(file_data=data, headers=headers)
    group = hub._xet.get_xet_session().new_download_stream_group(
        endpoint=access.endpoint,
        token=access.access_token,
        token_expiry_unix_secs=access.expiration_unix_epoch,
        token_refresh_url=data.refresh_route,
        token_refresh_headers=headers,
    )
    stream = group.download_stream(hf_xet.XetFileInfo(data.file_hash, size), start=offset)
    try:
        yield from stream
    finally:
        stream.cancel()
