"""Sends mixed jobs to a real worker through faults, cancels and freezes, and accounts for each."""

import argparse
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.costly_jobs import make_jobs, try_beside_a_stream
from benchmarks.soak.audit import audit, is_error, is_plain_stream
from benchmarks.soak.memory import footprint, judge_growth
from benchmarks.soak.orders import Order, make_order
from benchmarks.soak.saboteur import FREEZES, Saboteur
from tests.support.models import fast_dtype, make_fast_vision_model
from tests.support.process import READY, ROOT, Process
from tests.support.queue import Job, Queue

BATCH_SIZE, CALLERS, SAMPLES = 30, 120, 40
STALL_SECONDS, MOST_SECONDS_AFTER_THAW = 10, 1
LONGEST_PAUSE, SECONDS_TO_RELEASE_MEMORY = 0.5, 12
# Python gives back only wholly empty megabytes, so it may keep the largest job's 160 MB for reuse.
MOST_MB_KEPT = 250


def try_idle_freeze(worker: Process, queue: Queue, seconds: float) -> list[str]:
    """Let the open poll die unnoticed in a freeze, and time the next job from the thaw."""
    usual, queue.poll_seconds = queue.poll_seconds, 600
    polls = len(queue.calls("take"))
    queue.wait_until(lambda: len(queue.calls("take")) > polls and queue.open_polls)
    with worker.frozen(seconds):
        queue.drop_connections(silently=True)
        queue.poll_seconds = usual
        queue.wait_until(lambda: not queue.open_polls)
        job = queue.submit({"prompt": "Hi", "max_tokens": 1})
    status, waited = job.wait().status, (job.taken_at or math.inf) - job.submitted_at
    print(said := f"After an idle freeze, a job was taken in {waited:.2f} s: {status}.")
    return [said] * (waited > MOST_SECONDS_AFTER_THAW or status != "COMPLETED")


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


def soak(worker: Process, queue: Queue, options: argparse.Namespace) -> list[str]:
    """Print the figures, and return what went wrong."""
    count, seed = options.jobs, options.seed

    def call(order: Order) -> Job:
        job = queue.submit(order.input)
        if order.cancel_after_s is not None and not job.ended.wait(order.cancel_after_s):
            queue.cancel(job)
        return job.wait()

    chance = random.Random(seed)
    orders = [make_order(chance) for _ in range(count)]
    queue.fault = saboteur = Saboteur(seed)
    began, samples = time.monotonic(), []
    freezes = {round(share * count): connections for share, connections in FREEZES.items()}
    with ThreadPoolExecutor(CALLERS) as callers:
        calls = [callers.submit(call, order) for order in orders]
        for ended, _ in enumerate(as_completed(calls), start=1):
            if ended == count // 2:
                saboteur.outage_ends = time.monotonic() + options.outage
            if ended in freezes:
                saboteur.freeze(worker, queue, options.freeze, freezes[ended])
            if ended % max(1, count // SAMPLES) == 0:
                samples.append(footprint(worker))
                print(ended, "jobs", *(f"| {n:.0f} {unit}" for unit, n in samples[-1].items()))
    jobs = [one.result() for one in calls]
    seconds, most_held = time.monotonic() - began, queue.most_held
    queue.fault = lambda _: None
    problems = try_idle_freeze(worker, queue, options.freeze)
    problems += try_costly_jobs(worker, queue, seed, options.costly) if options.costly else []
    worker.popen.terminate()
    exit_code = worker.wait()

    logged = Counter(re.findall(r"job=(\S+) outcome=", worker.log))
    problems += [f"The worker's exit code was {exit_code}."] if exit_code else []
    for order, job in zip(orders, jobs, strict=True):
        if problem := audit(order, job, saboteur.unanswered, job.id in saboteur.in_doubt):
            problems.append(f"Job {job.id}: {problem}.")
        if logged[job.id] != bool(job.taken_at):
            problems.append(f"Job {job.id} has {logged[job.id]} log lines.")
    if most_held >= CALLERS:
        problems.append("The worker took every job that was sent, with no room for them.")
    print(f"{count} jobs in {seconds:.0f} s: {dict(Counter(job.status for job in jobs))}")
    print(
        f"{saboteur.faults} faults in {len(queue.requests)} requests; at most {most_held} jobs held"
    )
    plain = [job for job in jobs if job.chunk_uploads and is_plain_stream(job.input)]
    failed = sum(any(map(is_error, job.chunks)) for job in plain)
    print(f"{failed} of {len(plain)} streams without numbers ended with an error")
    return problems + judge_growth(samples, count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outage", type=float, default=60, help="seconds in which uploads fail")
    parser.add_argument("--freeze", type=float, default=12, help="seconds that each freeze lasts")
    parser.add_argument("--costly", type=int, default=3, help="rounds of costly jobs")
    options = parser.parse_args()
    if options.jobs < SAMPLES:
        parser.error(f"--jobs must be at least {SAMPLES}")
    with tempfile.TemporaryDirectory() as folder, Queue(round_trip=0.01, ping_ms=1000) as queue:
        # Small tiles, or the images in flight would move the memory more than a leak does.
        model = make_fast_vision_model(Path(folder), context=4096, side=64)
        variables = {"MODEL_NAME": model, "DTYPE": fast_dtype(), "MAX_NUM_SEQS": BATCH_SIZE}
        # So that no step of the engine is a pause: none is large, and none compiles a kernel.
        variables |= {"MAX_NUM_BATCHED_TOKENS": 256, "TORCHDYNAMO_DISABLE": 1}
        variables["KV_CACHE_MEMORY_BYTES"] = "100M"  # A larger one fills all along, like a leak.
        variables["MM_PROCESSOR_CACHE_GB"] = 0.001  # So does this.
        variables["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = 16  # And this, with a kernel for each shape.
        variables["MM_PROCESSOR_KWARGS"] = '{"do_image_splitting": false}'
        variables["SKIP_MM_PROFILING"] = True
        variables["ENGINE_STALL_TIMEOUT"] = STALL_SECONDS  # A freeze outlasts it, and is no stall.
        with Process(ROOT / "handler.py", **variables, **queue.environment) as worker:
            worker.wait_for(READY)
            problems = soak(worker, queue, options)
    print("\n".join(problems[:50]) or "Every job is accounted for.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
