"""What `podllm deploy` would send, seen through --dry-run."""

import json
from pathlib import Path

import pytest

from podllm.deploy.stock_image import IMAGE, start_command
from tests.support import model_configs as configs
from tests.support.hub import TOKEN

WHEEL = "https://example.test/podllm-0.1.0-py3-none-any.whl"
DRY = "deploy --name chat --dry-run --json"


@pytest.fixture
def body(podllm):
    def run(line="", **variables):
        return podllm(f"{DRY} org/model --image org/podllm:1 {line}", **variables).json["body"]

    return run


def test_a_dry_run_needs_no_key_and_scales_to_zero(podllm):
    ended = podllm(f"{DRY} org/model --image org/podllm:1")
    assert ended.json == {
        "method": "POST",
        "path": "/v2/serverless",
        "body": {
            "name": "chat",
            "type": "QUEUE",
            "image": "org/podllm:1",
            "args": "",
            "env": {"MODEL_NAME": "org/model", "RUNPOD_INIT_TIMEOUT": "1420"},
            "disk": 38,
            "gpu": {
                "pools": ["AMPERE_24", "ADA_24", "AMPERE_48"],
                "count": 1,
                "minCudaVersion": "13.2",
            },
            "workers": {"min": 0, "max": 2, "idleTimeout": 60},
            "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4},
            "timeout": 600_000,
            "flashboot": "FLASHBOOT",
            "networkVolumes": [],
        },
    }
    assert "in the dearest pool: $1.22 an hour for each worker" in ended.err


def test_a_dry_run_changes_nothing_with_a_key_either(body, runpod):
    body("--yes")
    assert {call.method for call in runpod.calls} == {"GET"}


def test_a_package_goes_onto_the_stock_image(podllm):
    body = podllm(f"{DRY} org/model --package {WHEEL}").json["body"]
    command = json.loads(body["args"])
    assert (body["image"], command["entrypoint"] + command["cmd"]) == (IMAGE, start_command(WHEEL))


def test_the_plan_follows_the_flags_and_the_worker_is_told(body):
    made = body("--context 4096 --concurrency 40")
    assert made["gpu"]["pools"] == ["AMPERE_48", "ADA_48_PRO"]
    assert (made["env"]["MAX_MODEL_LEN"], made["env"].get("MAX_CONCURRENCY")) == ("4096", None)
    assert body("--concurrency 40", MAX_CONCURRENCY=8)["env"]["MAX_CONCURRENCY"] == "40"


def test_named_pools_get_the_gpus_that_the_smallest_needs(body):
    gpu = body("--gpu ampere_48,AMPERE_16")["gpu"]
    assert (gpu["pools"], gpu["count"]) == (["AMPERE_48", "AMPERE_16"], 2)


def test_a_count_overrules_the_estimate_with_a_warning(podllm):
    ended = podllm(f"{DRY} org/model --image i --gpu AMPERE_16 --gpus 1")
    assert ended.json["body"]["gpu"]["count"] == 1
    assert "does not fit 1 x AMPERE_16" in ended.err


@pytest.mark.parametrize("model", ["", "/runpod-volume/model", "org/model:Q4_K_M"])
def test_a_model_that_cannot_be_sized_needs_a_pool(podllm, model):
    assert "choose a pool with --gpu" in podllm(f"{DRY} {model} --image i").err
    assert podllm(f"{DRY} {model} --image i --gpu ADA_24").json["body"]["disk"] == 100


def test_the_arguments_model_replaces_every_spelling(body):
    assert "MODEL" not in body(MODEL="org/other", MODEL_NAME="org/third")["env"]


