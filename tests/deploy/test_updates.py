"""An update does what it was asked to and no more, and is proved or undone."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import requests
from aiohttp import web

from podllm import StartupError
from podllm.deploy import first_answer
from podllm.deploy.stock_image import IMAGE, package_in
from tests.support import model_configs as configs
from tests.support.hub import TOKEN
from tests.support.process import READY
from tests.support.runpod_api import KEY, VOLUME, Fault

REFERENCE = "{{ RUNPOD_SECRET_hf }}"
PACKAGE = "https://example.test/podllm"
OLDER_IMAGE = "vllm/vllm-openai:v0.32.0"
WAIT = "--wait 200"
BROKEN = "--env FAKE_LOAD_ERROR=The-cache-does-not-fit"


@pytest.fixture
def update(podllm, runpod):
    """Runs `podllm deploy` on chat with only these flags."""

    def run(line, *more, **variables):
        return podllm(f"deploy --name chat --yes --wait 0 {line}", *more, **variables)

    return run


def test_a_secrets_reference_is_replaced_only_when_named(deploy, update, publish, runpod):
    publish(configs.LLAMA_8B, 16, access="gated")
    deploy("--env", f"HF_TOKEN={REFERENCE}", "--env", f"SEED={REFERENCE}", HF_TOKEN=TOKEN)
    for line in "--max-workers 4", "org/model --env MAX_NUM_SEQS=2":
        ended = update(line, HF_TOKEN=TOKEN, SEED=3)
        assert (ended.code, "named with --env: HF_TOKEN, SEED" in ended.err) == (0, True)
    assert "Only the workers have a token" in update("--env MAX_NUM_SEQS=3").err
    assert runpod.only.config["env"].items() >= {"HF_TOKEN": REFERENCE, "SEED": REFERENCE}.items()
    assert TOKEN not in repr(runpod.calls)
    assert f"{REFERENCE} -> [hidden]" in update(f"--env HF_TOKEN={TOKEN}").out
    assert runpod.only.config["env"]["HF_TOKEN"] == TOKEN


@pytest.mark.parametrize("access", ["public", "gated", "private"])
def test_a_secret_in_the_shell_is_sent_only_if_the_model_needs_it(deploy, publish, runpod, access):
    publish(configs.LLAMA_8B, 16, access=access)
    assert deploy(HF_TOKEN=TOKEN, VLLM_S3_SECRET_KEY="s3cret-1").code == 0
    assert runpod.only.config["env"].get("HF_TOKEN") == (None if access == "public" else TOKEN)
    assert "s3cret" not in repr(runpod.calls)


def test_a_secret_inside_vllms_arguments_must_be_named(deploy, runpod):
    ended = deploy(VLLM_EXTRA_ARGS="--hf-token s3cret-2")
    assert (ended.code, runpod.endpoints) == (2, {})
    assert "VLLM_EXTRA_ARGS holds a secret" in ended.err


def test_an_update_from_another_folder_removes_nothing(deploy, update, publish, runpod):
    Path(".env").write_text("DEFAULT_SYSTEM_PROMPT=Be brief.\nALLOWED_ROUTES=/v1/completions\n")
    deploy("--disk 30 --env RUNPOD_INIT_TIMEOUT=500")
    Path(".env").unlink()
    before, publish.hub.outage = copy.deepcopy(runpod.only.config), 404
    assert before["env"]["DEFAULT_SYSTEM_PROMPT"] == "Be brief."
    assert update("--idle-timeout 120").code == 0
    assert runpod.bodies("PATCH") == [{"workers": {"min": 0, "max": 2, "idleTimeout": 120}}]
    publish.hub.outage = None
    update("--env SEED=1")
    assert runpod.bodies("PATCH")[1] == {"env": before["env"] | {"SEED": "1"}}


def test_a_setting_is_replaced_and_unset_under_any_of_its_names(deploy, update, runpod):
    deploy(MIN_BATCH_SIZE=2, OPENAI_RESPONSE_ROLE="bot")
    ended = update("--unset RESPONSE_ROLE --unset MODEL_NAMES", DEFAULT_MIN_BATCH_SIZE=3)
    assert "no MODEL_NAMES to unset. Did you mean MODEL_NAME?" in ended.err
    names = {"MODEL_NAME", "DEFAULT_MIN_BATCH_SIZE", "RUNPOD_INIT_TIMEOUT"}
    assert runpod.only.config["env"].keys() == names


def test_a_paused_endpoint_stays_paused_and_gets_no_job(deploy, update, runpod):
    deploy("--min-workers 1")
    assert "will be paused" in update(f"--max-workers 0 {WAIT}").out
    ended = update(f"--env SEED=1 {WAIT}")
    assert (ended.code, "stays paused" in ended.out) == (0, True)
    assert (runpod.only.config["workers"]["max"], runpod.only.queue.jobs) == (0, {})
    assert "paused" not in update("--max-workers 1").out


def test_workers_are_told_while_some_are_always_on(deploy, update, podllm, runpod):
    deploy("--min-workers 1")
    assert runpod.only.config["env"]["PODLLM_ALWAYS_ON"] == "true"
    exported = podllm("export chat").out
    assert ("min_workers: 1" in exported, "ALWAYS_ON" in exported) == (True, False)
    update("--min-workers 0")
    assert "PODLLM_ALWAYS_ON" not in runpod.only.config["env"]


def test_the_image_and_the_package_each_keep_the_other(deploy, update, runpod):
    def container(line):
        assert update(line).code == 0
        return runpod.only.config["image"], package_in(runpod.only.config["args"])

    deploy(f"--image {IMAGE} --package {PACKAGE}/v1.zip")
    assert container(f"--image {OLDER_IMAGE}") == (OLDER_IMAGE, f"{PACKAGE}/v1.zip")
    assert container(f"--package {PACKAGE}/v2.zip") == (OLDER_IMAGE, f"{PACKAGE}/v2.zip")
    assert container("--image org/podllm:2") == ("org/podllm:2", None)  # It has its own handler.
    assert container(f"--package {PACKAGE}/v3.zip") == (IMAGE, f"{PACKAGE}/v3.zip")


def test_a_dry_run_previews_an_update_and_a_lost_name(deploy, update, publish, runpod):
    deploy()
    publish(configs.LLAMA_8B, 16, "org/next")
    ended = update("org/next --dry-run --json")
    assert (ended.json["method"], list(ended.json["body"])) == ("PATCH", ["env"])
    assert "org/model -> org/next" in ended.err
    assert "Callers that name org/model will get 404" in ended.err
    assert "set SERVED_MODEL_NAME=org/next,org/model\n" in ended.err
    assert "404" not in update("org/next --dry-run --env SERVED_MODEL_NAME=org/next,org/model").out
    assert runpod.bodies("PATCH") == []


def warm(endpoint):
    endpoint.wake()
    endpoint.workers[0].process.wait_for(READY)
    return endpoint.workers[0]


def call(endpoint):
    urls = endpoint.config["requestUrls"]
    base = urls.get("base") or urls["run"].replace("/run", "/openai")
    body = {"prompt": "a", "max_tokens": 1}
    return requests.post(f"{base}/v1/completions", json=body, headers={"Authorization": KEY}).json()


@pytest.mark.parametrize(
    "kind", ["--queue", pytest.param("--load-balancer", marks=pytest.mark.long)]
)
def test_a_bad_update_is_undone_while_callers_are_answered(deploy, update, publish, runpod, kind):
    deploy(kind)
    publish(configs.LLAMA_70B, 141, "org/next")
    endpoint, runpod.stale_flag_lags, runpod.keeps_stale_workers = runpod.only, True, True
    endpoint.config["gpu"]["excludedTypes"] = ["NVIDIA L4"]
    before, answers, ended = copy.deepcopy(endpoint.config), [], threading.Event()
    warm(endpoint)

    def keep_calling():
        while not ended.wait(0.05):
            answers.append(call(endpoint))

    with ThreadPoolExecutor() as pool:
        calling = pool.submit(keep_calling)
        try:
            failed = update(f"org/next {BROKEN} --max-workers 3 --volume {VOLUME} {WAIT}")
        finally:
            ended.set()
        calling.result()
    assert (failed.code, "It answers" in failed.out) == (2, False)
    assert "The-cache-does-not-fit" in failed.err
    assert "The update was undone" in failed.err
    assert endpoint.config == before
    assert "Jobs are answered with this error" not in endpoint.workers[1].process.log
    assert answers
    assert all("choices" in answer for answer in answers), answers


def test_a_mending_update_does_not_fail_on_the_old_error(deploy, update, runpod):
    deploy(BROKEN)
    runpod.only.wake()
    runpod.only.workers[0].process.wait_for("answered with this error")
    runpod.stale_flag_lags = True
    ended = update(f"--unset FAKE_LOAD_ERROR {WAIT}")
    assert (ended.code, "It answers" in ended.out) == (0, True), ended.err
    assert runpod.only.config["env"].keys() == {"MODEL_NAME", "RUNPOD_INIT_TIMEOUT"}
    assert f"podllm {version('podllm')} is starting." in runpod.only.workers[0].process.log


def test_an_answer_from_a_resumed_old_worker_proves_nothing(deploy, update, runpod):
    deploy()
    warm(runpod.only).is_asleep = True
    ended = update(f"{BROKEN} {WAIT}")
    assert next(iter(runpod.only.queue.jobs.values())).status == "COMPLETED"
    assert (ended.code, "The-cache-does-not-fit" in ended.err) == (2, True)


def test_one_failed_job_is_no_verdict(deploy, update, runpod, monkeypatch):
    """A broken worker that is leaving is no longer listed, but its last poll may get the job."""
    prove = mock.AsyncMock(side_effect=[StartupError("The old error."), None])
    monkeypatch.setattr(first_answer, "_prove", prove)
    deploy()
    runpod.worker_command = "-c", "import time; time.sleep(300)"
    runpod.only.wake()
    assert (update(f"--max-workers 3 {WAIT}").code, prove.call_count) == (0, 2)


def test_the_verdict_comes_through_the_route_of_the_examples(deploy, update, runpod, monkeypatch):
    async def refuse(_request, _route):
        return web.json_response({"error": json.dumps({"message": "The edge says no."})})

    deploy()
    monkeypatch.setattr(runpod.only, "_openai", refuse)
    runpod.inject("PATCH", None, Fault(403))
    err = update(f"--env SEED=1 {WAIT}").err
    assert "but not /openai/v1/chat/completions" in err
    assert "could not be undone, so the new settings remain" in err


def test_the_version_is_printed(podllm):
    ended = podllm("--version")
    assert (ended.code, ended.out) == (0, f"podllm {version('podllm')}\n")
