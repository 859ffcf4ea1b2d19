import json
from pathlib import Path

import pytest

from tests.support import model_configs as configs
from tests.support.hub import TOKEN
from tests.support.runpod_api import Fault

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


@pytest.fixture
def plan(podllm):
    return lambda line="", **variables: podllm(f"plan org/model --json {line}", **variables).json


def option(report, pool):
    return next(one for one in report["options"] if one["pool"] == pool)


def chosen(report):
    return report["recommended"]["gpus"], report["recommended"]["pool"]


def test_it_recommends_the_cheapest_that_fits_and_fetches_only_the_config(plan, publish):
    report = plan()
    assert (report["weights_bytes"], report["kv_bytes_per_token"]) == (16 * 10**9, 131_072)
    assert (
        report["recommended"]
        == option(report, "AMPERE_24")
        == {
            "pool": "AMPERE_24",
            "cards": "L4, A5000, 3090",
            "memory_gb": 24,
            "gpus": 1,
            "supported": True,
            "fits": True,
            "serves": True,
            "kv_tokens": int((24e9 * 0.88 - 1.5e9 - 16e9) / 131_072),
            "sequences": 3,
            "price_per_hour": 0.684,
            "availability": None,
        }
    )
    assert (option(report, "AMPERE_16")["gpus"], len(report["options"])) == (2, 11)
    assert "2026-06-08" in report["prices"]
    assert publish.hub.downloaded() == {"config.json"}


def test_the_table_calls_itself_an_estimate(podllm):
    ended = podllm("plan", MODEL_NAME="org/model")
    assert "Estimates for 1 x 8,192 tokens" in ended.out
    assert "Recommended: 1 x AMPERE_24, $0.68 an hour." in ended.out


def test_more_context_or_concurrency_takes_more_memory(plan):
    assert chosen(plan("--context 16384 --concurrency 8")) == (1, "AMPERE_48")
    assert chosen(plan(MAX_MODEL_LEN="128K")) == (1, "AMPERE_48")
    assert chosen(plan("--concurrency 6")) != chosen(plan("--concurrency 6", KV_CACHE_DTYPE="fp8"))


def test_a_model_that_fits_nowhere_gets_no_recommendation(plan, publish, podllm):
    publish(configs.DEEPSEEK_V3, 1400)
    report = plan()
    assert report["recommended"] is None
    assert not any(one["fits"] or one["kv_tokens"] for one in report["options"])
    assert "No pool serves that" in podllm("plan org/model").out


def test_it_offers_only_splits_that_the_worker_would_use(plan, publish):
    publish(configs.QWEN2_7B, 75)  # Four KV heads among 28, so 1, 2 or 4 GPUs.
    assert {one["gpus"] for one in plan()["options"]} == {1, 2, 4}
    assert not option(plan(), "AMPERE_16")["fits"]
    # 29,568 is 231 groups of 128, which no even split keeps whole.
    publish(configs.LLAMA_70B | AWQ | {"intermediate_size": 29568}, 41)
    assert {one["gpus"] for one in plan()["options"]} == {1}


def test_parallel_sizes_in_the_settings_fix_the_count(plan):
    single = option(plan(), "AMPERE_48")
    assert option(plan(NUM_GPU_SHARD=2, PIPELINE_PARALLEL_SIZE=2), "AMPERE_48")["gpus"] == 4
    doubled = option(plan(DATA_PARALLEL_SIZE=2), "AMPERE_48")
    assert (doubled["gpus"], doubled["kv_tokens"]) == (2, 2 * single["kv_tokens"])


def test_every_expert_counts_and_no_second_copy_of_the_weights(plan, publish):
    publish(configs.QWEN3_MOE, 61, files={"pytorch_model.bin": 61, "original/all.safetensors": 61})
    report = plan()
    assert (report["weights_bytes"], chosen(report)) == (61 * 10**9, (1, "AMPERE_80"))


@pytest.mark.parametrize(
    ("config", "variables", "gigabytes"),
    [
        ({"torch_dtype": "float32"}, {}, 8),
        ({}, {"DTYPE": "float32"}, 32),
        ({}, {"QUANTIZATION": "fp8"}, 8),
        (AWQ, {"QUANTIZATION": "awq", "DTYPE": "half"}, 16),
    ],
)
def test_weights_count_as_they_will_be_loaded(plan, publish, config, variables, gigabytes):
    publish(configs.LLAMA_8B | config, 16)
    assert plan(**variables)["loaded_weights_bytes"] == gigabytes * 10**9


