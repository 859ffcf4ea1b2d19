"""podllm's downloader against the hub's own client, from a stand-in hub."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.conditions import Conditions
from benchmarks.contenders.program import run_program
from benchmarks.loads import Figures
from benchmarks.parts import Part
from benchmarks.report import Results, number, ratio, table, times
from tests.models.samples import SMALL
from tests.support.hub import Hub, safetensors

MODEL = "stand-in/model"
SHARDS, SHARD_BYTES, XORB_BYTES = 4, 128_000_000, 16_000_000


class Case(NamedTuple):
    has_xet: bool
    connection_speed: float | None


CASES = {
    "HTTP, unlimited": Case(False, None),
    "HTTP, 80 MB/s a connection": Case(False, 80e6),
    "Xet, unlimited": Case(True, None),
    "Xet, 20 MB/s a connection": Case(True, 20e6),
}
_XET_CASES = {name: case for name, case in CASES.items() if case.has_xet}


@cache
def prepared_hub(shard_bytes: int) -> tuple[Hub, int]:
    """A hub with the model hashed and split already, and the bytes of its weights."""
    hub = Hub()
    hub.xorb_size = XORB_BYTES
    weights = {
        f"model-{shard:05d}-of-{SHARDS:05d}.safetensors": safetensors(shard_bytes, bytes([shard]))
        for shard in range(1, SHARDS + 1)
    }
    hub.publish(MODEL, SMALL | weights)
    for name, data in weights.items():
        hub.etag_of(name, data)
        hub.xorbs_of(data, XORB_BYTES)
    return hub, sum(map(len, weights.values()))


def measure(who: str, cases: Mapping[str, Case], conditions: Conditions, **more: str) -> Figures:
    hub, size = prepared_hub(round(SHARD_BYTES * conditions.scale))
    speeds = {}
    with hub, tempfile.TemporaryDirectory() as home:
        variables = {"HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": "1", **hub.environment, **more}
        variables |= {"HF_HUB_DISABLE_XET": "0", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        for name, case in cases.items():
            hub.offers_xet, hub.connection_speed = case
            hub.xet_offsets.clear()
            run = run_program("download", replace(conditions, model=MODEL), who, **variables)
            if run["bytes"] != size or bool(hub.xet_offsets) != case.has_xet:
                raise RuntimeError(f"{who} did not fetch all the weights over {name}.")
            speeds[name] = size / 1e6 / run["seconds"]
    return speeds


def report(results: Results, _pictures: Path) -> str:
    def row(case: str) -> list[str]:
        usual, fast, ours = (results.get(name, {}).get(case) for name in PART.contenders)
        share = ratio(ours, max(usual or 0, fast or 0))
        return [case, number(usual), number(fast), number(ours), times(share)]

    header = ["MB a second", "hub's client", "in high-performance mode", "podllm", "of the better"]
    return table(header, map(row, CASES))


PART = Part(
    {
        "hub": partial(measure, "hub", CASES, HF_XET_HIGH_PERFORMANCE="0"),
        "hub_fast": partial(measure, "hub", _XET_CASES, HF_XET_HIGH_PERFORMANCE="1"),
        "podllm": partial(measure, "podllm", CASES),
    },
    report,
    rounds=3,
)