def test_always_on_workers_show_their_monthly_cost(podllm):
    ended = podllm(f"{DRY} org/model --image i --gpu AMPERE_24 --min-workers 3")
    assert ended.json["body"]["workers"]["max"] == 3
    assert "about $1,497.96 a month, even unused" in ended.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("org/model", "Give --package"),
        ("org/model --package podllm", "--package must be a wheel's URL"),
        (f"org/model --image {IMAGE}", "Give --package"),
        ("org/model --image i --env DTYPE=half --unset DTYPE", "both given and unset"),
        (f"--package {WHEEL}", "Name the model"),
        ("org/model --image i --gpu ADA24", "Did you mean ADA_24?"),
        ("org/model --image i --gpus 3", "uses 1 or 2 or 4 or 8"),
        ("org/huge --image i", "fits no pool on up to 8 GPUs"),
        ("org/huge --image i --gpu ADA_24", "does not fit 8 x ADA_24"),
        ("org/model --image i --min-workers 3 --max-workers 2", "at least --min-workers"),
        ("org/model --image i --load-balancer --queue-delay 2", "has no queue"),
        ("org/model --image i --requests-per-worker 4 --idle-timeout 9", "refuses --idle-timeout"),
        ("org/model --image i --flashboot fast", "must be on, off or priority"),
        ("org/model --image i --env LOG_LEVEL", "must be NAME=VALUE"),
        ("org/model --image i --env LOG_LEVEL=loud", "LOG_LEVEL must be one of"),
    ],
)
def test_what_cannot_work_is_refused(podllm, publish, line, message):
    publish(configs.DEEPSEEK_V3, 1400, "org/huge")
    ended = podllm(f"{DRY} {line}")
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err


def test_only_settings_are_sent(deploy, runpod):
    Path(".env").write_text(
        f"HF_TOKEN={TOKEN}\nMAX_NUM_SEQS=8\nVLLM_USE_X=1\nMIN_BATCH_SIZE=2\nDTYPE=\nTASK=generate\n"
        "DATABASE_URL=postgres://db\nPODLLM_API_KEY=only-for-here\nHF_HUB_CACHE=/home/me/hub\n"
    )
    others = {"AWS_SECRET_ACCESS_KEY": "not-ours", "PORT": 3000, "VLLM_CPU_KVCACHE_SPACE": 4}
    ended = deploy("--env NCCL_DEBUG=INFO", LOG_LEVEL="DEBUG", **others)
    assert runpod.only.config["env"] == {
        "MODEL_NAME": "org/model",
        "MAX_NUM_SEQS": "8",
        "VLLM_USE_X": "1",
        "MIN_BATCH_SIZE": "2",
        "TASK": "generate",
        "LOG_LEVEL": "DEBUG",
        "NCCL_DEBUG": "INFO",
        "RUNPOD_INIT_TIMEOUT": "1420",
    }
    assert "Not sent from .env: DATABASE_URL, PODLLM_API_KEY, HF_HUB_CACHE." in ended.err


def test_a_file_of_this_machine_gets_a_warning(podllm):
    Path("chat.jinja").write_text("{{ messages }}")
    ended = podllm(f"{DRY} org/model --image i", CHAT_TEMPLATE="chat.jinja")
    assert "CHAT_TEMPLATE names a path on this machine" in ended.err


def test_adapter_sources_are_sent_and_one_on_a_volume_needs_it(podllm):
    line, sources = f"{DRY} org/model --image i", "/runpod-volume/adapters,org"
    ended = podllm(line, LORA_SOURCES=sources)
    assert ended.json["body"]["env"]["LORA_SOURCES"] == sources
    assert "no volume" in ended.err
    assert "no volume" not in podllm(f"{line} --volume v1", LORA_SOURCES=sources).err


def test_a_secret_of_runpods_is_sent_while_this_machine_uses_its_own_token(deploy, publish, runpod):
    publish(configs.LLAMA_8B, 16, access="gated")
    assert deploy("--env", "HF_TOKEN={{ RUNPOD_SECRET_hf }}", HF_TOKEN=TOKEN).code == 0
    assert runpod.only.config["env"]["HF_TOKEN"] == "{{ RUNPOD_SECRET_hf }}"


@pytest.mark.parametrize("mode", ["--dry-run --json", "--yes --wait 0"])
@pytest.mark.parametrize(
    "package",
    [
        "https://s3cret-1@example.test/v1.tar.gz",
        "https://me:s3cret-2@example.test/v1.zip",
        f"{WHEEL}?sig=s3cret-3",
    ],
)
def test_no_secret_is_printed(podllm, runpod, mode, package):
    ended = podllm(
        f"deploy org/model --name chat {mode} --package {package} --env DSN=s3cret-4",
        *("--env", 'HF_TOKEN=s3cret-"5"', "--env", "VLLM_EXTRA_ARGS=--api-key s3cret-6"),
    )
    assert ended.code == 0
    assert "HF_TOKEN" in ended.out
    assert "s3cret" not in ended.out + ended.err
