"""Sends mixed jobs to a real worker through seeded faults and cancels, and accounts for each."""

import argparse
import json
import random
import re
import statistics
import string
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.costly_jobs import make_jobs, try_beside_a_stream
from tests.support.models import fast_dtype, make_fast_model
from tests.support.process import READY, ROOT, Process
from tests.support.queue import Fault, Job, Queue, Request

BATCH_SIZE, CALLERS, SAMPLES = 30, 120, 40
CANCELLED_SHARE, FAULTY_SHARE = 0.05, 0.03
# The model's process grows in steps of tens of MB, so a shared limit would hide a leak of ours.
MOST_GROWTH = {"MB in the worker": 3, "MB in its children": 60, "open files": 10}
LEAST_JOBS_FOR_GROWTH = 10_000  # The engine needs a quarter of these to warm up.
LONGEST_PAUSE, SECONDS_TO_RELEASE_MEMORY = 0.5, 12
# Python gives back only wholly empty megabytes, so it may keep the largest job's 160 MB for reuse.
MOST_MB_KEPT = 250

_REFUSALS = [Fault(status=status) for status in (429, 500, 502, 503)] + [
    Fault(status=429, headers={"Retry-After": "1"}),
    Fault(reset=True),
    Fault(delay=0.5),
]
_UPLOAD_FAULTS = 20 * [*_REFUSALS, Fault(reset=True, accepted=True)] + [Fault(504, delay=3600)]
_POLL_FAULTS = [*_REFUSALS, Fault(status=200, body=b"<html>"), Fault(status=200, body=b"[1]")]


@dataclass(frozen=True)
class Order:
    input: dict[str, Any]
    tokens: int | None
    """What a valid job must generate."""
    cancel_after_s: float | None


def make_order(chance: random.Random) -> Order:
    shares = {"prompt": 6, "prompts": 2, "messages": 2, "openai": 5, "invalid": 1}
    (kind,) = chance.choices(list(shares), list(shares.values()))
    # A new text of old words. New words would fill the tokenizer's cache, which looks like a leak.
    text = f"Story {' '.join(chance.choices(string.digits, k=9))}:"
    length = chance.randint(1, 48)
    stream = chance.random() < 0.5
    body: dict[str, Any] = {"stream": stream, "max_tokens": length, "ignore_eos": True}
    tokens: int | None = length
    if kind == "openai":
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        body = {
            "openai_route": "/v1/completions",
            "openai_input": {"prompt": text, **body, **usage},
        }
    elif kind == "prompts":
        body, tokens = {"prompt": [text, "And so"], "n": 2, "logprobs": 1, **body}, 4 * length
    elif kind == "messages":
        body["messages"] = [{"role": "user", "content": text}]
    elif kind == "prompt":
        body |= {"prompt": text, "temperature": 0}
    else:
        body, tokens = {**body, "prompt": text, "max_tokens": 10.5}, None
    cancelled = chance.random() < CANCELLED_SHARE
    return Order(body, tokens, chance.uniform(0, 1) if cancelled else None)


class Saboteur:
    """Decides each request's fate, and notes the uploads that the worker has to repeat."""

    def __init__(self, seed: int) -> None:
        self.outage_ends = 0.0
        self.faults = 0
        self.unanswered: set[int] = set()
        self._chance = random.Random(seed)

    def __call__(self, request: Request) -> Fault | None:
        if request.job_id and request.at < self.outage_ends:
            fault = Fault(status=503)
        elif self._chance.random() < FAULTY_SHARE:
            fault = self._chance.choice(_UPLOAD_FAULTS if request.job_id else _POLL_FAULTS)
        else:
            return None
        self.faults += 1
        if fault.accepted:
            self.unanswered.add(id(request))
        return fault


def audit(order: Order, job: Job, unanswered: set[int]) -> str | None:
    """What is wrong with a job that was not cancelled."""
    results = [upload for upload in job.result_uploads if id(upload) not in unanswered]
    if len(results) != 1 or len({upload.body for upload in job.result_uploads}) != 1:
        return f"it ended {len(results)} times"
    pairs = zip(job.chunk_uploads, job.chunks, strict=True)
    stream = [chunk for upload, chunk in pairs if id(upload) not in unanswered]
    if order.tokens is None:
        refused = job.error and job.error["type"] == "invalid_request_error"
        last_chunks = [{"error": job.error}] if order.input["stream"] else []
        return None if refused and stream == last_chunks else "it was not refused as it should be"
    if job.error:
        return f"it failed: {job.error['message']}"
    result_only = not order.input.get("openai_input", {"stream": True})["stream"]
    if stream != ([] if result_only else job.output):
        return "its stream differs from its result"
    counts = re.findall(r'(?:completion_tokens|output)\\?": ?(\d+)', json.dumps(job.output))
    return None if counts and int(counts[-1]) == order.tokens else "it has the wrong length"


def footprint(worker: Process) -> dict[str, float]:
    """Mapped files are left out: a host that evicts them would hide a leak of the same size."""
    processes = [psutil.Process(worker.pid), *worker.descendants()]
    used = processes[0].memory_info()
    own = (used.rss - used.shared) / 1e6
    # Forked children share pages, which count once here.
    rollups = "".join(Path(f"/proc/{one.pid}/smaps_rollup").read_text() for one in processes[1:])
    children = [int(size) * 1024 / 1e6 for size in re.findall(r"Pss_Anon: +(\d+)", rollups)]
    files = sum(process.num_fds() for process in processes)
    return dict(zip(MOST_GROWTH, (own, sum(children), files), strict=True))


