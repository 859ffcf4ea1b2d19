"""The hosts and GPUs that a deployment asks for."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from podllm.client.management import Json
from podllm.config import Findings
from podllm.deploy.choices import Choices
from podllm.deploy.needs import MOST_GPUS, Needs
from podllm.deploy.plan import Plan
from podllm.deploy.pools import Catalog, Pool, read_catalog
from podllm.deploy.stock_image import is_stock, min_cuda
from podllm.deploy.support import mark_unsupported
from podllm.errors import InvalidRequest
from podllm.models.layers import ModelConfig

_MOST_POOLS = 3
_DEAREST_FALLBACK = 2
"""A pool stands in for a cheaper one at up to so many times its price."""


def find_hosts(
    choices: Choices,
    images: Sequence[str],
    model: ModelConfig,
    needs: Needs | None,
    endpoint: Json,
    environ: Mapping[str, str],
    findings: Findings,
) -> Catalog:
    """Read the catalog for the first of `images` that has hosts free."""
    counts = needs.gpu_counts() if needs and not choices.gpus else [choices.gpus or 1]
    found = []
    for image in images:
        catalog = asyncio.run(read_catalog(environ, findings, image, counts, endpoint))
        catalog = mark_unsupported(catalog, model)
        found.append((shortage := _shortage(choices, catalog, needs), catalog))
        if not any(shortage):
            break
    _, catalog = min(found, key=lambda pair: pair[0])
    if catalog.image != images[0]:
        findings.warn(
            f"{catalog.image} is taken in place of {images[0]}, as hosts with CUDA "
            f"{min_cuda(images[0])} are short just now. To wait for them, name it with --image."
        )
    return catalog


def _shortage(choices: Choices, catalog: Catalog, needs: Needs | None) -> tuple[bool, bool]:
    """Whether no suitable GPUs are free, and whether only far dearer ones are."""
    if choices.gpu:
        pools = map(catalog.pool, choices.gpu.split(","))
        return all(pool.stock.get(choices.gpus or 1) == "NONE" for pool in pools), False
    if not needs or not (ranked := Plan(needs, catalog).ranked(choices.gpus)):
        return False, False
    prices = [option.price_per_hour or 0 for option in ranked]
    return ranked[0].availability == "NONE", prices[0] > _DEAREST_FALLBACK * min(prices)


def choose_gpu(
    choices: Choices, existing: Json, catalog: Catalog, plan: Plan | None, findings: Findings
) -> Json:
    """Choose the GPUs named; else the endpoint's own, while the model fits; else the plan's."""
    before = existing.get("gpu") or {}
    if choices.gpu:
        pools = [_named(name, choices, catalog, findings) for name in choices.gpu.split(",")]
        count = choices.gpus or before.get("count", 1)
        if plan and not choices.gpus:
            count = max(_fewest_gpus(plan, pool) for pool in pools)
    elif before and _current_gpus_fit(choices, before, catalog, plan):
        if not choices.gpus:
            return {"pools": before["pools"], "count": before.get("count", 1)}
        pools, count = [catalog.pool(name) for name in before["pools"]], choices.gpus
    elif plan:
        pools, count = _best_pools(plan, choices.gpus)
    else:
        raise InvalidRequest("The model's size is unknown, so choose a pool with --gpu.")
    if plan:
        _check(plan, pools, count, findings)
    return {"pools": list(dict.fromkeys(pool.id for pool in pools)), "count": count}


def _named(name: str, choices: Choices, catalog: Catalog, findings: Findings) -> Pool:
    if not (pool := catalog.pool(name)).is_supported:
        lack = f"vLLM has no kernels for this model's attention or quantization on {pool.id}."
        if is_stock(catalog.image) and not choices.gpus:
            raise InvalidRequest(f"{lack} Choose another pool. To try all the same, give --gpus.")
        findings.warn(lack)
    return replace(pool, is_supported=True)


def _fewest_gpus(plan: Plan, pool: Pool) -> int:
    if not (best := plan.best_in(pool)).serves:
        raise InvalidRequest(
            f"By the estimate, {_asked(plan)} does not fit {best.gpus} x {pool.id}. "
            "`podllm plan` shows where it does. To try all the same, give --gpus."
        )
    return best.gpus


def _current_gpus_fit(choices: Choices, before: Json, catalog: Catalog, plan: Plan | None) -> bool:
    count = choices.gpus or before.get("count", 1)
    pools = [pool for pool in catalog.pools if pool.id in before["pools"]]
    if not plan:
        return all(pool.is_supported for pool in pools)
    is_usable = count in plan.needs.gpu_counts()
    return is_usable and all(plan.option(pool, count).serves for pool in pools)


def _best_pools(plan: Plan, gpus: int | None) -> tuple[list[Pool], int]:
    """The recommended pool, and others for RunPod to fall back on."""
    if not (ranked := plan.ranked(gpus)):
        raise InvalidRequest(
            f"By the estimate, {_asked(plan)} fits no pool on {gpus or f'up to {MOST_GPUS}'} GPUs. "
            "Lower --context, --concurrency or MAX_NUM_SEQS, or take a quantized model."
        )
    count, limit = ranked[0].gpus, _DEAREST_FALLBACK * (ranked[0].price_per_hour or 0)
    options = [one for one in plan.ranked(count) if (one.price_per_hour or 0) <= limit]
    return [plan.catalog.pool(option.pool) for option in options[:_MOST_POOLS]], count


def _check(plan: Plan, pools: list[Pool], count: int, findings: Findings) -> None:
    usable = plan.needs.gpu_counts()
    if count not in usable:
        raise InvalidRequest(
            f"--gpus is {count}, and with these settings {plan.needs.model} uses "
            f"{' or '.join(map(str, usable))}."
        )
    options = [plan.option(pool, count) for pool in pools]
    for option in options:
        if not option.serves:
            findings.warn(f"By the estimate, {_asked(plan)} does not fit {count} x {option.pool}.")
    if all(option.availability == "NONE" for option in options):
        names = " or ".join(pool.id for pool in pools)
        findings.warn(f"{names} has no GPUs free just now, so workers will have to wait.")


def _asked(plan: Plan) -> str:
    needs = plan.needs
    return f"{needs.model} with {needs.concurrency} x {needs.context:,} tokens"
