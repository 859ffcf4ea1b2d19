"""`podllm plan` and `deploy` choose only an image, GPUs and settings that will start."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from podllm.deploy.stock_image import IMAGE
from podllm.vllm_releases import FOR_OLDER_HOSTS
from tests.support import model_configs as configs
from tests.support import public_shapes as public
from tests.support.hub import TOKEN
from tests.support.runpod_api import VOLUME

OLDER = FOR_OLDER_HOSTS.image
WHEEL = "https://example.test/podllm-0.1.0-py3-none-any.whl"
FILE = f"name: chat\nmodel: org/model\npackage: {WHEEL}\n"
UNHEARD_OF = configs.LLAMA_8B | {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
ONLY_IN_OLDER = configs.LLAMA_8B | {"model_type": "dbrx", "architectures": ["DbrxForCausalLM"]}
ONLY_IN_NEWER = configs.LLAMA_8B | {"model_type": "flint", "architectures": ["FlintForCausalLM"]}
W4A8 = {"weights": {"type": "int", "num_bits": 4}, "input_activations": {"type": "float"}}
W4A8 = {"quant_method": "compressed-tensors", "config_groups": {"group_0": W4A8}}
POOLS = ("AMPERE_16", "AMPERE_24", "AMPERE_48", "ADA_80_PRO", "ADA_32_PRO")


@pytest.fixture
def plan(podllm):
    return lambda line="", **variables: podllm(f"plan org/model --json {line}", **variables).json


@pytest.fixture
def stock(podllm, runpod):
    """Deploys onto the stock image, and names no release."""

    def run(line="org/model", *more, **variables):
        usual = f"deploy --name chat --package {WHEEL} --yes --wait 0"
        return podllm(f"{usual} {line}", *more, **variables)

    return run


def option(report, pool):
    return next(one for one in report["options"] if one["pool"] == pool)


def hosts(runpod):
    return runpod.only.config["image"], runpod.only.config["gpu"]["minCudaVersion"]


def gpus(runpod):
    return runpod.only.config["gpu"]["count"], runpod.only.config["gpu"]["pools"]


class TestSizes:
    def test_a_hybrids_state_is_counted(self, plan, podllm, publish):
        publish(public.QWEN35_27B, 31)
        report = plan()
        assert report["state_bytes_per_sequence"] == 9 * 54_525_952
        assert (report["recommended"]["pool"], report["warnings"]) == ("AMPERE_48", [])
        assert report["recommended"]["sequences"] == 9  # Its attention alone would allow 18.
        assert "490.7 MB is recurrent state" in podllm("plan org/model").out

    def test_a_batch_that_was_set_needs_a_block_of_state_for_each_sequence(self, plan, publish):
        publish(public.QWEN35_27B, 31)
        assert option(plan(MAX_NUM_SEQS=128), "AMPERE_48")["gpus"] == 1
        assert option(plan(MAX_NUM_SEQS=256), "AMPERE_48")["gpus"] == 2
        assert option(plan(MAX_NUM_SEQS=256, ENFORCE_EAGER=1), "AMPERE_48")["gpus"] == 1

    def test_it_stays_a_little_under_a_published_boot_on_an_l40s(self, plan, publish):
        publish(public.SHAPES["Qwen3-8B"], 15.27 * 2**30 / 1e9)
        assert 0.95 < option(plan(), "ADA_48_PRO")["kv_tokens"] / 172_416 < 1

    def test_it_stays_a_little_under_a_published_boot_of_a_hybrid_on_an_h100(self, plan, publish):
        publish(public.QWEN35_27B, 31)  # The boot had 856 blocks of 784 tokens, or 806 of 832.

        def gpus_for(blocks):
            report = plan(GPU_MEMORY_UTILIZATION=0.95, MAX_NUM_SEQS=blocks)
            return option(report, "ADA_80_PRO")["gpus"]

        assert (gpus_for(int(0.9 * 806)), gpus_for(807)) == (1, 2)

    @pytest.mark.parametrize(
        ("config", "gigabytes"),
        [
            (
                public.MIMO_V2
                | {"num_hidden_layers": 32, "hybrid_layer_pattern": [0, 1, 1, 1] * 8},
                2.7,
            ),
            (
                configs.config("nemotron-nas", "DeciLM", 12, 4096, 32, None, None, 131_072)
                | {"block_configs": public.nas_blocks([8, 8, None, 8] * 3)},
                2.4,
            ),
        ],
        ids=["layer pattern", "block configs"],
    )
    def test_each_layer_is_sized_as_its_own_description_says(
        self, plan, publish, config, gigabytes
    ):
        publish(config, 16)
        report = plan("--context 131072")
        assert (round(report["kv_bytes_per_sequence"] / 1e9, 1), report["warnings"]) == (
            gigabytes,
            [],
        )

    @pytest.mark.parametrize(
        ("kind", "words"),
        [("folded", "unknown way ('folded' in layer_types)"), ("mamba", "leaves out the state")],
    )
    def test_layers_that_cannot_be_sized_are_said_to_be_so(self, plan, publish, kind, words):
        publish(configs.LLAMA_8B | {"layer_types": [kind, "full_attention"] * 16}, 16)
        assert words in plan()["warnings"][0]

    def test_an_adapter_is_told_from_a_model(self, podllm):
        Path("adapter").mkdir()
        Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
        Path("adapter/adapter_model.safetensors").write_bytes(bytes(100))
        ended = podllm("plan adapter")
        assert (ended.code, "is a LoRA adapter. Name its base model" in ended.err) == (2, True)


class TestKernels:
    @pytest.mark.parametrize("config", [public.DEEPSEEK_V4, public.DEEPSEEK_V32])
    def test_pools_without_the_attention_are_marked_and_never_chosen(
        self, plan, podllm, publish, config
    ):
        publish(config, 150)
        report = plan()
        lacking = {
            one["pool"] for one in report["options"] if not (one["supported"] or one["fits"])
        }
        assert lacking == {
            "AMPERE_16",
            "AMPERE_24",
            "AMPERE_48",
            "AMPERE_80",
            "ADA_24",
            "ADA_48_PRO",
        }
        assert report["recommended"]["pool"] not in lacking
        assert podllm("plan org/model").out.count("unsupported") == 6

    @pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
    def test_so_are_those_without_the_quantization(self, plan, publish, key):
        publish(configs.LLAMA_8B | {key: W4A8}, 6)
        suitable = {one["pool"] for one in plan()["options"] if one["supported"]}
        assert suitable == {"ADA_80_PRO", "HOPPER_141"}

    def test_such_a_pool_is_refused_by_name_unless_a_count_insists(self, stock, publish, runpod):
        publish(public.DEEPSEEK_V4, 150)
        ended = stock("org/model --gpu AMPERE_48")
        assert (ended.code, "no kernels" in ended.err, runpod.endpoints) == (2, True, {})
        ended = stock("org/model --gpu AMPERE_48 --gpus 8")
        assert (ended.code, "no kernels" in ended.err) == (0, True)

    def test_a_new_model_leaves_pools_that_cannot_run_it(self, stock, publish, runpod):
        stock("org/model --gpu AMPERE_48 --gpus 8")
        publish(public.DEEPSEEK_V4, 150, "org/next")
        assert stock("org/next").code == 0
        assert gpus(runpod) == (4, ["ADA_80_PRO"])


class TestRefusals:
    @pytest.mark.parametrize(
        ("variables", "words"),
        [
            ({"KV_CACHE_DTYPE": "fp9"}, "KV_CACHE_DTYPE must be one of auto, bfloat16"),
            ({"MAX_NUM_SEQS": "lots"}, "MAX_NUM_SEQS must be a whole number"),
            ({"TOOL_CALL_PARSER": "hermez"}, "got 'hermez'. Did you mean hermes?"),
            ({"MAX_LORAS": "0"}, "MAX_LORAS must be a whole number no less than 1"),
            ({"DISABLE_PREFIX_CACHING": "maybe"}, "DISABLE_PREFIX_CACHING must be true or false"),
            ({"POOLER_CONFIG": "mean"}, "POOLER_CONFIG must be valid JSON"),
            ({"VLLM_EXTRA_ARGS": "--max-lora 2"}, "--max-lora in VLLM_EXTRA_ARGS is not an option"),
        ],
    )
    def test_a_bad_setting_stops_both_commands(self, stock, podllm, runpod, variables, words):
        for ended in stock(**variables), podllm("plan org/model", **variables):
            assert (ended.code, words in ended.err) == (2, True), ended.err
        assert runpod.endpoints == {}

    def test_what_the_worker_takes_is_sent_without_a_word(self, stock):
        ended = stock(
            *("org/model", "--env", "SEED={{ RUNPOD_SECRET_seed }}"),
            DTYPE="BF16",
            KV_CACHE_DTYPE="FP8",
            MAX_MODEL_LEN="4k",
            RUNNER="docker",
            TOOL_CALL_PARSER="mine",
            TOOL_PARSER_PLUGIN="/runpod-volume/mine.py",
            REASONING_PARSER="auto",
            MAX_CPU_LORAS="0",
            QUANTIZATION="None",
            VLLM_EXTRA_ARGS="-tp 1 --no-enable-prefix-caching --port 1 --swap-space 4 -O2",
        )
        assert (ended.code, ended.err) == (0, "")

    @pytest.mark.parametrize(
        ("config", "words"),
        [
            (UNHEARD_OF, "architecture, NovelForCausalLM, is not supported"),
            ({"architectures": ["NovelForCausalLM"]}, "NovelForCausalLM, is not supported"),
            (UNHEARD_OF | {"auto_map": {}}, "TRUST_REMOTE_CODE=true"),
            (configs.LLAMA_8B | {"quantization_config": {"quant_method": "hqq"}}, "format, hqq"),
        ],
    )
    def test_a_model_that_no_image_has_stops(self, stock, publish, runpod, config, words):
        publish(config, 16)
        ended = stock("org/model --gpu AMPERE_48")
        assert (ended.code, words in ended.err, runpod.endpoints) == (2, True, {})

    @pytest.mark.parametrize(
        ("changes", "variables"),
        [({"auto_map": {}}, {"TRUST_REMOTE_CODE": 1}), ({"model_type": "helium"}, {})],
    )
    def test_a_model_that_may_run_on_other_code_gets_a_note(
        self, stock, publish, changes, variables
    ):
        publish(UNHEARD_OF | changes, 16)
        ended = stock(**variables)
        assert (ended.code, "no code of its own" in ended.err) == (0, True)

    @pytest.mark.parametrize(
        "changes",
        [
            {"architectures": ["Qwen3ForTextEncoding"]},
            {
                "model_type": "qwen3_omni_moe",
                "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
            },
            {"quantization_config": {"quant_method": "auto-round"}},
            {"quantization_config": {"quant_method": "compressed_tensors"}},
        ],
    )
    def test_a_name_that_vllm_converts_is_known(self, plan, publish, changes):
        publish(configs.LLAMA_8B | changes, 16)
        report = plan()
        assert (report["image"], report["warnings"]) == (IMAGE, [])

    @pytest.mark.parametrize("image", ["org/podllm:1", "vllm/vllm-openai:novel"])
    def test_an_image_that_is_not_known_gets_notes(self, stock, plan, publish, image):
        publish(UNHEARD_OF, 16)
        ended = stock(f"org/model --image {image}", KV_CACHE_DTYPE="fp9")
        assert (ended.code, ended.err.count(f"{image} is not known here")) == (0, 2)
        assert "NovelForCausalLM" in plan(f"--image {image}")["warnings"][0]


class TestTokens:
    def test_a_login_sizes_a_gated_model_and_is_not_sent_unasked(
        self, stock, plan, publish, runpod, monkeypatch
    ):
        publish(configs.LLAMA_8B, 16, access="gated")
        Path("token").write_text(TOKEN)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "token")
        assert plan()["recommended"]
        ended = stock()
        assert (ended.code, "$(hf auth token)" in ended.err, runpod.endpoints) == (2, True, {})
        assert stock(f"org/model --env HF_TOKEN={TOKEN}").code == 0

    def test_neither_a_file_nor_an_update_leaves_it_without_one(
        self, stock, podllm, publish, runpod
    ):
        publish(configs.LLAMA_8B, 16, access="gated")
        stock(HF_TOKEN=TOKEN)
        Path("chat.yaml").write_text(FILE)
        for ended in (
            stock("--unset HF_TOKEN", HF_TOKEN=TOKEN),
            podllm("deploy chat.yaml --yes --wait 0", HF_TOKEN=TOKEN),
        ):
            assert (ended.code, "would have no HF_TOKEN" in ended.err) == (2, True)
        assert runpod.bodies("PATCH") == []


class TestImages:
    def test_the_newest_that_has_the_model_is_taken_with_its_cuda(self, stock, publish, runpod):
        publish(ONLY_IN_OLDER, 16)
        assert f"{OLDER} is taken in place of {IMAGE}" in stock().err
        assert hosts(runpod) == (OLDER, "13.0")

    def test_one_that_was_named_is_not_replaced(self, stock, publish, runpod):
        publish(ONLY_IN_NEWER, 16)
        ended = stock(f"org/model --image {OLDER}")
        assert (ended.code, f"{OLDER} would not start" in ended.err) == (2, True)

    @pytest.mark.parametrize(
        ("old_pools", "line", "taken"),
        [
            (POOLS, "", (OLDER, "13.0")),
            (POOLS[:3], "", (OLDER, "13.0")),  # What is left costs six times as much.
            (["AMPERE_24"], "", (IMAGE, "13.2")),
            (["AMPERE_24"], "--gpu AMPERE_24", (OLDER, "13.0")),
            (POOLS, f"--image {IMAGE}", (IMAGE, "13.2")),
        ],
    )
    def test_an_older_one_is_taken_where_hosts_are_short(
        self, stock, runpod, old_pools, line, taken
    ):
        runpod.newest_cuda = dict.fromkeys(old_pools, 13.0)
        stock(f"org/model {line}")
        assert hosts(runpod) == taken

    def test_a_model_that_needs_the_newest_waits_for_hosts(self, stock, publish, runpod):
        publish(ONLY_IN_NEWER, 16)
        runpod.newest_cuda = dict.fromkeys(POOLS, 13.0)
        assert "workers will have to wait" in stock().err
        assert hosts(runpod) == (IMAGE, "13.2")

    def test_an_update_keeps_its_image_until_a_new_model_needs_another(
        self, stock, podllm, publish, runpod
    ):
        stock(f"org/model --image {OLDER}")
        publish(configs.QWEN2_7B, 15, "org/next")
        publish(ONLY_IN_NEWER, 16, "org/newest")
        Path("chat.yaml").write_text(FILE)
        assert podllm("deploy chat.yaml --check").code == 0
        assert (stock("org/next").code, hosts(runpod)) == (0, (OLDER, "13.0"))
        assert podllm("deploy org/newest --name chat --yes --wait 0").code == 0
        assert hosts(runpod) == (IMAGE, "13.2")
        assert WHEEL in runpod.only.config["args"]
        assert "would not start" in stock(f"--image {OLDER}").err
        runpod.newest_cuda = dict.fromkeys(POOLS, 13.0)
        assert (stock("org/model").code, hosts(runpod)) == (0, (IMAGE, "13.2"))


class TestPools:
    @pytest.mark.parametrize(
        ("gigabytes", "taken"), [(30, (1, "AMPERE_48")), (61, (1, "AMPERE_80"))]
    )
    def test_one_gpu_is_worth_a_quarter_more(self, plan, publish, gigabytes, taken):
        publish(configs.LLAMA_8B, gigabytes)
        best = plan()["recommended"]
        assert (best["gpus"], best["pool"]) == taken

    def test_but_no_more_than_that(self, plan, publish):
        publish(configs.LLAMA_8B, 70)  # One card would cost $4.00.
        assert plan()["recommended"]["price_per_hour"] == 2.448

    def test_up_to_three_are_named(self, podllm, publish):
        publish(configs.LLAMA_8B, 4)
        ended = podllm("deploy org/model --name chat --image i --dry-run --json")
        assert ended.json["body"]["gpu"]["pools"] == ["AMPERE_16", "AMPERE_24", "ADA_24"]

    def test_none_is_named_at_over_twice_the_price(self, stock, runpod):
        stock()
        assert gpus(runpod) == (1, ["AMPERE_24", "AMPERE_48"])

    def test_stock_is_asked_for_the_count_of_gpus(self, stock, publish, runpod):
        publish(configs.LLAMA_70B, 141)
        runpod.most_gpus = {"AMPERE_48": 2}
        stock()
        assert gpus(runpod)[1][0] == "AMPERE_24"

    def test_stock_is_asked_for_the_volumes_data_centre(self, stock, runpod):
        runpod.far_from_the_volume = {"AMPERE_16", "AMPERE_24"}
        stock(f"org/model --volume {VOLUME}")
        assert gpus(runpod)[1][0] == "AMPERE_48"


class TestLoadBalancer:
    @pytest.mark.parametrize(
        ("line", "requests"),
        [
            ("--gpu AMPERE_48", 23),
            ("--gpu AMPERE_48,AMPERE_24", 3),
            ("--gpu AMPERE_48 --context 1024", 184),
            ("--gpu AMPERE_48 --context 512", 256),
            ("--gpu AMPERE_48 --context 1024 --env MAX_NUM_SEQS=64", 64),
            ("--gpu AMPERE_48 --requests-per-worker 7", 7),
        ],
    )
    def test_it_adds_a_worker_when_one_is_full(self, stock, runpod, line, requests):
        stock(f"org/model --load-balancer {line}")
        assert runpod.only.config["scaling"]["requestCount"] == requests

    def test_its_file_is_up_to_date_once_deployed(self, podllm, runpod):
        Path("chat.yaml").write_text(f"{FILE}load_balancer: true\ngpu: AMPERE_48\n")
        podllm("deploy chat.yaml --yes --wait 0")
        assert runpod.only.config["scaling"]["requestCount"] == 23
        assert podllm("deploy chat.yaml --check").code == 0
