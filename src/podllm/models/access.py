"""Tells whether a repository can be read without a token."""

import os
import re

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from podllm.models.hub import call_hub
from podllm.models.refs import ModelRef

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::\w.*)?")


def needs_token(ref: ModelRef) -> bool:
    """Whether it is gated or private. The hub is asked, since a cached copy would not tell."""
    hub_id = _HUB_ID.fullmatch(ref.repository)
    if not hub_id or os.path.exists(ref.name):
        return False

    def is_refused() -> bool:
        try:
            get_hf_file_metadata(hf_hub_url(hub_id[1], "config.json"), token=False)
        except HfHubHTTPError as error:
            if error.response.status_code not in (401, 403, 404):
                raise
            return error.response.status_code != 404  # An adapter has no such file.
        return False

    return call_hub(is_refused, ref)
