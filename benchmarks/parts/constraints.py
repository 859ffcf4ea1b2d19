"""What constraints cost, beside vLLM's own server on the same engine."""

import asyncio
import random
import statistics
import string
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.conditions import Conditions
from benchmarks.contenders.program import run_program
from benchmarks.loads import Figures
from benchmarks.parts import Part
from benchmarks.report import Results, number, ratio, table, times
from tests.support.ports import reserved_port
from tests.support.process import Process
from tests.support.servers import serve

Body = dict[str, Any]

CHATS, SEQUENCES, VOCABULARY, DRAFTS = 200, 256, 131_072, (0, 3)
KINDS = "schemas", "grammars"
MOST_CPU, MOST_MASK_TIME = 1.5, 1.3
"""As multiples of vLLM's."""
MOST_MORE_PROCESSES = 9
"""Than with no constraint: six that compile and three that compute masks."""
_RUNS = 3
_OPTIONS = {
    "tool_call_parser": "hermes",
    "enable_auto_tool_choice": "true",
    "chat_template": "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for turn in messages %}{{ turn.content }}{% endfor %}",
}


def names(chance: random.Random, count: int) -> list[str]:
    return ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def schema(chance: random.Random) -> Body:
    kinds = [{"type": "string"}, {"type": "integer"}, {"enum": names(chance, 3)}]
    properties = dict(zip(names(chance, 4), [*kinds, {"type": "string"}], strict=True))
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def tools(chance: random.Random) -> Body:
    functions = [{"name": name, "parameters": schema(chance)} for name in names(chance, 3)]
    listed = [{"type": "function", "function": one | {"strict": True}} for one in functions]
    return {"tools": listed, "tool_choice": "required"}


LOADS: dict[str, Callable[[random.Random], Body]] = {
    "no constraint": lambda _: {},
    "one schema": lambda _: {"structured_outputs": {"json": schema(random.Random(0))}},
    "200 schemas": lambda chance: {"structured_outputs": {"json": schema(chance)}},
    "200 lists of choices": lambda chance: {"structured_outputs": {"choice": names(chance, 4)}},
    "200 sets of required tools": tools,
}


@contextmanager
def vllm_server(conditions: Conditions) -> Iterator[tuple[Process, str]]:
    """As podllm does, it keeps statistics for /metrics and logs a line for each request."""
    program = ["-m", "vllm.entrypoints.openai.api_server", *conditions.flags]
    with (
        reserved_port() as port,
        Process(*program, "--host", "127.0.0.1", "--port", port) as server,
    ):
        server.wait_for("Application startup complete")
        yield server, f"http://127.0.0.1:{port}"


@contextmanager
def podllm_server(conditions: Conditions) -> Iterator[tuple[Process, str]]:
    with serve(**conditions.variables) as server:
        yield server, server.url


def cpu_seconds(server: Process) -> float:
    """Of the whole tree. A process that has ended counts in its parent's figures."""
    total = 0.0
    for process in (psutil.Process(server.pid), *server.descendants()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def send(server: Process, url: str, bodies: list[Body]) -> Figures:
    """Send them all at once."""

    async def chat(body: Body) -> int:
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"A chat failed: {await response.text()}\n{server.log}")
            return int((await response.json())["usage"]["completion_tokens"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before, chats, counts = cpu_seconds(server), asyncio.gather(*map(chat, bodies)), []
        while not chats.done():
            await asyncio.wait([chats], timeout=0.2)
            counts.append(1 + len(server.descendants()))
    spent = cpu_seconds(server) - before
    return {"cpu_s": spent, "tokens": sum(chats.result()), "processes": max(counts)}


def measure(
    start: Callable[[Conditions], AbstractContextManager[tuple[Process, str]]],
    conditions: Conditions,
) -> Figures:
    conditions = conditions.with_room_for(SEQUENCES).with_options(**_OPTIONS)
    chance, figures = random.Random(1), Figures()

    def run(load: str, count: int) -> Figures:
        common = {"model": conditions.model, "max_tokens": 32, "temperature": 0}
        asked = ([{"role": "user", "content": " ".join(names(chance, 4))}] for _ in range(count))
        bodies = [common | {"messages": one} | LOADS[load](chance) for one in asked]
        return asyncio.run(send(server, url, bodies))

    with start(conditions) as (server, url):
        for load in LOADS:
            run(load, 8)
        for load in LOADS:
            runs = [run(load, max(1, round(CHATS * conditions.scale))) for _ in range(_RUNS)]
            for name in runs[0]:
                of_runs = max if name == "processes" else statistics.mean
                figures[f"{name} {load}"] = of_runs(one[name] for one in runs)
    return figures


def measure_podllm(conditions: Conditions) -> Figures:
    return measure(podllm_server, conditions) | run_program("masks", conditions)


def _pair(results: Results, measure: str) -> tuple[float | None, float | None]:
    """vLLM's figure and podllm's. Both masks are timed in podllm's turn."""
    ours = results.get("podllm", {})
    return results.get("vllm", {}).get(measure, ours.get(f"vllm_{measure}")), ours.get(measure)


def report(results: Results, _pictures: Path) -> str:
    def compared(measure: str) -> list[str]:
        theirs, ours = _pair(results, measure)
        return [number(theirs), number(ours), times(ratio(ours, theirs))]

    def both(measure: str) -> str:
        return ", ".join(map(number, _pair(results, measure)))

    chats = table(
        ["200 chats", "vLLM, CPU s", "podllm, CPU s", "of vLLM", "tokens", "processes"],
        (
            [load, *compared(f"cpu_s {load}"), both(f"tokens {load}"), both(f"processes {load}")]
            for load in LOADS
        ),
    )
    masks = table(
        ["a step's masks", "drafts", "vLLM, ms", "podllm, ms", "of vLLM"],
        (
            [kind, str(drafts), *compared(f"masks {kind} {drafts}")]
            for kind in KINDS
            for drafts in DRAFTS
        ),
    )
    return f"{chats}\n\n{masks}"


def shortfalls(results: Results) -> list[str]:
    ours, found = results.get("podllm", {}), []
    for measure, value in ours.items():
        kind, _, load = measure.partition(" ")
        if kind == "processes":
            if (more := value - ours["processes no constraint"]) > MOST_MORE_PROCESSES:
                found.append(f"{load} take {more:g} more processes, over {MOST_MORE_PROCESSES}.")
        elif kind == "masks" or (kind == "cpu_s" and load.startswith(str(CHATS))):
            most = MOST_MASK_TIME if kind == "masks" else MOST_CPU
            if (share := ratio(value, _pair(results, measure)[0]) or 0) > most:
                found.append(f"`{measure}` is {share:.2f}x of vLLM's, and may be {most}x.")
    return found


PART = Part(
    {"vllm": partial(measure, vllm_server), "podllm": measure_podllm},
    report,
    rounds=1,
    shortfalls=shortfalls,
)