def growth(samples: list[float]) -> tuple[float, float]:
    """Medians of the run's second quarter and of its last. The first is the warm-up."""
    quarter = max(1, len(samples) // 4)
    return statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])


def try_costly_jobs(worker: Process, queue: Queue, seed: int, rounds: int) -> list[str]:
    """Print what each did to a stream beside it, and return what went wrong."""
    problems, pauses, before = [], [0.0], footprint(worker)["MB in the worker"]
    for name, job_input in make_jobs(seed, rounds):
        # One try: a second would find the first's imports, caches and compiled kernels.
        trial = try_beside_a_stream(queue, job_input)
        print(f"{name}: {trial.outcome}, longest pause {trial.longest_pause:.2f} s", flush=True)
        pauses.append(trial.longest_pause)
        if trial.longest_pause > LONGEST_PAUSE or trial.outcome == "server_error":
            problems.append(f"The costly job '{name}' hurt another, or failed: {trial}.")
    time.sleep(SECONDS_TO_RELEASE_MEMORY)
    kept = footprint(worker)["MB in the worker"] - before
    print(f"{len(pauses) - 1} costly jobs: longest pause {max(pauses):.2f} s, {kept:.0f} MB kept")
    return problems + [f"Costly jobs left {kept:.0f} MB in the worker."] * (kept > MOST_MB_KEPT)


def soak(
    worker: Process, queue: Queue, count: int, seed: int, outage_s: float, costly_rounds: int
) -> list[str]:
    """Print the figures, and return what went wrong."""

    def call(order: Order) -> Job:
        job = queue.submit(order.input)
        if order.cancel_after_s is not None and not job.ended.wait(order.cancel_after_s):
            queue.cancel(job)
        return job.wait()

    chance = random.Random(seed)
    orders = [make_order(chance) for _ in range(count)]
    queue.fault = saboteur = Saboteur(seed)
    began, jobs, samples = time.monotonic(), [], []
    with ThreadPoolExecutor(CALLERS) as callers:
        for job in callers.map(call, orders):
            jobs.append(job)
            if len(jobs) == count // 2:
                saboteur.outage_ends = time.monotonic() + outage_s
            if len(jobs) % max(1, count // SAMPLES) == 0:
                samples.append(footprint(worker))
                print(len(jobs), "jobs", *(f"| {n:.0f} {unit}" for unit, n in samples[-1].items()))
    seconds, most_held = time.monotonic() - began, queue.most_held
    queue.fault = lambda _: None
    problems = try_costly_jobs(worker, queue, seed, costly_rounds) if costly_rounds else []
    worker.popen.terminate()
    exit_code = worker.wait()

    logged = Counter(re.findall(r"job=(\S+) outcome=", worker.log))
    problems += [f"The worker's exit code was {exit_code}."] if exit_code else []
    for order, job in zip(orders, jobs, strict=True):
        if not job.cancelled and (problem := audit(order, job, saboteur.unanswered)):
            problems.append(f"Job {job.id}: {problem}.")
        if logged[job.id] != bool(job.taken_at):
            problems.append(f"Job {job.id} has {logged[job.id]} log lines.")
    if most_held >= CALLERS:
        problems.append("The worker took every job that was sent, with no room for them.")
    print(f"{count} jobs in {seconds:.0f} s: {dict(Counter(job.status for job in jobs))}")
    print(
        f"{saboteur.faults} faults in {len(queue.requests)} requests; at most {most_held} jobs held"
    )
    for unit, allowed in MOST_GROWTH.items():
        early, late = growth([sample[unit] for sample in samples])
        print(f"{early:.0f} {unit} after warm-up, {late:.0f} at the end")
        if late - early > allowed and count >= LEAST_JOBS_FOR_GROWTH:
            problems.append(f"{late - early:.0f} more {unit}.")
    if count < LEAST_JOBS_FOR_GROWTH:
        print(f"Growth is judged only in a run of {LEAST_JOBS_FOR_GROWTH:,} jobs or more.")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outage", type=float, default=60, help="seconds in which uploads fail")
    parser.add_argument("--costly", type=int, default=3, help="rounds of costly jobs")
    options = parser.parse_args()
    if options.jobs < SAMPLES:
        parser.error(f"--jobs must be at least {SAMPLES}")
    with tempfile.TemporaryDirectory() as folder, Queue(round_trip=0.01, ping_ms=1000) as queue:
        model = make_fast_model(Path(folder))
        variables = {"MODEL_NAME": model, "DTYPE": fast_dtype(), "MAX_NUM_SEQS": BATCH_SIZE}
        # So that no step of the engine is a pause: none is large, and none compiles a kernel.
        variables |= {"MAX_NUM_BATCHED_TOKENS": 256, "TORCHDYNAMO_DISABLE": 1}
        variables["KV_CACHE_MEMORY_BYTES"] = "100M"  # A larger one fills all along, like a leak.
        with Process(ROOT / "handler.py", **variables, **queue.environment) as worker:
            worker.wait_for(READY)
            problems = soak(
                worker, queue, options.jobs, options.seed, options.outage, options.costly
            )
    print("\n".join(problems[:50]) or "Every job is accounted for.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
