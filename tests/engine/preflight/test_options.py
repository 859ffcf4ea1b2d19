import json
import os
from importlib import metadata

import pytest

from podllm.config import Config, Findings, Settings, with_options
from podllm.config.aliases import REMOVED, TRANSLATED, variables, why_reserved
from podllm.errors import StartupError
from podllm.vllm_releases import installed_version

pytestmark = pytest.mark.engine


def parse(parser, **environ):
    from podllm.engine.start.options.parser import parse_options
    from podllm.engine.start.options.strays import report_strays

    config = Config(environ)
    chosen = parse_options(parser, config)
    report_strays(parser, config)
    return chosen, config.findings


def samples(action):
    """Pairs of a variable's text and the command line that means the same."""
    flag = action.option_strings[0]
    if action.nargs == 0:
        return [("on", [flag])]
    choices = [str(choice) for choice in action.choices or () if choice is not None]
    texts = choices or [
        "{}",
        "2",
        "0.5",
        "a=b",
        '{"method": "fp8"}',
        '{"s3_allowed_uri_prefix": "s3://a/b/"}',
    ]
    return [(text, [flag, text]) for text in texts]


def test_every_option_of_vllm_is_settable_or_reserved(parser):
    def is_settable(name, action):
        for text, line in samples(action):
            chosen, _ = parse_quickly(name, text)
            if name in chosen.given:
                expected = getattr(parser.parse_args(line), name)
                # Some of vLLM's classes do not compare, and some hold a random id.
                value = getattr(chosen.args, name)
                return value == expected or (text == "{}" and type(value) is type(expected))
        return False

    def parse_quickly(name, text):
        from podllm.engine.start.options.parser import parse_options

        config = Config({name.upper(): text})
        return parse_options(parser, config), config.findings

    passed_on = {
        name: action
        for name, action in parser.options.items()
        if not why_reserved(name) and name not in Settings.model_fields
    }
    assert len(passed_on) > 200
    assert [name for name, action in passed_on.items() if not is_settable(name, action)] == []


def test_no_option_that_vllm_has_is_treated_as_old(parser):
    later = {name for name in REMOVED if "after 0.32" in REMOVED[name]}
    still_there = later if installed_version() == "0.32.0" else set()
    assert parser.options.keys() & {*REMOVED, *TRANSLATED} == still_there


@pytest.mark.skipif(installed_version() == "0.32.0", reason="it has one spelling of each switch")
@pytest.mark.parametrize(
    ("variables", "name", "value"),
    [
        ({"DISABLE_PREFIX_CACHING": "true"}, "enable_prefix_caching", False),
        ({"DISABLE_PREFIX_CACHING": "no"}, "enable_prefix_caching", True),
        ({"VLLM_EXTRA_ARGS": "--disable-prefix-caching"}, "enable_prefix_caching", False),
        ({"ENABLE_SLIDING_WINDOW": "false"}, "disable_sliding_window", True),
    ],
)
def test_a_switch_in_its_opposite_spelling_means_the_opposite(parser, variables, name, value):
    from podllm.engine.start.options.parser import parse_options

    assert getattr(parse_options(parser, Config(variables)).args, name) is value


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("enable_prefix_caching", "Off", False),
        ("trust_remote_code", " YES ", True),
        ("dtype", '"BF16"', "bfloat16"),
        ("max_num_seqs", "8.0", 8),
        ("max_model_len", "4K", 4096),
        ("max_model_len", "Auto", -1),
        ("max_num_batched_tokens", "0", None),
        ("max_logprobs", "0", 0),
        ("quantization", "None", None),
        ("quantization", "AWQ", "awq"),
        ("convert", "none", "none"),
        ("served_model_name", "a, b", ["a", "b"]),
        ("cudagraph_capture_sizes", "[1, 2]", [1, 2]),
        ("device_ids", "[0, 1]", [0, 1]),
        ("media_io_kwargs", '\'{"video": {"fps": 2}}\'', {"video": {"fps": 2}}),
        ("limit_mm_per_prompt", "image=2", {"image": 2}),
        ("pt_load_map_location", "cuda", "cuda"),
        ("chat_template", "--{{ messages }}", "--{{ messages }}"),
    ],
)
def test_a_value_with_one_clear_meaning_is_accepted(parser, name, text, value):
    chosen, findings = parse(parser, **{variables(name)[0]: text})
    assert (getattr(chosen.args, name), findings) == (value, Findings())


