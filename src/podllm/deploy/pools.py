"""RunPod's GPU pools and their prices: from its catalog, or else from a dated table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from podllm.client.management import Api, Json, has_account
from podllm.config import Findings
from podllm.deploy.stock_image import min_cuda
from podllm.errors import InvalidRequest, PodllmError
from podllm.fields.names import hint

_STOCK = ("NONE", "LOW", "MEDIUM", "HIGH")


@dataclass(frozen=True)
class Pool:
    id: str
    cards: str
    memory_gb: int
    price_per_hour: float | None
    """Dollars, for one GPU."""
    availability: str | None = None


@dataclass(frozen=True)
class Catalog:
    pools: Sequence[Pool]
    source: str

    def pool(self, name: str) -> Pool:
        by_id = {pool.id: pool for pool in self.pools}
        if pool := by_id.get(name.strip().upper()):
            return pool
        known = f"The pools are {', '.join(by_id)}."
        raise InvalidRequest(f"--gpu must be a pool, got {name!r}.{hint(name, by_id)} {known}")

    def worker_price(self, gpu: Json | None) -> float | None:
        """Dollars an hour for an endpoint's `gpu`, in the dearest of its pools."""
        prices = {pool.id: pool.price_per_hour for pool in self.pools}
        own = [prices.get(name) for name in gpu["pools"]] if gpu else []
        if not gpu or None in own:
            return None
        return round(max(price or 0 for price in own) * int(gpu.get("count", 1)), 4)


TABLE = Catalog(
    [
        Pool(name, cards, memory, per_second and round(per_second * 3600, 4))
        for name, cards, memory, per_second in (
            ("AMPERE_16", "A4000, A4500, RTX 4000", 16, 0.00016),
            ("AMPERE_24", "L4, A5000, 3090", 24, 0.00019),
            ("ADA_24", "4090", 24, 0.00031),
            ("ADA_32_PRO", "5090", 32, None),
            ("AMPERE_48", "A6000, A40", 48, 0.00034),
            ("ADA_48_PRO", "L40, L40S, 6000 Ada", 48, 0.00053),
            ("AMPERE_80", "A100", 80, 0.00076),
            ("ADA_80_PRO", "H100", 80, 0.00116),
            ("BLACKWELL_96", "RTX PRO 6000", 96, 0.00111),
            ("HOPPER_141", "H200", 141, 0.00155),
            ("BLACKWELL_180", "B200", 180, 0.00240),
        )
    ],
    "RunPod's price list of 2026-06-08",
)


async def read_catalog(
    environ: Mapping[str, str], findings: Findings, image: str | None = None
) -> Catalog:
    """Read the pools, with their stock of hosts that can run `image`."""
    if not has_account(environ):
        return TABLE
    query = {"include": "AVAILABILITY", "product": "SERVERLESS", "minCudaVersion": min_cuda(image)}
    try:
        async with Api(environ) as api:
            cards = await api.list("/v2/catalog/gpus", "gpus", **query)
    except PodllmError as error:
        findings.warn(f"Prices are from {TABLE.source}, as the catalog failed. {error.message}")
        return TABLE
    by_pool = defaultdict(list)
    for card in cards:
        if card.get("pool") and card.get("manufacturer") != "AMD":
            by_pool[card["pool"]].append(card)
    pools = [_pool(name, cards) for name, cards in by_pool.items()]
    return Catalog(sorted(pools, key=lambda pool: pool.memory_gb), "RunPod's catalog")


def _pool(name: str, cards: list[Json]) -> Pool:
    """Sum up a pool by its smallest and dearest card, since a worker may get any."""
    prices = [price for card in cards if (price := card["price"].get("serverless"))]
    stock = [level for level in _STOCK if any(card.get("availability") == level for card in cards)]
    return Pool(
        name,
        ", ".join(card["name"] for card in cards),
        min(card["memory"] for card in cards),
        max(prices, default=None),
        stock[-1] if stock else None,
    )
