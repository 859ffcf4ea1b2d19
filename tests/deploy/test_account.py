"""Creating, updating, listing and deleting endpoints, with no worker."""

import re

import pytest

from tests.support import model_configs as configs
from tests.support.runpod_api import VOLUME, Fault

ASKING = "deploy org/model --name chat --image org/podllm:1 --wait 0"


@pytest.mark.parametrize("typed", ["n\n", "\n", ""])
def test_it_shows_the_price_and_does_nothing_without_a_yes(podllm, runpod, typed):
    ended = podllm(ASKING, typed=typed)
    assert "in the dearest pool: $1.20 an hour for each worker" in ended.out
    assert (ended.code, runpod.endpoints) == (1, {})


def test_a_yes_creates_it(podllm, runpod):
    assert podllm(f"{ASKING} --json", typed="y\n").json["id"] == runpod.only.config["id"]


def test_a_second_run_changes_nothing_even_on_a_later_page(deploy, runpod):
    for number in range(5):
        runpod.add(f"other{number}")
    deploy()
    assert "chat (ep6) is up to date" in deploy().out
    assert (len(runpod.bodies("POST")), runpod.bodies("PATCH")) == (1, [])


@pytest.mark.parametrize(
    ("fault", "posts"),
    [(Fault(accepted=True), 1), (Fault(502, accepted=True), 1), (Fault(), 2), (Fault(503), 2)],
    ids=["reply lost", "gateway error", "request lost", "outage"],
)
def test_a_failed_create_leaves_one_endpoint(deploy, runpod, fault, posts):
    runpod.inject("POST", fault)
    assert deploy().code == 0
    assert (len(runpod.endpoints), len(runpod.bodies("POST"))) == (1, posts)


def test_a_lost_reply_and_a_lagging_list_leave_one_endpoint(deploy, runpod):
    runpod.inject("POST", Fault(accepted=True))
    runpod.unlisted = {"ep1"}
    assert deploy("--json").json["id"] == "ep1"
    assert (list(runpod.endpoints), len(runpod.bodies("POST"))) == (["ep1"], 2)


def test_an_outage_ends_with_its_cause(deploy, runpod):
    runpod.inject("POST", *[Fault(503)] * 3)
    assert "HTTP 503: an injected fault\nNo endpoint has appeared" in deploy().err
    runpod.inject("GET", *[Fault(500)] * 50)
    assert "HTTP 500" in deploy().err


def test_a_rate_limit_is_waited_out_and_not_hammered(deploy, runpod):
    runpod.rate_limit = (2, 0.5)
    assert deploy().code == 0
    assert len(runpod.endpoints) == 1
    assert len(runpod.calls) <= 12  # Six that are answered, and at most one refusal for each.


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("", {"RUNPOD_API_KEY": ""}, "Set RUNPOD_API_KEY"),
        ("", {"RUNPOD_API_KEY": "another-key"}, "RUNPOD_API_KEY is wrong"),
        ("--volume absent", {}, "HTTP 404: network volume not found"),
        ("", {"RUNPOD_API_BASE_URL": "word"}, "RUNPOD_API_BASE_URL must be a URL"),
        ("", {"RUNPOD_API_BASE_URL": ""}, "sends jobs elsewhere, so set RUNPOD_API_BASE_URL too"),
    ],
)
def test_a_refusal_is_explained(deploy, runpod, line, variables, message):
    ended = deploy(line, **variables)
    assert (ended.code, runpod.endpoints) == (2, {})
    assert message in ended.err


def test_every_flag_reaches_runpod(deploy, runpod):
    deploy(
        f"--volume {VOLUME} --disk 30 --flashboot priority --registry login1 --job-timeout 90 "
        "--min-workers 1 --max-workers 5 --requests-per-worker 20"
    )
    assert (
        runpod.only.config.items()
        >= {
            "networkVolumes": [VOLUME],
            "disk": 30,
            "flashboot": "PRIORITY_FLASHBOOT",
            "registry": "login1",
            "timeout": 90_000,
            "workers": {"min": 1, "max": 5},
            "scaling": {"type": "REQUEST_COUNT", "requestCount": 20},
        }.items()
    )


