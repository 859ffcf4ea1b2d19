"""What the user asks of an endpoint, by flags or in a file."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class Choices(BaseModel):
    """None takes the default, except that flags keep what an existing endpoint has."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    model: str | None = None
    image: str | None = None
    package: str | None = None
    registry: str | None = None
    gpu: str | None = None
    gpus: PositiveInt | None = None
    context: PositiveInt | None = None
    concurrency: PositiveInt | None = None
    load_balancer: bool | None = None
    volume: str | None = None
    disk: PositiveInt | None = None
    flashboot: str | None = None
    min_workers: NonNegativeInt | None = None
    max_workers: NonNegativeInt | None = None
    idle_timeout: int | None = Field(default=None, ge=1, le=3600)
    job_timeout: PositiveInt | None = None
    queue_delay: float | None = Field(default=None, ge=0.5)
    requests_per_worker: PositiveInt | None = None
    env: dict[str, str] = {}
    unset: tuple[str, ...] = ()
    from_file: bool = False
