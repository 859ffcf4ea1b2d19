import json
import os
from unittest import mock

import pytest

from podllm.config import Config, Findings, with_options
from podllm.fields.values import read_adapters


def read(**environ):
    config = Config(environ)
    return config, config.findings


@pytest.fixture
def config_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "vllm.yaml").write_bytes(text.encode(encoding))
        return str(tmp_path / "vllm.yaml")

    return write


def test_the_file_yields_to_variables_and_they_to_arguments_and_those_to_a_caller(config_file):
    environ = {
        "VLLM_CONFIG_FILE": config_file("a: file\nb: file\nc: file\nd: file\ne: file"),
        "B": "variable",
        "C": "variable",
        "D": "variable",
        "E": "None",
        "VLLM_EXTRA_ARGS": "--c argument --d=argument",
    }
    options, findings = read(**with_options(environ, {"d": "caller"}))
    texts = [options.text(name) for name in "abcde"]
    assert texts == ["file", "variable", "argument", "caller", "file"]
    assert findings == Findings()


def test_a_caller_beats_the_other_names_of_a_setting():
    options, findings = read(**with_options({"NUM_GPU_SHARD": "4"}, {"tensor-parallel-size": 2}))
    assert (options.text("tensor_parallel_size"), findings) == ("2", Findings())


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("model", "MODEL_NAME", "MODEL"),
        ("revision", "MODEL_REVISION", "REVISION"),
        ("tokenizer", "TOKENIZER", "TOKENIZER_NAME"),
        ("tensor_parallel_size", "NUM_GPU_SHARD", "TENSOR_PARALLEL_SIZE"),
        ("served_model_name", "OPENAI_SERVED_MODEL_NAME_OVERRIDE", "SERVED_MODEL_NAME"),
        ("model_base_path", "MODEL_BASE_PATH", "BASE_PATH"),
    ],
)
def test_of_two_names_that_disagree_the_first_wins_with_a_warning(name, first, second):
    for environ in ({first: "2", second: "3"}, {second: "3", first: "2"}):
        options, findings = read(**environ)
        assert options.text(name) == "2"
        assert findings.warnings == [f"{first} and {second} disagree; {first} is used."]
    assert read(**{first: "2", second: "'2'"})[1] == Findings()
    assert read(**{first: "", second: "3"})[0].text(name) == "3"


@pytest.mark.parametrize(
    ("line", "name", "text"),
    [
        ("--max_num_seqs=4", "max_num_seqs", "4"),
        ("'--max-num-seqs 4 --seed 1'", "max_num_seqs", "4"),
        ("--seed 1 \\\n  --max-num-seqs 4", "max_num_seqs", "4"),
        ("--max-model-len -1", "max_model_len", "-1"),
        ("--no-enable-prefix-caching", "enable_prefix_caching", "false"),
        ("--enforce-eager --seed 1", "enforce_eager", "true"),
        ("--served-model-name a b", "served_model_name", '["a", "b"]'),
        ("vllm serve org/model --seed 1", "model", "org/model"),
        ("-O3", "optimization_level", "3"),
        ("""--hf-overrides '{"a": "b=c"}'""", "hf_overrides", '{"a": "b=c"}'),
        (
            "--hf-overrides.a.b 1 --hf-overrides.c+ x,y",
            "hf_overrides",
            '{"a": {"b": 1}, "c": ["x", "y"]}',
        ),
    ],
)
def test_extra_arguments_read_as_on_a_command_line(line, name, text):
    options, findings = read(VLLM_EXTRA_ARGS=line)
    assert (options.text(name), findings) == (text, Findings())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_keeps_values_as_typed(config_file, encoding):
    text = (
        "revision:\xa01.10\r\nmodel: ~\r\nserved-model-name: [a, b]\r\nhf_overrides:\r\n  a: 1\r\n"
    )
    options, findings = read(VLLM_CONFIG_FILE=config_file(text, encoding))
    texts = [options.text(n) for n in ("revision", "model", "served_model_name", "hf_overrides")]
    assert (texts, findings) == (["1.10", None, '["a", "b"]', '{"a": 1}'], Findings())


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("hf-overrides:\n\xa0\xa0a:\xa01", "hf_overrides", '{"a": 1}'),
        ("hf-overrides:\xa0{a:\xa01,\xa0b:\xa02}", "hf_overrides", '{"a": 1, "b": 2}'),
        ("served-model-name:\n\xa0-\xa0a", "served_model_name", '["a"]'),
        ('chat-template: "Note\xa0:\xa0oui"', "chat_template", "Note\xa0:\xa0oui"),
        ("chat-template: Note:\xa0oui\xa0#1", "chat_template", "Note:\xa0oui\xa0#1"),
        ("chat-template: |\n  Note:\xa0oui", "chat_template", "Note:\xa0oui"),
    ],
)
def test_a_no_break_space_lays_a_file_out_and_stays_in_a_value(config_file, text, name, value):
    options, findings = read(VLLM_CONFIG_FILE=config_file(text))
    assert (options.text(name), findings) == (value, Findings())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\n\tdtype: half", "line 2"),
        ("SEED=1", "lines such as"),
        ("seed: 1\nhf-token: {{ RUNPOD_SECRET_hf }}", "line 2: put the value in quotes"),
        ("seed: 1\nmodel: a\x07b", "line 2: the character U+0007"),
    ],
)
def test_a_broken_file_is_refused(config_file, text, cause):
    (error,) = read(VLLM_CONFIG_FILE=config_file(text))[1].errors
    assert "VLLM_CONFIG_FILE" in error
    assert cause in error