def test_worker_sglangs_names_are_translated_and_origins_stay_ours(parser):
    given = {"CONTEXT_LENGTH": "512", "MAX_RUNNING_REQUESTS": "4", "ALLOWED_ORIGINS": "http://a"}
    chosen, findings = parse(parser, **given)
    assert (chosen.args.max_model_len, chosen.args.max_num_seqs, findings) == (512, 4, Findings())


def test_short_flags_and_pieces_join_the_variables(parser):
    chosen, findings = parse(
        parser,
        NUM_GPU_SHARD="4",
        COMPILATION_CONFIG='{"cudagraph_capture_sizes": [1]}',
        VLLM_EXTRA_ARGS="-tp 2 -cc.mode=0 --device-memory-utilization 0.5",
    )
    args, compilation = chosen.args, chosen.args.compilation_config
    assert (args.tensor_parallel_size, args.gpu_memory_utilization) == (2, 0.5)
    assert (compilation.mode, compilation.cudagraph_capture_sizes, findings) == (0, [1], Findings())


def test_every_bad_value_is_named_with_what_is_wanted(parser):
    wanted = {
        "GPU_MEMORY_UTILIZATION": ("95", "a number above 0 and no more than 1"),
        "CPU_OFFLOAD_GB": ("inf", "a number"),
        "MAX_NUM_SEQS": ("8.5", "a whole number"),
        "NUM_GPU_SHARD": ("0", "a whole number no less than 1"),
        "MAX_MODEL_LEN": ("long", "a number of tokens, or auto"),
        "DTYPE": ("int4", "one of auto, bfloat16"),
        "ENFORCE_EAGER": ("maybe", "true or false"),
        "HF_OVERRIDES": ("{oops", "valid JSON"),
        "MEDIA_IO_KWARGS": ("[1]", "a JSON object"),
        "POOLER_CONFIG": ('{"colour": 1}', "JSON that vLLM accepts (colour"),
        "LORA_MODULES": ('{"name": "a", "path": "b", "colour": 1}', "what vLLM accepts"),
    }
    _, findings = parse(parser, **{name: text for name, (text, _) in wanted.items()})
    assert len(findings.errors) == len(wanted)
    for name, (_, words) in wanted.items():
        assert any(error.startswith(f"{name} must be {words}") for error in findings.errors), name


def test_a_containers_own_names_are_left_alone(parser):
    usual = ["PATH", "HOME", "HOSTNAME", "LANG", "PORT_HEALTH", "TOKENIZERS_PARALLELISM", "HF_HOME"]
    chosen, findings = parse(parser, HOST="pod-1", PORT="80", **dict.fromkeys(usual, "1"))
    assert (chosen.given, findings) == ({}, Findings())


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        ("SWAP_SPACE", "no longer"),
        ("GUIDED_DECODING_BACKEND", "STRUCTURED_OUTPUTS_CONFIG"),
        ("REQUEST_TIMEOUT", "execution timeout"),
        ("TASK", "not one of auto, generate"),
        ("RUNNER", "not one of auto"),
        ("CONVERT", "not one of auto"),
        ("MEM_FRACTION_STATIC", "GPU_MEMORY_UTILIZATION"),
        ("SAMPLING_BACKEND", "worker-sglang"),
        ("SSL_KEYFILE", "does not run"),
        ("MAX_MODEL_LENGTH", "Did you mean MAX_MODEL_LEN?"),
        ("MAX_CONCURENCY", "Did you mean MAX_CONCURRENCY?"),
        ("VLLM_MAX_NUM_SEQS", "Did you mean MAX_NUM_SEQS?"),
        ("max_num_seqs", "Did you mean MAX_NUM_SEQS?"),
    ],
)
def test_a_variable_that_sets_nothing_gets_a_warning(parser, variable, words):
    chosen, findings = parse(parser, **{variable: "8"})
    assert (chosen.given, findings.errors) == ({}, [])
    (warning,) = findings.warnings
    assert warning.startswith(variable)
    assert words in warning


