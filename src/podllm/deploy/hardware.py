"""The GPUs that a deployment asks for."""

from podllm.client.management import Json
from podllm.config import Findings
from podllm.deploy.choices import Choices
from podllm.deploy.plan import MOST_GPUS, Plan
from podllm.deploy.pools import Catalog, Pool
from podllm.errors import InvalidRequest


def choose_gpu(
    choices: Choices, existing: Json, catalog: Catalog, plan: Plan | None, findings: Findings
) -> Json:
    """Choose the GPUs named; else the endpoint's own, while the model fits; else the cheapest."""
    before = existing.get("gpu") or {}
    if choices.gpu:
        pools = [catalog.pool(name) for name in choices.gpu.split(",")]
        count = choices.gpus or before.get("count", 1)
        if plan and not choices.gpus:
            count = max(_fewest_gpus(plan, pool) for pool in pools)
    elif before and _current_gpus_fit(choices, before, catalog, plan):
        if not choices.gpus:
            return {"pools": before["pools"], "count": before.get("count", 1)}
        pools, count = [catalog.pool(name) for name in before["pools"]], choices.gpus
    elif plan:
        pools, count = _cheapest(plan, choices.gpus)
    else:
        raise InvalidRequest("The model's size is unknown, so choose a pool with --gpu.")
    if plan:
        _check(plan, pools, count, findings)
    return {"pools": list(dict.fromkeys(pool.id for pool in pools)), "count": count}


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
        return True
    return count in plan.gpu_counts() and all(plan.option(pool, count).serves for pool in pools)


def _cheapest(plan: Plan, gpus: int | None) -> tuple[list[Pool], int]:
    if not (best := plan.cheapest(gpus)):
        raise InvalidRequest(
            f"By the estimate, {_asked(plan)} fits no pool on {gpus or f'up to {MOST_GPUS}'} GPUs. "
            "Lower --context or --concurrency, or take a quantized model."
        )
    return [plan.catalog.pool(best.pool)], best.gpus


def _check(plan: Plan, pools: list[Pool], count: int, findings: Findings) -> None:
    usable = plan.gpu_counts()
    if count not in usable:
        raise InvalidRequest(
            f"--gpus is {count}, and with these settings {plan.needs.model} uses "
            f"{' or '.join(map(str, usable))}."
        )
    for option in (plan.option(pool, count) for pool in pools):
        if not option.serves:
            findings.warn(f"By the estimate, {_asked(plan)} does not fit {count} x {option.pool}.")
        if option.availability == "NONE":
            findings.warn(f"{option.pool} has no GPUs free just now, so workers will have to wait.")


def _asked(plan: Plan) -> str:
    needs = plan.needs
    return f"{needs.model} with {needs.concurrency} x {needs.context:,} tokens"