def test_a_load_balancer_gets_its_port_and_cannot_become_a_queue(deploy, runpod):
    deploy(LOAD_BALANCER="yes", MAX_CONCURRENCY=12)
    config = runpod.only.config
    assert (config["ports"], config["scaling"]["requestCount"]) == (["80/http"], 12)
    assert config["env"].items() >= {"LOAD_BALANCER": "true", "PORT": "80"}.items()
    assert "is up to date" in deploy(MAX_CONCURRENCY=12).out
    assert "cannot change the type" in deploy("--queue").err


def test_an_update_shows_and_sends_only_what_changes(deploy, podllm, runpod):
    deploy("--idle-timeout 300 --env OWN=1 --env GONE=1 --env HF_TOKEN=first-token", MAX_NUM_SEQS=8)
    runpod.only.config["gpu"]["excludedTypes"] = ["NVIDIA L4"]
    line = "deploy org/model --name ep1 --max-workers 4 --env GONE= --yes --wait 0"
    ended = podllm(f"{line} --env HF_TOKEN=second-token --unset MAX_NUM_SEQS")
    assert [line.split() for line in ended.out.splitlines() if line.startswith("  ")] == [
        ["workers", "0", "to", "2", "->", "0", "to", "4"],
        ["GONE", "[hidden]", "->", "(none)"],
        ["HF_TOKEN", "[hidden]", "->", "[hidden]"],
        ["MAX_NUM_SEQS", "8", "->", "(none)"],
    ]
    (sent,) = runpod.bodies("PATCH")
    assert sent.keys() == {"workers", "env"}
    assert (sent["workers"]["idleTimeout"], sent["env"]["OWN"]) == (300, "1")
    assert runpod.only.config["gpu"]["excludedTypes"] == ["NVIDIA L4"]


def test_an_update_keeps_the_gpus_until_the_model_outgrows_them(deploy, publish, runpod):
    deploy("--gpu ADA_80_PRO")
    assert "is up to date" in deploy().out
    assert "1 x ADA_80_PRO -> 2 x AMPERE_16" in deploy(NUM_GPU_SHARD=2).out
    publish(configs.LLAMA_70B, 141)
    assert "2 x AMPERE_16 or AMPERE_24 -> 4 x AMPERE_48" in deploy("--unset NUM_GPU_SHARD").out
    assert runpod.only.config["disk"] > 141


def test_an_update_revives_an_endpoint_made_elsewhere(deploy, podllm, runpod):
    gpu = {"pools": ["AMPERE_24"], "allowedCudaVersions": ["13.0"]}
    runpod.add("chat", gpu=gpu, workers={"min": 0, "max": 0}, args="--model a/b")
    assert "so it cannot answer" in podllm("status chat").err
    assert deploy("--max-workers 2").code == 0
    config = runpod.only.config
    assert (config["workers"]["max"], config["timeout"], config["args"]) == (2, 600_000, "")


@pytest.mark.parametrize(
    ("image", "before", "after"),
    [
        ("vllm/vllm-openai:v0.36.0", ("13.0", []), ("13.2", [])),
        ("vllm/vllm-openai:v0.36.0", ("13.10", []), ("13.10", [])),
        ("vllm/vllm-openai:v0.36.0", (None, ["13.0", "13.3"]), (None, ["13.3"])),
        ("vllm/vllm-openai:v0.36.0", (None, ["12.8", "13.0"]), ("13.2", [])),
        ("vllm/vllm-openai:v0.32.0", (None, []), ("13.0", [])),
        ("org/podllm:1", ("12.8", []), ("12.8", [])),
    ],
)
def test_an_update_to_a_stock_image_keeps_older_hosts_out(deploy, runpod, image, before, after):
    rules = ("minCudaVersion", "allowedCudaVersions")
    runpod.add("chat", gpu=dict(zip(rules, before, strict=True)))
    assert deploy(f"--image {image} --package https://example.test/podllm.whl").code == 0
    assert tuple(runpod.only.config["gpu"][rule] for rule in rules) == after


