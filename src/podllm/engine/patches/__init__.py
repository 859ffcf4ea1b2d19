"""Overrides of vLLM, and uses of its private names, that belong to no one feature.

A guard keeps jobs safe or right, and stops the start if its target is gone. A speed-up applies only
where `speed_ups_apply`, and imports vLLM's internals only then.
"""

import logging
from functools import cache

from podllm.vllm_releases import RELEASES, installed_version

log = logging.getLogger(__name__)


@cache
def speed_ups_apply() -> bool:
    """Return whether the installed vLLM is a checked release. If it is not, log that once."""
    if not (checked := (version := installed_version()) in RELEASES):
        log.warning(
            "podllm's speed-ups are off, because it has not been checked with vLLM %s, only with "
            "%s. Jobs are answered as usual, and the start is slower.",
            *(version, " and ".join(RELEASES)),
        )
    return checked