def test_a_tilde_before_no_user_s_name_is_part_of_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~no-such-user").mkdir()
    (tmp_path / "~no-such-user/vllm.yaml").write_text("seed: 1")
    (tmp_path / "~no-such-user/settings.json").write_text('{"model": "org/baked"}')
    options, findings = read(
        VLLM_CONFIG_FILE="~no-such-user/vllm.yaml", BAKED_MODEL_PATH="~no-such-user"
    )
    assert (options.text("seed"), options.text("model"), findings) == ("1", "org/baked", Findings())


def test_the_limits_of_runpod_s_checks_reach_its_sdk_as_plain_numbers():
    typed = {
        "RUNPOD_MIN_MEMORY_GB": '"2"',
        "RUNPOD_MIN_DISK_PERCENT": "",
        "RUNPOD_GPU_TEST_TIMEOUT": "1.5",
    }
    with mock.patch.dict(os.environ, typed):
        options, findings = read(**typed)
        options.export()
        assert [os.environ.get(name) for name in typed] == ["2.0", None, None]
    assert findings.errors == ["RUNPOD_GPU_TEST_TIMEOUT must be a whole number, got '1.5'."]


def test_a_missing_file_and_an_open_quote_are_both_reported():
    _, findings = read(VLLM_CONFIG_FILE="/no/such.yaml", VLLM_EXTRA_ARGS="--chat-template 'a")
    assert [error.split()[0] for error in findings.errors] == [
        "VLLM_CONFIG_FILE",
        "VLLM_EXTRA_ARGS",
    ]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"TASK": "embed"}, {"runner": "pooling", "convert": "embed"}),
        ({"VLLM_EXTRA_ARGS": "--task generate"}, {"runner": "generate", "convert": None}),
        ({"DISABLE_LOG_REQUESTS": "0"}, {"enable_log_requests": "true"}),
        ({"DISABLE_LOG_REQUESTS": "0", "ENABLE_LOG_REQUESTS": "no"}, {"enable_log_requests": "no"}),
        (
            {"LIMIT_MM_PER_PROMPT": "image=2, video=0"},
            {"limit_mm_per_prompt": '{"image": 2, "video": 0}'},
        ),
        (
            {"NUM_SPECULATIVE_TOKENS": "0", "NGRAM_PROMPT_LOOKUP_MAX": "0"},
            {"speculative_config": None},
        ),
        ({"MAX_MODEL_LEN": "0", "SEED": "0"}, {"max_model_len": None, "seed": "0"}),
    ],
)
def test_old_options_and_zeros_get_their_present_meaning(environ, expected):
    options, findings = read(**environ)
    assert {name: options.text(name) for name in expected} == expected
    assert not findings.errors


def test_old_speculative_options_join_the_json_one():
    options, _ = read(
        SPECULATIVE_MODEL="[ngram]",
        NGRAM_PROMPT_LOOKUP_MAX="4",
        NUM_SPECULATIVE_TOKENS="3",
        SPECULATIVE_CONFIG='{"prompt_lookup_min": 2}',
    )
    assert json.loads(options.text("speculative_config")) == {
        "method": "ngram",
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 4,
        "num_speculative_tokens": 3,
    }