def test_a_draft_model_counts_and_an_adapter_out_of_reach_is_named(plan, publish):
    publish(configs.GPT2, 2, "org/draft")
    report = plan(SPECULATIVE_MODEL="org/draft", LORA_MODULES="sql=/runpod-volume/sql")
    assert report["weights_bytes"] == 18 * 10**9
    assert "The adapter '/runpod-volume/sql'" in report["warnings"][0]


def test_adapters_on_demand_are_said_to_be_left_out(plan):
    assert "LORA_SOURCES" in plan(LORA_SOURCES="org")["warnings"][0]


def test_a_sliding_window_holds_more_sequences(plan, publish):
    publish(configs.MISTRAL_7B, 14.5)
    windowed = option(plan("--context 32768"), "AMPERE_48")["kv_tokens"]
    whole = option(plan("--context 32768", DISABLE_SLIDING_WINDOW=1), "AMPERE_48")["kv_tokens"]
    assert windowed == pytest.approx(8 * (whole - 4096), abs=8)


def test_a_model_with_no_cache_needs_room_for_its_weights_alone(plan, publish):
    publish(configs.BERT, 0.1)
    report = plan("--concurrency 1000")
    assert (chosen(report), report["recommended"]["kv_tokens"]) == ((1, "AMPERE_16"), None)


def test_a_context_past_the_models_is_refused_or_lowered_as_on_the_worker(plan, podllm):
    assert "at most 131,072" in podllm("plan org/model --context 200000").err
    report = plan(MAX_MODEL_LEN=200_000)
    assert report["context"] == 131_072
    assert "MAX_MODEL_LEN will be lowered" in report["warnings"][0]
    yarn = '{"rope_type": "yarn", "factor": 2}'
    assert plan("--context 200000", ROPE_SCALING=yarn)["context"] == 200_000
    assert plan("--context 200000", VLLM_ALLOW_LONG_MAX_MODEL_LEN="yes")["context"] == 200_000


def test_a_folder_is_read_with_no_hub(podllm, publish):
    Path("here").mkdir()
    Path("here/config.json").write_text(json.dumps(configs.GPT2))
    Path("here/model.safetensors").write_bytes(bytes(1000))
    assert podllm("plan here --json").json["weights_bytes"] == 1000
    assert publish.hub.requests == []


def test_a_gated_model_takes_the_token_from_the_file(podllm, publish):
    publish(configs.LLAMA_8B, 16, access="gated")
    assert "is gated" in podllm("plan org/model").err
    Path(".env").write_text(f"HF_TOKEN={TOKEN}")
    assert podllm("plan org/model").code == 0


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("plan", {}, "MODEL_NAME is not set"),
        ("plan org/absent", {}, "was not found on the hub"),
        ("plan org/odd", {}, "cannot be sized, because it gives no num_hidden_layers"),
        ("plan /runpod-volume/model", {}, "neither a folder here nor a hub id"),
        ("plan org/model", {"GPU_MEMORY_UTILIZATION": 90}, "GPU_MEMORY_UTILIZATION must be"),
        ("plan org/model", {"MAX_MODEL_LEN": "long"}, "MAX_MODEL_LEN must be a whole number"),
        ("plan org/model", {"VLLM_EXTRA_ARGS": "--model a/b"}, "would overrule org/model"),
    ],
)
def test_bad_input_is_named(podllm, publish, line, variables, message):
    publish({}, 1, "org/odd")
    ended = podllm(line, **variables)
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err


def test_with_a_key_prices_and_stock_come_from_the_catalog(plan, runpod):
    report = plan()
    assert (report["prices"], report["recommended"]["price_per_hour"]) == ("RunPod's catalog", 0.7)
    assert option(report, "AMPERE_16")["memory_gb"] == 16
    assert option(report, "ADA_32_PRO")["price_per_hour"] is None
    runpod.out_of_stock = {"AMPERE_24"}
    assert chosen(plan()) == (1, "AMPERE_48")


def test_a_failing_catalog_leaves_the_table_and_says_so(plan, runpod):
    runpod.inject("GET", Fault(403))
    report = plan()
    assert "2026-06-08" in report["prices"]
    assert "HTTP 403" in report["warnings"][0]
