"""First answers, failed starts, logs and the benchmark, with workers that have a fake engine."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from podllm.client.management import Api
from podllm.deploy import worker_logs
from podllm.deploy.stock_start import INSTALL_FAILED
from tests.support.runpod_api import FAKE_HANDLER, Fault

WAIT = "--wait 200"
SMALL = "--concurrency 1,3 --rounds 2 --prompt-tokens 10 --output-tokens 5"


def printing(*lines, then="time.sleep(300)"):
    return "-c", f"import time; print(*{lines!r}, sep='\\n'); {then}"


@pytest.mark.parametrize("kind", ["--queue", "--load-balancer"])
def test_deploy_prints_a_curl_that_works_and_bench_measures(deploy, podllm, runpod, kind):
    ended = deploy(f"{WAIT} {kind}")
    assert re.search(r"workers: 1 initializing\n(.*\n)*It answers", ended.out), ended
    curl = re.search(r"curl .*?\n\n", ended.out, re.DOTALL)[0]
    answer = subprocess.run(["sh", "-c", curl], capture_output=True, text=True).stdout
    assert '"chat.completion"' in answer

    report = podllm(f"bench --endpoint chat {SMALL} --json").json
    assert (report["cold_start"], report["checks_passed"], report["model"]) == (False, True, "fake")
    for level, requests in zip(report["levels"], (2, 6), strict=True):
        assert (level["answered"], level["output_tokens"]) == (requests, 5 * requests)
        assert 0 < level["first_token_ms"] <= level["slowest_first_token_ms"]
        assert level["tokens_per_s"] == 5 * requests / level["seconds"]
        cost = 0.7 / 3600 * level["seconds"] / (5 * requests) * 1e6
        assert level["dollars_per_million_tokens"] == pytest.approx(cost)


def test_a_model_with_no_chat_gets_another_example_and_a_job_key_can_bench(deploy, podllm, runpod):
    out = deploy(WAIT, ALLOWED_ROUTES="/v1/completions").out
    assert 'client.completions.create(model="fake", prompt=' in out
    runpod.inject("GET", Fault(403))
    report = podllm(f"bench --endpoint ep1 {SMALL} --price 2 --json").json
    assert (report["cold_start"], report["gpu"], report["price_per_hour"]) == (None, None, 2)


def test_bench_states_its_load_and_times_a_cold_start(deploy, podllm, runpod):
    deploy()
    out = podllm(f"bench --endpoint ep1 {SMALL}").out
    assert re.match(r"Measuring .* 8 requests .* 240 s at most, so it costs \$0.16 at most", out)
    assert "ok      cancel" in out
    assert "Cold start, to the first answer" in out
    assert re.search(r"^The worker's start: total [\d.]+ s, .*app [\d.]+ s$", out, re.MULTILINE)
    assert podllm(f"bench --endpoint ep1 {SMALL} --json").json["startup_s"] is None
    assert re.search(r"^   \d \|#{50} ", out, re.MULTILINE)


def test_bench_takes_a_url_and_counts_failures(podllm, fake_server):
    line = f"bench --endpoint {fake_server.url} --concurrency 2,4 --rounds 1"
    assert "give a worker's --price" in podllm(f"{line} --output-tokens 2").out
    ended = podllm(f"{line} --prompt-tokens 3000 --output-tokens 10000000000000000000000")
    assert ended.code == 1
    assert "Failed: HTTP 400" in ended.out
    assert "Measuring 4 at once" not in ended.out


def test_a_level_stops_at_its_time_limit(podllm, fake_server, monkeypatch):
    monkeypatch.setattr("podllm.deploy.load._WORDS", ["stall"])
    ended = podllm(f"bench --endpoint {fake_server.url} --concurrency 2 --seconds 1")
    assert ended.code == 1
    assert "Not finished within 1 s" in ended.out


@pytest.mark.parametrize("levels", ["0", "1,x", "401", "1,"])
def test_the_load_is_bounded(podllm, levels):
    assert "--concurrency must be" in podllm(f"bench --endpoint chat --concurrency {levels}").err


@pytest.mark.parametrize(
    ("kind", "variables"),
    [("--queue", {}), ("--queue", {"ON_STARTUP_ERROR": "exit"}), ("--load-balancer", {})],
    ids=["answered", "exited", "load balancer"],
)
def test_a_failed_start_is_shown_with_its_cause(deploy, runpod, kind, variables):
    runpod.worker_variables = {"FAKE_LOAD_ERROR": "The KV cache does not fit."}
    ended = deploy(f"{WAIT} {kind}", **variables)
    assert ended.code == 2
    assert "The KV cache does not fit." in ended.err
    assert "`podllm delete ep1`" in ended.err


def test_a_failed_install_is_found_in_the_log_and_the_job_is_cancelled(deploy, runpod):
    runpod.worker_command = printing("404 for the wheel", INSTALL_FAILED)
    assert "failed to start. The log ends:\n  404 for the wheel" in deploy(WAIT).err
    assert [job.status for job in runpod.only.queue.jobs.values()] == ["CANCELLED"]


@pytest.mark.long
def test_a_worker_that_keeps_restarting_has_failed_whatever_its_status(deploy, runpod):
    handler = [sys.executable, *FAKE_HANDLER]
    runpod.worker_command = "-c", f"import subprocess\nwhile True: subprocess.run({handler})"
    err = deploy(f"{WAIT} --env FAKE_LOAD_ERROR=Too-large", ON_STARTUP_ERROR="exit").err
    assert re.search("failed to start.*Too-large", err, re.DOTALL)


def test_no_free_gpu_is_explained_when_the_wait_ends(deploy, runpod):
    runpod.worker_command = None
    assert "Workers: 1 throttled. RunPod has no such GPU free" in deploy("--wait 1.5").err


def test_a_worker_on_the_old_settings_is_not_asked(deploy, runpod):
    runpod.worker_command, runpod.keeps_stale_workers = printing("old"), True
    deploy()
    runpod.only.wake()
    err = deploy("--wait 1", MAX_NUM_SEQS=4).err
    assert "has yet to replace those" in err
    assert "The update was undone" in err
    assert runpod.only.queue.jobs == {}


def test_logs_end_by_themselves_resume_and_hide_the_endpoints_secrets(podllm, runpod):
    endpoint = runpod.add("chat", env={"HF_TOKEN": "token-in-a-log"})
    assert "has no workers" in podllm("logs chat").err
    runpod.worker_command = printing("one", "two", "three", "with token-in-a-log")
    endpoint.wake()
    endpoint.workers[0].process.wait_for("with")
    assert podllm("logs chat").out.count("\n") == 4
    runpod.lines_per_connection = 2
    lines = podllm("logs ep1 --tail 3").out.splitlines()
    assert lines == ["worker1  two", "worker1  three", "worker1  with [hidden]"]


def test_following_goes_on_to_later_workers(runpod):
    endpoint, seen = runpod.add("chat"), []
    runpod.worker_command = printing("hello")

    def on_line(worker, line):
        seen.append((worker, line))
        endpoint.scale_to_zero()

    def on_workers(_):
        if len(seen) == 2:
            raise EOFError
        endpoint.wake()

    async def follow():
        async with Api(os.environ) as api:
            await worker_logs.follow(api, endpoint.config, 10, on_line, on_workers)

    with suppress(EOFError):
        asyncio.run(follow())
    assert seen == [("worker1", "hello"), ("worker2", "hello")]


def test_the_commands_import_no_engine_and_no_hub_before_the_settings_are_read():
    program = (
        "import sys, podllm.cli\n"
        "from podllm.deploy import bench, deployment, status\n"
        "print(*sys.modules.keys() & {'vllm', 'torch', 'transformers', 'huggingface_hub'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
