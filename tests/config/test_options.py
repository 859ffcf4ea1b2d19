import json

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
    ("text", "cause"), [("seed: 1\n\tdtype: half", "line 2"), ("SEED=1", "lines such as")]
)
def test_a_broken_file_is_refused(config_file, text, cause):
    (error,) = read(VLLM_CONFIG_FILE=config_file(text))[1].errors
    assert "VLLM_CONFIG_FILE" in error
    assert cause in error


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
    "variable", ["TASK", "DISABLE_LOG_REQUESTS", "NUM_SPECULATIVE_TOKENS", "LIMIT_MM_PER_PROMPT"]
)
def test_a_bad_old_option_is_refused_under_its_own_name(variable):
    (error,) = read(**{variable: "image=many"})[1].errors
    assert error.startswith(f"{variable} must be")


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
