"""Every deploying command in turn, against the stand-in platform with real vLLM behind it."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.environment import child_environment
from tests.support.hub import Hub, files_of
from tests.support.runpod_api import HANDLER, RunPod

WHEEL = "https://example.test/podllm-0.1.0-py3-none-any.whl"
CACHE_BYTES = 2**25


@pytest.mark.engine
@pytest.mark.long
def test_from_a_models_name_to_a_measured_endpoint_that_outlives_a_bad_update(fast_model, tmp_path):
    with Hub() as hub, RunPod(HANDLER) as runpod:
        hub.publish("org/model", files_of(fast_model))
        runpod.worker_variables = {"HF_HUB_CACHE": tmp_path / "worker"}
        (tmp_path / ".env").write_text(
            f"HF_ENDPOINT={hub.url}\nDTYPE=float32\nKV_CACHE_MEMORY_BYTES={CACHE_BYTES}\n"
        )
        variables = child_environment(**runpod.environment, HF_HUB_CACHE=tmp_path / "laptop")

        def run(*command, expect=0):
            options = {"env": variables, "cwd": tmp_path, "text": True, "capture_output": True}
            ended = subprocess.run(command, input="y\n", **options)
            assert ended.returncode == expect, ended.stdout + ended.stderr
            return ended.stderr if expect == 2 else ended.stdout

        def podllm(line, expect=0):
            return run(sys.executable, "-m", "podllm", *shlex.split(line), expect=expect)

        plan = json.loads(podllm("plan org/model --json"))

        deployed = podllm(f"deploy org/model --name chat --package {WHEEL}")
        assert runpod.only.config["gpu"]["pools"][0] == plan["recommended"]["pool"]
        curl, program = re.search(r"(curl .*?)\n\n(.*)", deployed, re.DOTALL).groups()
        assert json.loads(run("sh", "-c", curl))["model"] == "org/model"
        assert "ChatCompletion(" in run(sys.executable, "-c", program)

        report = json.loads(podllm("bench --endpoint chat --concurrency 1,4 --rounds 1 --json"))
        assert report["checks_passed"]
        assert [level["output_tokens"] for level in report["levels"]] == [128, 4 * 128]
        assert report["levels"][0]["input_tokens"] == 128

        assert " idle " in podllm("status chat")
        log = podllm("logs chat --tail 5000")
        assert f"{podllm('--version').strip()} is starting." in log
        reported = re.search(r"KV cache size: ([\d,]+) tokens", log)[1]
        assert int(reported.replace(",", "")) == plan["recommended"]["kv_tokens"]

        exported = podllm("export chat")
        (tmp_path / "chat.yaml").write_text(exported)
        assert "is up to date" in podllm("deploy chat.yaml --check")
        (tmp_path / "chat.yaml").write_text(exported.replace("max_workers: 2", "max_workers: 3"))
        assert "0 to 2 -> 0 to 3" in podllm("deploy chat.yaml --check", expect=1)
        assert "It answers" in podllm("deploy chat.yaml")

        runpod.hosts = 2  # The worker that follows the undoing would be a second engine.
        failed = podllm("deploy --name chat --env CHAT_TEMPLATE={%nonesuch%}", expect=2)
        assert re.search("CHAT_TEMPLATE.*The update was undone", failed, re.DOTALL)
        assert "is up to date" in podllm("deploy chat.yaml --check")
        for _ in range(3):
            assert json.loads(run("sh", "-c", curl))["model"] == "org/model"

        podllm("delete chat")
        assert runpod.endpoints == {}
