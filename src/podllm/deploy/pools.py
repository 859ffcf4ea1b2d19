"""RunPod's GPU pools and their prices: from its catalog, or else from a dated table."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from podllm.client.management import Api, Json, has_account
from podllm.config import Findings
from podllm.deploy.stock_image import IMAGE, min_cuda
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
    capability: int | None
    """The compute capability of its oldest card, times ten."""
    card_ids: frozenset[str] = frozenset()
    stock: Mapping[int, str] = field(default_factory=dict)
    """For workers of so many GPUs."""
    is_supported: bool = True


@dataclass(frozen=True)
class Catalog:
    pools: Sequence[Pool]
    source: str
    image: str = IMAGE
    """The stock is of hosts that can run this."""

    def pool(self, name: str) -> Pool:
        by_id = {pool.id: pool for pool in self.pools}
        if pool := by_id.get(name.strip().upper()):
            return pool
        known = f"The pools are {', '.join(by_id)}."
        raise InvalidRequest(f"--gpu must be a pool, got {name!r}.{hint(name, by_id)} {known}")

    def worker_price(self, gpu: Json | None, cards: Collection[str] = ()) -> float | None:
        """Dollars an hour for an endpoint's `gpu`: in its dearest pool, or that of these cards."""
        prices = {pool.id: pool.price_per_hour for pool in self.pools}
        used = [pool.id for pool in self.pools if pool.card_ids.intersection(cards)]
        own = [prices.get(name) for name in used or gpu["pools"]] if gpu else []
        if not gpu or None in own:
            return None
        return round(max(price or 0 for price in own) * int(gpu.get("count", 1)), 4)


TABLE = Catalog(
    [
        Pool(name, cards, memory, per_second and round(per_second * 3600, 4), capability)
        for name, cards, memory, per_second, capability in (
            ("AMPERE_16", "A4000, A4500, RTX 4000", 16, 0.00016, 86),
            ("AMPERE_24", "L4, A5000, 3090", 24, 0.00019, 86),
            ("ADA_24", "4090", 24, 0.00031, 89),
            ("ADA_32_PRO", "5090", 32, None, 120),
            ("AMPERE_48", "A6000, A40", 48, 0.00034, 86),
            ("ADA_48_PRO", "L40, L40S, 6000 Ada", 48, 0.00053, 89),
            ("AMPERE_80", "A100", 80, 0.00076, 80),
            ("ADA_80_PRO", "H100", 80, 0.00116, 90),
            ("BLACKWELL_96", "RTX PRO 6000", 96, 0.00111, 120),
            ("HOPPER_141", "H200", 141, 0.00155, 90),
            ("BLACKWELL_180", "B200", 180, 0.00240, 100),
        )
    ],
    "RunPod's price list of 2026-06-08",
)


async def read_catalog(
    environ: Mapping[str, str],
    findings: Findings,
    image: str = IMAGE,
    counts: Collection[int] = (),
    endpoint: Json | None = None,
) -> Catalog:
    """Read the pools, and their stock of hosts for `image`, with so many GPUs, near `endpoint`."""
    if not has_account(environ):
        return Catalog(TABLE.pools, TABLE.source, image)
    query = {"include": "AVAILABILITY", "product": "SERVERLESS", "minCudaVersion": min_cuda(image)}
    try:
        async with Api(environ) as api:
            cards = {
                count: await api.list("/v2/catalog/gpus", "gpus", count=str(count), **query)
                for count in sorted({1, *counts})
            }
            centres = await _data_centres(api, endpoint or {}, findings)
    except PodllmError as error:
        findings.warn(f"Prices are from {TABLE.source}, as the catalog failed. {error.message}")
        return Catalog(TABLE.pools, TABLE.source, image)
    nvidia = (card for card in cards[1] if card.get("manufacturer") != "AMD")
    names = dict.fromkeys(card["pool"] for card in nvidia if card.get("pool"))
    pools = sorted((_pool(name, cards, centres) for name in names), key=lambda one: one.memory_gb)
    return Catalog(pools, "RunPod's catalog", image)


async def _data_centres(api: Api, endpoint: Json, findings: Findings) -> list[str]:
    """Where the endpoint's workers must be. It is empty where they may be anywhere."""
    paths = [f"/v2/network-volumes/{quote(one, '')}" for one in endpoint.get("networkVolumes", ())]
    try:
        centres = [(await api.call("GET", path))["dataCenter"] for path in paths]
    except PodllmError as error:
        findings.warn(f"The volume's data centre is unknown, so stock is for all. {error.message}")
        return []
    return centres or endpoint.get("dataCenterIds") or []


def _pool(name: str, by_count: Mapping[int, list[Json]], centres: list[str]) -> Pool:
    """Sum up a pool by its smallest and dearest card, since a worker may get any."""

    def stock(cards: list[Json]) -> str:
        places = [card for card in cards if card.get("pool") == name]
        if centres:
            listed = (place for card in places for place in card.get("dataCenters", ()))
            places = [place for place in listed if place["id"] in centres]
        levels = {place.get("availability") for place in places}
        return next((level for level in reversed(_STOCK) if level in levels), "NONE")

    cards = [card for card in by_count[1] if card.get("pool") == name]
    return Pool(
        name,
        ", ".join(card["name"] for card in cards),
        min(card["memory"] for card in cards),
        max(filter(None, (card["price"].get("serverless") for card in cards)), default=None),
        next((pool.capability for pool in TABLE.pools if pool.id == name), None),
        frozenset(card["id"] for card in cards),
        {count: stock(cards) for count, cards in by_count.items()},
    )
