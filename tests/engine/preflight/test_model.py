import json
import multiprocessing
from pathlib import Path

import pytest

from builder.check_gpu.models import MLX, speculators_config
from podllm.errors import HostError, StartupError
from podllm.models import download
from podllm.models.download import fetch
from podllm.system.processes import in_fork
from tests.support.hub import files_of, safetensors

pytestmark = pytest.mark.engine

PAST_THE_SMALL_FILES = 5_000_000
WIDE = {"num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 768}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
MISTRAL = {"dim": 64, "n_layers": 2, "n_heads": 1, "n_kv_heads": 1, "head_dim": 64}
MISTRAL |= {"hidden_dim": 128, "norm_eps": 1e-5, "vocab_size": 49152, "max_position_embeddings": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}


@pytest.fixture
def gpus(parser, monkeypatch):
    from podllm.engine.start.preflight import hardware

    return lambda count: monkeypatch.setattr(hardware, "visible_gpus", lambda: count)


@pytest.mark.parametrize(
    ("config", "variables", "words"),
    [
        (
            {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Own"}},
            {},
            ["TRUST_REMOTE_CODE=true"],
        ),
        ({"architectures": ["Unheard"], "model_type": "unheard"}, {}, ["Unheard", "not support"]),
        (WIDE, {"NUM_GPU_SHARD": "8"}, ["NUM_GPU_SHARD is 8", "12 attention", "1, 2, 4, 12"]),
        ({}, {"CUSTOM_CHAT_TEMPLATE": "{{ one two }}"}, ["CUSTOM_CHAT_TEMPLATE", "line 1"]),
        ({}, {"CHAT_TEMPLATE": "/no/such.jinja"}, ["CHAT_TEMPLATE", "/no/such.jinja"]),
        ({}, {"LORA_MODULES": "a=/no/adapter"}, ["LORA_MODULES", "/no/adapter"]),
        ({}, {"TOOL_CALL_PARSER": "hermez"}, ["TOOL_CALL_PARSER", "Did you mean hermes?"]),
        ({}, {"REASONING_PARSER": "qwen_3"}, ["REASONING_PARSER", "Did you mean qwen3?"]),
        ({}, {"ENABLE_AUTO_TOOL_CHOICE": "1"}, ["requires TOOL_CALL_PARSER"]),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, ["vllm-bnb-plugin"]),
        (
            {"text_config": {"quantization_config": {"quant_method": "BitsAndBytes"}}},
            {},
            ["vllm-bnb-plugin"],
        ),
        ({"quantization": MLX, "quantization_config": MLX}, {}, ["MODEL_NAME", "MLX weights"]),
        (
            WIDE | {"quantization_config": AWQ | {"group_size": 64}},
            {"NUM_GPU_SHARD": "4"},
            ["NUM_GPU_SHARD is 4", "128 holds 2 groups of 64", "one of 1, 2,"],
        ),
        ({}, {"QUANTIZATION": "bitsandbytes"}, ["QUANTIZATION", "vllm-bnb-plugin"]),
        ({}, {"MODEL_NAME": "org/model-GGUF:Q4_K_M"}, ["MODEL_NAME", "vllm-gguf-plugin"]),
        ({}, {"QUANTIZATION": "awk"}, ["QUANTIZATION", "Did you mean awq?"]),
        ({}, {"ALLOWED_ROUTES": "v1/models"}, ["ALLOWED_ROUTES", "Did you mean /v1/models?"]),
        ({}, {"LOAD_FORMAT": "zip"}, ["LOAD_FORMAT must be one of"]),
        ({}, {"MAX_NUM_SEQS": "64", "MAX_NUM_BATCHED_TOKENS": "8"}, ["MAX_NUM_BATCHED_TOKENS (8)"]),
        ({}, {"ROPE_SCALING": '{"factor": 2}'}, ["ROPE_SCALING", "rope_type"]),
        (
            {},
            {"MODEL_NAME": "", "MAX_CONCURRENCY": "0", "SEED": "x"},
            ["MODEL_NAME", "MAX_CONC", "SEED"],
        ),
    ],
)
def test_a_start_that_cannot_work_ends_without_waiting_for_the_weights(
    prepared, hub, model_with, config, variables, words
):
    hub.publish("org/model", files_of(model_with(**config)))
    hub.hold_after = PAST_THE_SMALL_FILES
    with pytest.raises(StartupError) as failure:
        prepared(id, **{"MODEL_NAME": "org/model", **variables})
    assert not isinstance(failure.value, HostError)
    assert [word for word in words if word not in failure.value.message] == [], failure.value


def test_the_weights_are_on_their_way_before_the_options_are_read(
    prepared, hub, fast_model, monkeypatch
):
    from podllm.engine.start.preflight import checks

    hub.publish("org/model", files_of(fast_model))
    arrived, read_options = multiprocessing.Event(), checks.parse_options
    monkeypatch.setattr(download, "_LEFT_FREE", 0)
    monkeypatch.setattr(download, "fetch", lambda found: (fetch(found), arrived.set()))

    def read_options_late(*arguments):
        assert arrived.wait(120)
        return read_options(*arguments)

    monkeypatch.setattr(checks, "parse_options", read_options_late)
    args = prepared(lambda args: args, MODEL_NAME="org/model")
    assert files_of(args.model) == files_of(fast_model)


def test_a_fetched_model_is_a_folder_served_under_its_name(prepared, hub, fast_model, tmp_path):
    hub.publish("org/model", files_of(fast_model))
    volume = {"MODEL_BASE_PATH": str(tmp_path / "volume"), "XDG_CACHE_HOME": str(tmp_path)}
    args = prepared(lambda args: args, MODEL_NAME="org/model", **volume)
    assert files_of(args.model) == files_of(fast_model)
    assert (args.served_model_name, args.safetensors_load_strategy) == (["org/model"], "prefetch")


def test_weights_are_prefetched_only_where_that_helps(prepared, fast_model, tmp_path, monkeypatch):
    def strategy(volume=fast_model, **variables):
        place = {"MODEL_BASE_PATH": str(volume), "XDG_CACHE_HOME": str(tmp_path)}
        return prepared(lambda args: args.safetensors_load_strategy, **place, **variables)

    assert strategy() == "prefetch"
    assert strategy(tmp_path / "volume") is None
    assert strategy(MODEL_LOADER_EXTRA_CONFIG='{"enable_multithread_load": true}') is None
    monkeypatch.setattr("podllm.system.memory.memory_limit", lambda: 10**7)
    assert strategy() is None


def test_a_gpu_that_fails_in_the_preflight_is_the_hosts_fault(prepared, monkeypatch):
    from vllm import AsyncEngineArgs
    from vllm.utils.import_utils import import_pynvml

    def lose_the_gpu(_):
        nvml = import_pynvml()
        raise nvml.NVMLError(nvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr(AsyncEngineArgs, "create_model_config", lose_the_gpu)
    with pytest.raises(HostError, match="GPU is lost"):
        prepared(id)


def test_a_compatibility_driver_that_is_not_there_gets_a_warning(check):
    (warning,) = check(VLLM_ENABLE_CUDA_COMPATIBILITY="1")["warnings"]
    assert "no compatibility driver was found" in warning


@pytest.mark.parametrize(
    "config",
    [{"quantization_config": AWQ}, {"quantization_config": GPTQ}, {"torch_dtype": None}, None],
)
def test_what_vllm_would_read_from_the_weights_is_not_missed_before_they_come(
    check, hub, model_with, config
):
    files = files_of(model_with(**config or {}))
    if config is None:
        del files["config.json"]
        files["consolidated.safetensors"] = files.pop("model.safetensors")
        files["params.json"] = json.dumps(MISTRAL).encode()
    hub.publish("org/model", files)
    assert check(MODEL_NAME="org/model")["errors"] == []


def test_an_outage_with_nothing_cached_is_the_hosts_fault(prepared, hub, monkeypatch):
    monkeypatch.setattr("podllm.models.hub._TRIES", 1)
    hub.outage = 504
    with pytest.raises(HostError, match="outage"):
        prepared(id, MODEL_NAME="org/model")


def test_check_sizes_a_model_without_fetching_it(check, hub, model_with):
    folder = model_with(**WIDE, num_hidden_layers=3)
    hub.publish("org/model", files_of(folder), claimed_sizes={"model.safetensors": 3 * 10**9})
    report = check(MODEL_NAME="org/model", RUNPOD_INIT_TIMEOUT="130")
    assert report["estimate"] == {
        "weights_bytes": 3 * 10**9,
        "context_tokens": 4096,
        "kv_cache_bytes": 4096 * 3 * 2 * 4 * 64 * 2,  # Layers, key and value, heads, width, bytes.
    }
    (warning,) = report["warnings"]
    assert "RUNPOD_INIT_TIMEOUT=150" in warning
    assert "model.safetensors" not in hub.downloaded()


def test_a_context_past_the_models_is_lowered_unless_that_is_allowed(check):
    report = check(MAX_MODEL_LEN="5000")
    assert (report["engine"]["max_model_len"], report["errors"]) == (4096, [])
    assert "MAX_MODEL_LEN is 5000" in report["warnings"][0]
    report = check(MAX_MODEL_LEN="5000", VLLM_ALLOW_LONG_MAX_MODEL_LEN="yes")
    assert (report["engine"]["max_model_len"], report["warnings"]) == (5000, [])


@pytest.mark.parametrize(
    ("variables", "overrides"),
    [
        (
            {"ROPE_SCALING": '{"type": "yarn", "factor": 2.0}', "MAX_MODEL_LEN": "8192"},
            {
                "max_position_embeddings": 8192,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 2.0,
                    "rope_theta": 100000,
                    "original_max_position_embeddings": 4096,
                },
            },
        ),
        (
            {"ROPE_THETA": "1e6", "HF_OVERRIDES": '{"use_cache": false}'},
            {"use_cache": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        ),
    ],
)
def test_rope_options_are_merged_into_the_models_own(check, variables, overrides):
    report = check(**variables)
    assert report["engine"]["hf_overrides"] == overrides
    assert report["warnings"] + report["errors"] == []


@pytest.mark.parametrize(
    ("count", "variables", "size", "warning"),
    [
        (4, {}, 4, None),
        (3, {}, 2, "Only 2 of 3 GPUs"),
        (4, {"PIPELINE_PARALLEL_SIZE": "2"}, 2, None),
        (4, {"NUM_GPU_SHARD": "1"}, 1, "Only 1 of 4 GPUs"),
    ],
)
def test_the_gpu_count_follows_the_host_and_the_heads(
    check, gpus, model_with, monkeypatch, count, variables, size, warning
):
    gpus(count)
    monkeypatch.setattr("podllm.engine.start.preflight.hardware._ENOUGH_SHARED_MEMORY", 0)
    report = check(MODEL_NAME=model_with(**WIDE), **variables)
    assert (report["automatic"] | report["engine"])["tensor_parallel_size"] == size
    assert [text.split(" will")[0] for text in report["warnings"]] == [warning] * bool(warning)


def test_too_few_gpus_stop_a_start_but_not_a_check(check, prepared, gpus, model_with, monkeypatch):
    gpus(1)
    monkeypatch.setattr("podllm.engine.start.preflight.hardware._ENOUGH_SHARED_MEMORY", 2**60)
    variables = {"MODEL_NAME": model_with(**WIDE), "NUM_GPU_SHARD": "2"}
    with pytest.raises(StartupError, match=r"NUM_GPU_SHARD=2 .* need 2 GPUs"):
        prepared(id, **variables)
    report = check(**variables)
    assert report["errors"] == []
    assert "/dev/shm holds only" in report["warnings"][1]


def test_a_host_without_a_device_can_check_but_not_start(check, prepared, monkeypatch):
    from vllm import platforms
    from vllm.platforms.interface import UnspecifiedPlatform

    monkeypatch.setattr(platforms, "current_platform", UnspecifiedPlatform())
    with pytest.raises(HostError, match="no usable GPU"):
        prepared(id)
    assert check()["errors"] == []


def test_auto_becomes_half_only_where_the_quantization_needs_it(prepared, model_with, monkeypatch):
    import torch
    from vllm.model_executor.layers.quantization import get_quantization_config

    variables = {"MODEL_NAME": model_with(quantization_config=AWQ)}
    method = get_quantization_config("auto_awq")
    for supported, dtype in ([torch.bfloat16, torch.half], "auto"), ([torch.half], "float16"):
        monkeypatch.setattr(method, "get_supported_act_dtypes", lambda _, kinds=supported: kinds)
        assert prepared(lambda args: args.dtype, **variables) == dtype


@pytest.mark.parametrize("as_the_model", [True, False])
def test_a_speculators_checkpoint_drafts_for_its_verifier(prepared, hub, fast_model, as_the_model):
    shape = json.loads(Path(fast_model, "config.json").read_text())
    config = json.dumps(speculators_config(fast_model, shape)).encode()
    hub.publish("org/eagle", {"config.json": config, "model.safetensors": safetensors(8)})
    named = {"MODEL_NAME" if as_the_model else "SPECULATIVE_MODEL": "org/eagle"}
    args = prepared(lambda args: args, **named)
    draft = args.speculative_config
    assert (args.model, draft["method"], draft["num_speculative_tokens"]) == (
        fast_model,
        "eagle3",
        3,
    )
    assert files_of(draft["model"])["config.json"] == config
    assert args.served_model_name == [named.get("MODEL_NAME", fast_model)]


def test_a_draft_model_and_a_tokenizer_become_folders(prepared, hub, fast_model):
    hub.publish("org/small", files_of(fast_model))
    variables = {"SPECULATIVE_MODEL": "org/small", "NUM_SPECULATIVE_TOKENS": "2"}
    args = prepared(lambda args: args, TOKENIZER_NAME="org/small", **variables)
    assert files_of(args.speculative_config["model"]) == files_of(fast_model)
    assert args.tokenizer == args.speculative_config["model"]


def test_the_media_cache_is_a_share_of_the_containers_memory(prepared, monkeypatch):
    def gigabytes(**variables):
        return prepared(lambda args: args.mm_processor_cache_gb, **variables)

    monkeypatch.setattr("podllm.engine.start.options.defaults.memory_limit", lambda: 16 << 30)
    assert [gigabytes(), gigabytes(MM_PROCESSOR_CACHE_GB="9")] == [0.5, 9]


def test_model_info_that_an_image_holds_spares_the_inspection(parser, tmp_path, monkeypatch):
    from vllm.model_executor.models import registry

    from builder.store_model_info import store

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    in_fork(lambda: store(["Qwen3ForCausalLM"]))
    monkeypatch.setattr(registry, "_run_in_subprocess", None)
    facts = registry.ModelRegistry.models["Qwen3ForCausalLM"].inspect_model_cls()
    assert facts.is_text_generation_model
