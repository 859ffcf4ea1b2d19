"""Which GPU pools hold a model, on how many GPUs, and at what price. All of it is an estimate."""

from dataclasses import asdict, dataclass

from podllm.client.management import Json
from podllm.deploy.needs import Needs
from podllm.deploy.pools import Catalog, Pool
from podllm.models.splits import automatic_split

MOST_GPUS = 8
# A card's "24 GB" is between 24e9 and 24 * 2**30 bytes, by its maker and its ECC.
_GB = 10**9
# For CUDA, its graphs and activations. vLLM takes larger batches on larger cards.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 1.5 * _GB, 0.04
_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True)
class Option:
    """How the model would run in one pool."""

    pool: str
    cards: str
    memory_gb: int
    gpus: int
    fits: bool
    """The weights, and one sequence of the whole context."""
    serves: bool
    """As many such sequences as were asked for."""
    kv_tokens: int | None
    """None for a model that keeps no KV cache."""
    price_per_hour: float | None
    """Dollars, for one worker with all its GPUs."""
    availability: str | None


@dataclass(frozen=True)
class Plan:
    needs: Needs
    catalog: Catalog

    @property
    def options(self) -> list[Option]:
        return [self.best_in(pool) for pool in self.catalog.pools]

    def cheapest(self, gpus: int | None = None) -> Option | None:
        """The cheapest option that serves, preferring those in stock."""
        options = [self.option(pool, gpus) for pool in self.catalog.pools] if gpus else self.options
        return min(
            (option for option in options if option.serves and option.price_per_hour),
            key=lambda option: (option.availability == "NONE", option.price_per_hour, option.gpus),
            default=None,
        )

    def best_in(self, pool: Pool) -> Option:
        """The fewest GPUs that serve, or else the most that the model can use."""
        options = [self.option(pool, gpus) for gpus in self.gpu_counts()]
        return next((option for option in options if option.serves), options[-1])

    def gpu_counts(self) -> list[int]:
        """The numbers of GPUs at which the worker uses them all."""
        needs, shape = self.needs, self.needs.shape
        others = needs.pipeline_parallel * needs.data_parallel
        if needs.tensor_parallel:
            return [needs.tensor_parallel * others]
        model = shape.heads, shape.kv_heads, shape.config
        splits = {
            automatic_split(*model, gpus // others, expert_parallel=needs.expert_parallel)
            for gpus in range(1, MOST_GPUS + 1)
        }
        return [split * others for split in sorted(splits)]

    def option(self, pool: Pool, gpus: int) -> Option:
        needs = self.needs
        sharing = max(gpus // needs.data_parallel, 1)
        memory = pool.memory_gb * _GB
        room = memory * (needs.memory_share - _OVERHEAD_SHARE) - _OVERHEAD_BYTES
        room -= needs.loaded_bytes / sharing
        if needs.kv_cache_bytes:  # vLLM then takes it whatever GPU_MEMORY_UTILIZATION says.
            spare = room + memory * (1 - needs.memory_share)
            room = needs.kv_cache_bytes if needs.kv_cache_bytes <= spare else 0
        tokens = self._kv_tokens(room, sharing, pool) if needs.shape.layers else None
        fits = room > 0 if tokens is None else tokens >= needs.context
        tokens = tokens and tokens * needs.data_parallel
        return Option(
            pool=pool.id,
            cards=pool.cards,
            memory_gb=pool.memory_gb,
            gpus=gpus,
            fits=fits,
            serves=fits and (tokens is None or tokens >= needs.context * needs.concurrency),
            kv_tokens=tokens,
            price_per_hour=pool.price_per_hour and round(pool.price_per_hour * gpus, 4),
            availability=pool.availability,
        )

    def _kv_tokens(self, room: float, gpus: int, pool: Pool) -> int:
        """The tokens that fit in `room`, counted like vLLM in sequences of the whole context."""
        needs = self.needs
        batch = needs.batch_tokens or (8192 if pool.memory_gb >= 80 else 2048)

        def sequence_bytes(in_flight: int) -> float:
            split = max(gpus // needs.pipeline_parallel, 1)
            values = needs.shape.kv_values(needs.context, split=split, in_flight=in_flight)
            return values * needs.kv_value_bytes / needs.pipeline_parallel

        settled = sequence_bytes(0)
        room -= sequence_bytes(batch * _BATCHES_IN_FLIGHT) - settled
        return max(int(room * needs.context / settled), 0)

    def as_json(self) -> Json:
        needs, recommended = self.needs, self.cheapest()
        return {
            "model": needs.model,
            "context": needs.context,
            "concurrency": needs.concurrency,
            "weights_bytes": needs.weights_bytes,
            "loaded_weights_bytes": needs.loaded_bytes,
            "kv_bytes_per_token": needs.shape.kv_values(1) * needs.kv_value_bytes,
            "kv_bytes_per_sequence": needs.shape.kv_values(needs.context) * needs.kv_value_bytes,
            "prices": self.catalog.source,
            "options": [asdict(option) for option in self.options],
            "recommended": recommended and asdict(recommended),
        }
