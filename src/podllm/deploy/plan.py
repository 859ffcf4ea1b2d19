"""Which GPU pools hold a model, on how many GPUs, and at what price. All of it is an estimate."""

from dataclasses import asdict, dataclass

from podllm.client.management import Json
from podllm.deploy.needs import Needs
from podllm.deploy.pools import Catalog, Pool

# A card's "24 GB" is between 24e9 and 24 * 2**30 bytes, by its maker and its ECC.
_GB = 10**9
# For CUDA, its graphs and activations. vLLM takes larger batches on larger cards.
_OVERHEAD_BYTES, _OVERHEAD_SHARE = 1.5 * _GB, 0.04
_BATCHES_IN_FLIGHT = 2
_ONE_GPU_PREMIUM = 1.25
"""One GPU is worth this much more than several, which start slower and are free less often."""


@dataclass(frozen=True)
class Option:
    """How the model would run in one pool."""

    pool: str
    cards: str
    memory_gb: int
    gpus: int
    supported: bool
    """vLLM has kernels for the model's attention and quantization on these cards."""
    fits: bool
    """The weights, and one sequence of the whole context."""
    serves: bool
    """As many such sequences as were asked for."""
    kv_tokens: int | None
    """None for a model that keeps no KV cache."""
    sequences: int
    """How many of the whole context a worker runs at once."""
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

    def ranked(self, gpus: int | None = None) -> list[Option]:
        """The options that serve: those in stock first, and among them the cheapest."""

        def rank(option: Option) -> tuple[bool, float, int]:
            price = (option.price_per_hour or 0) * (_ONE_GPU_PREMIUM if option.gpus > 1 else 1)
            return option.availability == "NONE", price, option.gpus

        options = [self.option(pool, gpus) for pool in self.catalog.pools] if gpus else self.options
        return sorted((one for one in options if one.serves and one.price_per_hour), key=rank)

    def best_in(self, pool: Pool) -> Option:
        """The fewest GPUs that serve, or else the most that the model can use."""
        options = [self.option(pool, gpus) for gpus in self.needs.gpu_counts()]
        return next((option for option in options if option.serves), options[-1])

    def sequences(self, gpu: Json) -> int:
        """How many a worker runs at once, in the smallest pool of an endpoint's `gpu`."""
        pools = (pool for pool in self.catalog.pools if pool.id in gpu["pools"])
        return min((self.option(pool, gpu["count"]).sequences for pool in pools), default=0)

    def option(self, pool: Pool, gpus: int) -> Option:
        needs = self.needs
        sharing = max(gpus // needs.data_parallel, 1)
        memory = pool.memory_gb * _GB
        room = memory * (needs.memory_share - _OVERHEAD_SHARE) - _OVERHEAD_BYTES
        room -= needs.loaded_bytes / sharing
        if needs.kv_cache_bytes:  # vLLM then takes it whatever GPU_MEMORY_UTILIZATION says.
            spare = room + memory * (1 - needs.memory_share)
            room = needs.kv_cache_bytes if needs.kv_cache_bytes <= spare else 0
        split = max(sharing // needs.pipeline_parallel, 1)
        # vLLM's default batch, which is larger from an H100 up.
        is_large = pool.memory_gb >= 80 and pool.capability != 80
        batch_size = needs.batch_size or (1024 if is_large else 256)
        batch_tokens = needs.batch_tokens or (8192 if is_large else 2048)
        tokens = self._kv_tokens(room, split, batch_tokens)
        fits = room > 0 if tokens is None else tokens >= needs.context
        fits = fits and pool.is_supported and self._holds_the_batch(room, split)
        sequences = batch_size if tokens is None else min(tokens // needs.context, batch_size)
        tokens = tokens and tokens * needs.data_parallel
        return Option(
            pool=pool.id,
            cards=pool.cards,
            memory_gb=pool.memory_gb,
            gpus=gpus,
            supported=pool.is_supported,
            fits=fits,
            serves=fits and (tokens is None or tokens >= needs.context * needs.concurrency),
            kv_tokens=tokens,
            sequences=sequences * needs.data_parallel * fits,
            price_per_hour=pool.price_per_hour and round(pool.price_per_hour * gpus, 4),
            availability=pool.stock.get(gpus),
        )

    def _kv_tokens(self, room: float, split: int, batch_tokens: int) -> int | None:
        """The tokens that fit in `room`, counted like vLLM in sequences of the whole context."""
        needs = self.needs
        settled, reading = (
            needs.shape.cache_bytes(needs.context, split=split, in_flight=in_flight)
            for in_flight in (0, batch_tokens * _BATCHES_IN_FLIGHT)
        )
        room = room * needs.pipeline_parallel - (reading - settled)
        return max(int(room * needs.context / settled), 0) if settled else None

    def _holds_the_batch(self, room: float, split: int) -> bool:
        """vLLM wants a block of state for each of MAX_NUM_SEQS. An unset one, the worker lowers."""
        needs = self.needs
        if needs.is_eager or not needs.batch_size:
            return True
        return needs.batch_size * needs.shape.block(split)[1] <= room * needs.pipeline_parallel

    def as_json(self) -> Json:
        needs, ranked = self.needs, self.ranked()
        return {
            "model": needs.model,
            "image": self.catalog.image,
            "context": needs.context,
            "concurrency": needs.concurrency,
            "weights_bytes": needs.weights_bytes,
            "loaded_weights_bytes": needs.loaded_bytes,
            "kv_bytes_per_token": sum(layer.token_bytes(1) for layer in needs.shape.layers),
            "kv_bytes_per_sequence": needs.shape.cache_bytes(needs.context),
            "state_bytes_per_sequence": needs.shape.cache_bytes(0),
            "prices": self.catalog.source,
            "options": [asdict(option) for option in self.options],
            "recommended": asdict(ranked[0]) if ranked else None,
        }
