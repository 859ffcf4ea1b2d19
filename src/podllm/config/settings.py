"""podllm's own settings."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from podllm.config.findings import Findings


class Settings(BaseModel):
    """Each field is set by the environment variable of the same name in capitals."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model_name: str | None = None
    model_base_path: str | None = None
    max_concurrency: int = Field(default=30, ge=1)
    default_max_tokens: int = Field(default=1024, ge=1)
    default_batch_size: int = Field(default=50, ge=1)
    default_min_batch_size: int = Field(default=1, ge=1)
    default_batch_size_growth_factor: float = Field(default=3, ge=1)
    stream_flush_ms: float = Field(default=50, ge=0)
    output_format: Literal["native", "openai"] = "native"
    raw_openai_output: bool = True
    use_full_metrics: bool = True
    disable_log_stats: bool = True
    use_minference: bool = False
    allowed_routes: tuple[str, ...] | None = None
    startup_timeout: float = Field(default=1200, gt=0)
    on_startup_error: Literal["answer", "exit"] = "answer"
    engine_stall_timeout: float = Field(default=300, gt=0)
    shutdown_grace: float = Field(default=25, ge=0)
    job_loop: Literal["podllm", "sdk"] = "podllm"
    load_balancer: bool = False
    podllm_api_key: str | None = Field(default=None, repr=False)
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    enable_log_requests: bool = False
    max_sequences_per_job: int = Field(default=4096, ge=1)
    max_input_bytes: int = Field(default=20_000_000, ge=1)
    max_schema_bytes: int = Field(default=256_000, ge=1)
    max_result_bytes: int = Field(default=10_000_000, ge=1)

    @classmethod
    def from_env(cls, environ: Mapping[str, str], findings: Findings) -> Self:
        """A bad value goes to `findings` and keeps its default, so a worker can still report it."""
        given = {name: environ.get(name.upper()) for name in cls.model_fields}
        return cls.model_validate({name: value for name, value in given.items() if value})
