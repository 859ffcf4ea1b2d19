"""An endpoint is a file: deployed, exported and checked."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import model_configs as configs
from tests.support.git_host import git
from tests.support.hub import TOKEN
from tests.support.manual import code_blocks
from tests.support.runpod_api import VOLUME

BASE = "name: chat\nmodel: org/model\nimage: org/podllm:1\n"


@pytest.fixture
def from_file(podllm, runpod):
    def run(text, line="--yes --wait 0", **variables):
        Path("chat.yaml").write_text(text)
        return podllm(f"deploy chat.yaml {line}", **variables)

    return run


def test_the_manuals_file_is_deployed_and_answers(from_file, publish, git_host):
    text = code_blocks("docs/deploy.md", "yaml")[0]
    text = re.sub(r"https://\S+(?=@v0.1.0)", git_host.url, text)
    git(git_host.folder, "tag", "--no-sign", "v0.1.0")
    publish(configs.LLAMA_8B, 16, yaml.safe_load(text)["model"])
    assert "It answers" in from_file(text, "--yes", TRACING_KEY="s3cret").out
    assert from_file(text, "--check", TRACING_KEY="s3cret").code == 0


def test_only_placeholders_come_from_the_shell(from_file, runpod):
    Path(".env").write_text("MAX_NUM_SEQS=8\nWHO=you\n")
    text = BASE + (
        "gpu: [AMPERE_24, AMPERE_48]\nsettings:\n  DEFAULT_SYSTEM_PROMPT: Hi ${WHO}, $${WHO} $5\n"
        "  HF_OVERRIDES: {a: 1}\nenv:\n  RELEASE: 1.10\n"
    )
    ended = from_file(text, HF_TOKEN=TOKEN, DTYPE="half", MODEL_NAME="org/other")
    assert ended.code == 0
    assert runpod.only.config["gpu"]["pools"] == ["AMPERE_24", "AMPERE_48"]
    assert runpod.only.config["env"] == {
        "MODEL_NAME": "org/model",
        "DEFAULT_SYSTEM_PROMPT": "Hi you, ${WHO} $5",
        "HF_OVERRIDES": '{"a": 1}',
        "RELEASE": "1.10",
        "RUNPOD_INIT_TIMEOUT": "1420",
    }


def test_a_file_from_a_web_page_gives_the_same_endpoint(from_file, runpod):
    text = BASE + "gpu: [AMPERE_24, AMPERE_48]\nsettings:\n  SEED: 1\n"
    assert from_file(text.replace(" ", "\xa0")).code == 0
    assert runpod.only.config["env"]["SEED"] == "1"
    assert from_file(text, "--check").code == 0


def test_check_shows_a_difference_and_a_deploy_removes_it(from_file, podllm, runpod):
    assert (from_file(BASE, "--check").code, runpod.endpoints) == (1, {})
    from_file(BASE)
    assert from_file(BASE, "--check").code == 0
    flags = f"--idle-timeout 5 --env SEED=1 --env OWN=1 --registry r --volume {VOLUME}"
    podllm(f"deploy --name chat --yes --wait 0 {flags}")
    ended = from_file(BASE, "--check")
    assert (ended.code, len(runpod.bodies("PATCH"))) == (1, 1)
    changed = re.findall(r"^  (.+?)  +.* -> ", ended.out, re.MULTILINE)
    assert sorted(changed) == ["OWN", "SEED", "idle timeout", "registry", "volume"]
    from_file(BASE)
    assert from_file(BASE, "--check").code == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu AMPERE_48,AMPERE_24 --gpus 2 --disk 25 --max-workers 0 --flashboot off",
        f"--load-balancer --volume {VOLUME} --registry login1 --min-workers 1 --job-timeout 90",
        "--load-balancer --env PORT=8080",
        "--requests-per-worker 7 --context 2048 --package https://example.test/v1.tar.gz",
    ],
)
def test_an_exported_file_passes_the_check_and_makes_a_copy(
    deploy, from_file, podllm, runpod, flags
):
    deploy(flags, DEFAULT_SYSTEM_PROMPT="Yes: ${HOME}\n # é $${x}", ENFORCE_EAGER="true")
    exported = podllm("export chat").out
    assert from_file(exported, "--check").code == 0
    assert from_file(exported.replace("name: chat", "name: copy")).code == 0
    first, second = runpod.bodies("POST")
    assert second == first | {"name": "copy"}


def test_an_exported_value_keeps_its_no_break_spaces(deploy, from_file, podllm):
    deploy(DEFAULT_SYSTEM_PROMPT="Note\xa0:\xa0commande\xa0#12")
    assert from_file(podllm("export chat").out, "--check").code == 0


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_output_that_is_redirected_on_windows_loses_nothing(deploy, podllm, encoding):
    def printed(line):
        command = [sys.executable, "-m", "podllm", *line.split()]
        return subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding})

    deploy(DEFAULT_SYSTEM_PROMPT="Réponds ≤ 3 mots")
    assert "Réponds".encode(encoding) in printed("status chat")
    Path("chat.yaml").write_bytes(printed("export chat"))
    assert podllm("deploy chat.yaml --check").code == 0


def test_an_exported_file_holds_no_secret(deploy, from_file, podllm, runpod):
    secrets = {"HF_TOKEN": "s3cret-1", "DSN": "s3cret-2", "VLLM_EXTRA_ARGS": "--api-key s3cret-3"}
    package, reference = "https://me:s3cret-4@example.test/v1.tar.gz", "{{ RUNPOD_SECRET_own }}"
    deploy(f"--package {package}")
    runpod.only.config["env"] |= secrets | {"OWN_TOKEN": reference}
    exported = podllm("export ep1").out
    assert "s3cret" not in exported + json.dumps(podllm("status chat --json").json)
    assert yaml.safe_load(exported)["env"] == {"DSN": "${DSN}", "OWN_TOKEN": reference}
    assert "is set neither in the environment nor in .env" in from_file(exported, "--check").err
    assert from_file(exported, "--check", **secrets, PACKAGE_URL=package).code == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            "max_worker: 3",
            "line 4: max_worker is not a key of an endpoint. Did you mean max_workers",
        ),
        ("dtype: half", "line 4: dtype is not a key of an endpoint. It belongs under settings"),
        ("settings:\n  MAX_MODEL_LENG: 1", "line 5: MAX_MODEL_LENG is not a setting. Did you mean"),
        ("settings:\n  HF_TOKEN: {{ RUNPOD_SECRET_hf }}", "line 5: put the value in quotes"),
        ("settings:\n  SEED: ${ABSENT}", "line 5: ABSENT is set neither"),
        ("settings:\n  SEED: 1\nenv:\n  SEED: 2", "line 7: SEED is given twice"),
        ("settings: [a]", "line 4: lines of the form"),
        ("model: org/other", "line 4: model is given twice"),
        ("idle_timeout: 0", "line 4: idle_timeout should be greater than or equal to 1, got '0'"),
        ("gpus: many", "line 4: gpus should be a valid integer, got 'many'"),
        ("gpus:", "line 4: the value is missing"),
        ("gpu: a: s3cret", "line 4: mapping values are not allowed here.\n"),
        ("settings:\n  LOG_LEVEL: loud", "LOG_LEVEL must be one of"),
    ],
)
def test_a_mistake_is_refused_with_its_line(from_file, runpod, more, message):
    ended = from_file(BASE + more)
    assert (ended.code, runpod.endpoints) == (2, {})
    assert message in ended.err


def test_a_file_must_exist_have_a_name_and_come_alone(from_file, podllm):
    assert "absent.yml cannot be read" in podllm("deploy absent.yml").err
    assert "is empty" in from_file("").err
    assert "needs a name" in from_file("model: org/model").err
    assert "--max-workers cannot go with chat.yaml" in from_file(BASE, "--max-workers 0").err
    assert "Give the endpoint's --name" in podllm("deploy org/model").err