def test_an_update_never_drops_the_model(deploy, podllm, runpod):
    deploy()
    assert podllm("deploy --name chat --max-workers 4 --yes --wait 0").code == 0
    assert "Name the model" in podllm("deploy --name chat --unset MODEL_NAME --yes").err
    assert runpod.only.config["env"]["MODEL_NAME"] == "org/model"


def test_status_lists_and_describes_with_no_secret(deploy, podllm, runpod):
    runpod.add("other", env={"HF_TOKEN": "token-of-other", "DSN": "private"})
    deploy()
    assert podllm("status").out.split("\n")[2].split()[:3] == ["chat", "ep2", "queue"]
    report = podllm("status ep2 --json").json
    assert (report["price_per_hour"], report["jobs"]["inQueue"], report["workers"]) == (1.2, 0, [])
    for ended in podllm("status other"), podllm("status other --json"):
        assert "DSN" in ended.out
        assert "token-of-other" not in ended.out
        assert "private" not in ended.out


def test_status_gives_each_endpoints_model_health_and_spend_as_numbers(deploy, podllm, runpod):
    deploy()
    runpod.add("paused", workers={"min": 0, "max": 0})
    runpod.worker_command = None
    runpod.add("broken").wake()
    runpod.endpoints["ep3"].workers[0].forced_status = "UNHEALTHY"
    runpod.billed = {"ep1": [100, *[0.5] * 30], "ep3": [2.25]}
    listed = podllm("status --json").json["endpoints"]
    assert [(one["model"], one["health"], one["spend_30_days"]) for one in listed] == [
        ("org/model", "scaled_to_zero", 15),
        (None, "paused", 0),
        (None, "unhealthy", 2.25),
    ]
    report = podllm("status chat --json").json
    assert (report["spend_30_days"], report["gpus"], report["max_workers"]) == (15, 1, 2)
    assert report["settings"].items() >= {"idle_timeout": 60, "disk": 38}.items()
    for line in "status", "status chat":
        assert re.search(r"org/model +scaled to zero .* \$15.00\n", podllm(line).out)
    assert runpod.endpoints["ep1"].workers == []


def test_status_does_without_the_billing_permission(podllm, runpod):
    runpod.add("chat")
    runpod.inject("GET", None, Fault(403))
    report = podllm("status --json").json
    assert report["endpoints"][0]["spend_30_days"] is None
    assert "The spend could not be read" in report["warnings"][0]


@pytest.mark.parametrize(
    "command", ["status", "logs", "export", "delete --yes", "bench --endpoint"]
)
def test_an_unknown_or_repeated_name_is_refused(podllm, runpod, command):
    runpod.add("chat"), runpod.add("chat")
    assert "Did you mean chat?" in podllm(f"{command} chats").err
    assert "Give an id: ep1, ep2" in podllm(f"{command} chat").err
    assert len(runpod.endpoints) == 2


def test_delete_asks_first_outlasts_a_lost_reply_and_names_the_volume(deploy, podllm, runpod):
    runpod.add("other")
    deploy(f"--volume {VOLUME}")
    assert (podllm("delete chat", typed="n\n").code, len(runpod.endpoints)) == (1, 2)
    runpod.inject("DELETE", Fault(accepted=True))
    ended = podllm("delete chat", typed="y\n")
    assert (ended.code, list(runpod.endpoints)) == (0, ["ep1"])
    assert f"The volume {VOLUME} remains" in ended.out