@pytest.mark.parametrize(
    "variable", ["DISABLE_LOG_REQUESTS", "NUM_SPECULATIVE_TOKENS", "LIMIT_MM_PER_PROMPT"]
)
def test_a_bad_old_option_is_refused_under_its_own_name(variable):
    (error,) = read(**{variable: "image=many"})[1].errors
    assert error.startswith(f"{variable} must be")


def test_a_task_is_refused_only_where_it_is_meant_for_us():
    for environ in ({"TASK": "embedd"}, {"VLLM_EXTRA_ARGS": "--task build"}):
        (error,) = read(**environ)[1].errors
        assert "must be one of auto, generate" in error
    options, findings = read(TASK="build")
    assert (options.text("runner"), findings.errors, len(findings.warnings)) == (None, [], 1)


@pytest.mark.parametrize(
    "environ",
    [
        {"VLLM_API_KEY": "007"},
        {"API_KEY": "007"},
        {"VLLM_EXTRA_ARGS": "--api-key 007"},
        {"PODLLM_API_KEY": "007", "VLLM_API_KEY": "other", "API_KEY": "another"},
    ],
)
def test_a_key_counts_under_each_of_its_names(environ):
    assert read(**environ)[0].settings.podllm_api_key == "007"


def test_one_key_may_come_as_a_list_and_several_are_refused(config_file):
    assert read(VLLM_CONFIG_FILE=config_file("api-key: [k]"))[0].settings.podllm_api_key == "k"
    for line in ("--api-key a b", "--api-key"):
        (error,) = read(VLLM_EXTRA_ARGS=line)[1].errors
        assert "must be one key" in error


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("PODLM_API_KEY", "PODLLM_API_KEY"),
        ("PODLLM_KEY", "PODLLM_API_KEY"),
        ("VLLM_APIKEY", "VLLM_API_KEY"),
        ("model_name", "MODEL_NAME"),
        ("MODEL_NAEM", "MODEL_NAME"),
        ("VLLM_REVISION", "REVISION"),
        ("ALLOW_ROUTES", "ALLOWED_ROUTES"),
        ("ALLOWED_MEDIA_DOMAIN", "ALLOWED_MEDIA_DOMAINS"),
    ],
)
def test_a_near_miss_of_the_model_or_a_guard_is_an_error_unless_that_is_set(variable, meant):
    (error,) = read(**{variable: "x"})[1].errors
    assert error == f"{variable} is not a setting. Rename it to {meant}, or unset it."
    assert read(**{variable: "x", meant: "y"})[1].errors == []
    assert read(**{variable: ""})[1].errors == []


def test_other_programs_variables_are_no_near_misses():
    names = ["MODE", "MODELS", "MODEL_VERSION", "K_REVISION", "REVISION_ID", "ALLOWED_HOSTS"]
    names += ["LLM_API_KEY", "VLM_API_KEY", "OPENAI_API_KEY", "TOKENIZERS_PARALLELISM", "_"]
    assert read(**dict.fromkeys(names, "x"))[1] == Findings()


@pytest.mark.parametrize("text", ['"Yes" or "No"', '"Yes"', " Be brief.\n"])
def test_a_callers_system_prompt_stays_as_given(text):
    options, _ = read(**with_options({}, {"default_system_prompt": text}))
    assert options.settings.default_system_prompt == text


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('"Yes" or "No"', '"Yes" or "No"'),
        ("'Yes', or 'No'", "'Yes', or 'No'"),
        ('"Say "Yes" or "No"."', 'Say "Yes" or "No".'),
        ("'It's a cook.'", "It's a cook."),
        ('"{"a": "b"}"', '{"a": "b"}'),
    ],
)
def test_a_variable_loses_only_quotes_that_are_around_all_of_it(text, kept):
    assert read(DEFAULT_SYSTEM_PROMPT=text)[0].settings.default_system_prompt == kept


@pytest.mark.parametrize(
    "text",
    [
        "a=org/one,b=/my models/two",
        "a=org/one b=/my models/two",
        '["a=org/one", "b=/my models/two"]',
        '[{"name": "a", "path": "org/one"}, {"name": "b", "path": "/my models/two"}]',
    ],
)
def test_adapters_come_in_several_forms(text):
    assert read_adapters(text) == [
        {"name": "a", "path": "org/one"},
        {"name": "b", "path": "/my models/two"},
    ]


@pytest.mark.parametrize("text", ["org/one", '{"name": "a"}', "[1]", "a=x,a=y", "[{"])
def test_adapters_need_distinct_names_and_paths(text):
    with pytest.raises(ValueError, match=r"name|JSON"):
        read_adapters(text)
