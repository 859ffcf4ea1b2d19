"""Sizes in bytes and times in seconds. Where RunPod has a figure, it is RunPod's."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    run_bytes: float = 10e6
    request_bytes: float = 20e6
    """For `/runsync` and the OpenAI routes."""
    queued_jobs: float = 10_000
    held_bytes: float = 1e9
    """Bodies still arriving, open jobs' inputs, unread chunks and kept results together."""
    retry_bytes: float = 100e6
    """The inputs of failed jobs, kept for `/retry`. The oldest make room."""
    upload_timeout: float = 5 * 60
    execution_timeout: float = 10 * 60
    ttl: float = 24 * 3600
    run_retention: float = 30 * 60
    runsync_retention: float = 60
    remove_when_read: bool = False
    webhook_pause: float = 10
    linger: float = 3
    """How long a stop waits for clients to fetch what has just ended."""


LOAD_BALANCER_LIMITS = Limits(run_bytes=30e6, request_bytes=30e6)

OWNER_LIMITS = Limits(
    run_bytes=math.inf,
    request_bytes=math.inf,
    queued_jobs=math.inf,
    held_bytes=math.inf,
    execution_timeout=math.inf,
    ttl=math.inf,
    remove_when_read=True,
    linger=0,
)
"""For a local Generator, which paces itself and reads each result once."""
