"""podllm's own settings."""

from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from podllm.config import baked
from podllm.fields.values import (
    read_adapter_sources,
    read_boolean,
    read_choice,
    read_list,
    read_origins,
)

RUNPOD_VOLUME = "/runpod-volume"
_OTHER_LEVELS = {"TRACE": "DEBUG", "WARN": "WARNING", "CRITICAL": "ERROR", "FATAL": "ERROR"}

ALWAYS_ON = "PODLLM_ALWAYS_ON"
"""`podllm deploy` sets this variable where an endpoint keeps workers up."""

FIXED_CONCURRENCY = 30
"""Stands for `MAX_CONCURRENCY=auto` where only a number will do."""


class Settings(BaseModel):
    """Each field is set by the environment variable of the same name in capitals."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    model_name: str | None = None
    """Hub id or folder. Required, unless the image has one baked in."""
    model_base_path: str | None = None
    """Where downloads and compile caches persist: `/runpod-volume` where it exists."""
    baked_model_path: str = baked.DEFAULT_PATH
    """Where `podllm download --bake` puts a model."""
    refresh_model: bool = False
    """Ask the hub at each start whether a cached model's branch has moved, and follow it."""
    lora_sources: tuple[str, ...] | None = None
    """Folders and hub owners whose [adapters](adapters.md) a job may name. Turns LoRA on."""
    max_adapter_bytes: int = Field(default=2_000_000_000, ge=1)
    """Largest adapter that is loaded from `LORA_SOURCES`."""
    max_concurrency: int | None = Field(default=None, ge=1)
    """Most jobs that a worker holds. Unset or `auto`, it takes jobs while the engine has room."""
    offline_batching: bool = False
    """Keep the batch full, at vLLM's offline sizes. On in `Generator` and `podllm batch`."""
    default_max_tokens: int = Field(default=1024, ge=1)
    """The answer's length limit, for native jobs that give none."""
    default_system_prompt: str | None = None
    """The system prompt for each conversation that has none."""
    default_batch_size: int = Field(default=50, ge=1)
    """Most tokens in a streamed chunk."""
    default_min_batch_size: int = Field(default=1, ge=1)
    """Tokens in the first streamed chunk."""
    default_batch_size_growth_factor: float = Field(default=3, ge=1)
    """How much larger each streamed chunk is than the last."""
    stream_flush_ms: float = Field(default=50, ge=0)
    """The longest that a token waits for its chunk to fill. 0 turns the timer off."""
    output_format: Literal["native", "openai"] = "native"
    """`openai` answers native jobs with OpenAI bodies."""
    raw_openai_output: bool = True
    """OpenAI streams are SSE text; false gives lists of parsed events."""
    use_full_metrics: bool = True
    """A native job's last chunk carries `metrics`."""
    disable_log_stats: bool = True
    """False turns on vLLM's periodic statistics."""
    use_minference: bool = False
    """Sparse attention for long prompts: faster, and approximate."""
    minference_min_tokens: int | None = Field(default=None, ge=1)
    """Where in a prompt sparse attention begins: 4,096 on a CPU, 50,000 on a GPU."""
    minference_density: float = Field(default=0.2, gt=0, le=1)
    """The share of key blocks that sparse attention keeps."""
    allowed_routes: tuple[str, ...] | None = None
    """Narrows the OpenAI routes to this list."""
    startup_profile: Literal["auto", "fast", "balanced", "throughput"] = "auto"
    """On a GPU, trades speed for a shorter start: `auto`, `fast`, `balanced` or `throughput`."""
    startup_timeout: float = Field(default=1200, gt=0)
    """Seconds after which a start is given up. Time spent downloading does not count."""
    on_startup_error: Literal["answer", "exit"] = "answer"
    """After a failed start, `answer` jobs with the cause or `exit`."""
    engine_stall_timeout: float = Field(default=300, gt=0)
    """Seconds with work and no progress, after which the engine counts as dead."""
    shutdown_grace: float = Field(default=25, ge=0)
    """Seconds that running jobs get after SIGTERM."""
    job_loop: Literal["podllm", "sdk"] = "podllm"
    """`sdk` runs the same handler under the RunPod SDK's loop."""
    load_balancer: bool = False
    """Serve HTTP for a load-balancer endpoint instead of taking jobs."""
    podllm_api_key: str | None = Field(default=None, repr=False)
    """Key for podllm's own HTTP servers."""
    allowed_origins: tuple[str, ...] | None = None
    """Origins of the web pages that may call those servers, or `*` for any."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """The level of podllm's and vLLM's logs. No level prints secrets."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line, for vLLM too."""
    enable_log_requests: bool = False
    """Log each job's input and answer."""
    max_sequences_per_job: int = Field(default=4096, ge=1)
    """Most prompts times samples in one job."""
    max_input_bytes: int = Field(default=20_000_000, ge=1)
    """Largest input of a job."""
    max_media_bytes: int = Field(default=2_000_000_000, ge=1)
    """Most memory that one prompt's images, audio and video may take when decoded."""
    max_schema_bytes: int = Field(default=256_000, ge=1)
    """Largest schema or grammar for structured output."""
    max_result_bytes: int = Field(default=10_000_000, ge=1)
    """Largest result, and largest backlog of a stream."""


_READERS: dict[str, Callable[[str], Any]] = {
    "allowed_routes": read_list,
    "allowed_origins": read_origins,
    "lora_sources": read_adapter_sources,
}


def read_setting(name: str, text: str) -> Any:
    """Parse the text of one of `Settings`' fields. Raises `ValueError`, saying what is wanted."""
    kind = Settings.model_fields[name].annotation
    if reader := read_boolean if kind is bool else _READERS.get(name):
        return reader(text)
    automatic = name == "max_concurrency"
    if automatic and text.lower() == "auto":
        return None
    if get_origin(kind) is Literal:
        word = _OTHER_LEVELS.get(text.upper(), text) if name == "log_level" else text
        return read_choice(word, get_args(kind))
    try:
        return getattr(Settings.model_validate({name: text}), name)
    except ValidationError:
        wanted = describe_number(kind, Settings.model_fields[name].metadata)
        raise ValueError(f"{wanted}, or auto" if automatic else wanted) from None


def describe_number(kind: object, constraints: list[Any]) -> str:
    """Put a pydantic field's constraints into words, such as 'a number above 0'."""
    words = {"gt": "above", "ge": "no less than", "lt": "below", "le": "no more than"}
    bounds = [
        f"{word} {getattr(constraint, key)}"
        for key, word in words.items()
        for constraint in constraints
        if hasattr(constraint, key)
    ]
    noun = "a whole number" if kind in (int, int | None) else "a number"
    return f"{noun} {' and '.join(bounds)}".strip()