def test_an_unrelated_task_does_not_stop_a_start(check):
    report = check(TASK="build", RUNNER="ubuntu-latest")
    assert report["errors"] == []
    assert {"TASK", "RUNNER"} <= {warning.split()[0] for warning in report["warnings"]}


@pytest.mark.parametrize(
    ("variable", "meant"),
    [("PODLLM_APIKEY", "PODLLM_API_KEY"), ("MODEL_REVISON", "MODEL_REVISION")],
)
def test_a_near_miss_of_a_decisive_setting_stops_the_start(prepared, parser, variable, meant):
    with pytest.raises(StartupError, match=f"{variable} is not a setting. Rename it to {meant},"):
        prepared(lambda _: None, **{variable: "v2"})
    assert parse(parser, **{variable: "v2"})[1].warnings == []


def test_no_name_that_vllm_reads_is_taken_for_a_near_miss(parser):
    from vllm import envs

    names = [*envs.environment_variables, *map(str.upper, [*parser.options, *REMOVED])]
    errors = [error for name in names for error in Config({name: "1"}).findings.errors]
    assert [error for error in errors if "is not a setting" in error] == []


def test_an_unknown_name_is_an_error_where_it_can_only_be_meant_for_us(parser):
    environ = {"VLLM_EXTRA_ARGS": "--max-num-seq 4 --port 1 --tokenizer", "COLOUR": "red"}
    _, findings = parse(parser, **with_options(environ, {"max_model_length": 8, "port": 1}))
    unknown = "is not an option of podllm or vLLM. Did you mean"
    assert sorted(findings.errors) == [
        f"--max-num-seq in VLLM_EXTRA_ARGS {unknown} max-num-seqs?",
        "--tokenizer in VLLM_EXTRA_ARGS must be followed by a value, got no value.",
        f"max_model_length {unknown} max_model_len?",
        "port cannot be set: vLLM's own HTTP server does not run here.",
    ]


def test_vllms_own_variables_are_made_safe(prepared):
    def look(_):
        from vllm import envs

        return envs.VLLM_API_KEY, envs.VLLM_PORT, envs.VLLM_USE_DEEP_GEMM

    variables = {"VLLM_PORT": "tcp://127.0.0.1:8000", "VLLM_USE_DEEP_GEMM": "false"}
    assert prepared(look, VLLM_API_KEY="podllms-key", **variables) == (None, None, False)


def test_a_bad_variable_of_vllms_own_is_named(check):
    (error,) = check(VLLM_CPU_KVCACHE_SPACE="plenty")["errors"]
    assert error.startswith("VLLM_CPU_KVCACHE_SPACE cannot be 'plenty'")


def test_the_defaults_suit_a_cpu_and_pin_a_structured_back_end(prepared):
    def look(args):
        space = os.environ["VLLM_CPU_KVCACHE_SPACE"]
        return args.max_model_len, args.enforce_eager, space, args.structured_outputs_config.backend

    assert prepared(look) == (-1, True, "2", "auto")
    chosen = {"MAX_MODEL_LEN": "64", "ENFORCE_EAGER": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}
    structured = '{"backend": "guidance"}'
    assert prepared(look, STRUCTURED_OUTPUTS_CONFIG=structured, **chosen) == (
        64,
        False,
        "1",
        "guidance",
    )


@pytest.mark.skipif(not any(metadata.distributions(name="vllm-cpu")), reason="for the CPU build")
def test_nothing_is_compiled_on_a_cpu_without_a_compiler(prepared, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    for compiler, disabled in ("sh", None), ("no-such-compiler", "1"):
        monkeypatch.setenv("CXX", compiler)
        assert prepared(lambda _: os.environ.get("TORCHDYNAMO_DISABLE")) == disabled


def test_the_report_holds_no_secret(check):
    report = check(
        PODLLM_API_KEY="k1",
        VLLM_EXTRA_ARGS="--hf-token secret-one --api-key secret-two",
        MODEL_LOADER_EXTRA_CONFIG='{"s3_secret_access_key": "secret-three"}',
        HF_OVERRIDES='{"api_key": "secret-four", oops}',
    )
    assert len(report["errors"]) == 1
    assert "secret-" not in json.dumps(report)
    assert report["settings"]["podllm_api_key"] == "[hidden]"
