"""Which parsers the pre-flight chooses, from a model's files alone."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from podllm.cli.check import _lines
from tests.engine.parsers.families import TEMPLATES, template, write_tokenizer
from tests.engine.structured.rig import write_tekken
from tests.support.models import VOCABULARY

pytestmark = pytest.mark.engine

FAMILIES = {
    "deepseek-r1": (None, "deepseek_r1"),
    "deepseek-v3.1": ("deepseek_v31", "deepseek_v3"),
    "gemma4": ("gemma4", "gemma4"),
    "glm4.5": ("glm45", "qwen3"),
    "granite3": ("granite", None),
    "jamba": ("xlam", None),  # The jamba parser does not read it back.
    "kimi-k2": ("kimi_k2", None),
    "lfm2": ("lfm2", None),
    "lfm2.5": ("lfm2", None),
    "llama3.1": ("llama3_json", None),
    "llama4": ("pythonic", None),
    "minimax-m2": ("minimax_m2", "deepseek_r1"),
    "mistral": ("mistral", None),
    "olmo3": ("olmo3", None),
    "qwen2.5": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3-coder": ("qwen3_coder", None),
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "qwq": ("hermes", "deepseek_r1"),
    "seed-oss": ("seed_oss", None),  # Its parser would take a plain answer for reasoning.
    "smollm3": ("hermes", None),
}
DECLARED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        "content": {},
    },
}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """Each test has its own of the parsers, beside vLLM's others."""
    from podllm.engine.start.parsers import cache

    monkeypatch.setattr(cache, "_folder", lambda: tmp_path / "cache")
    return cache


@pytest.fixture
def model(model_with):
    def make(source, changes=None, **config):
        folder = model_with(**changes or {})
        write_tokenizer(Path(folder), source, **config)
        return folder

    return make


def parsers(args):
    assert args.enable_auto_tool_choice == bool(args.tool_call_parser)
    return args.tool_call_parser, args.reasoning_parser or None


@pytest.mark.parametrize("family", sorted(file.stem for file in TEMPLATES.iterdir()))
def test_each_family_gets_its_parsers(prepared, model, family):
    found = prepared(parsers, MODEL_NAME=model(template(family)), REASONING_PARSER="auto")
    assert found == FAMILIES[family]


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("granite3", '<|tool_call|>[{"name": "tide_times", "arguments": {ARGUMENTS}}]'),
        (
            "lfm2.5",
            '<|tool_call_start|>[tide_times(harbour="Port Ellen", days=3)]<|tool_call_end|>',
        ),
    ],
)
def test_a_parser_chosen_by_a_marker_reads_the_familys_calls(prepared, model, family, said):
    def left_over(args):
        from vllm.tokenizers import get_tokenizer

        from podllm.engine.start.parsers.read_back import Reader
        from podllm.engine.start.parsers.samples import ARGUMENTS, SampleTurn

        turn = SampleTurn("", said.replace("{ARGUMENTS}", json.dumps(ARGUMENTS)))
        return Reader(get_tokenizer(args.model), []).left_of_call(args.tool_call_parser, turn)

    assert prepared(left_over, MODEL_NAME=model(template(family))) == ""


def test_a_marker_chooses_no_parser_where_the_template_shows_no_tools(prepared, model):
    source = template("lfm2.5").replace("if tools", "if false")
    assert prepared(parsers, MODEL_NAME=model(source)) == (None, None)


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({}, ("hermes", None)),
        ({"ENABLE_AUTO_TOOL_CHOICE": "true"}, ("hermes", None)),
        ({"ENABLE_AUTO_TOOL_CHOICE": "false", "REASONING_PARSER": "AUTO"}, (None, "qwen3")),
        ({"TOOL_CALL_PARSER": "pythonic", "REASONING_PARSER": "olmo3"}, ("pythonic", "olmo3")),
        ({"TOOL_CALL_PARSER": "jamba"}, (None, None)),  # Its tokens are missing.
        ({"CHAT_TEMPLATE": str(TEMPLATES / "qwen3-coder.jinja")}, ("qwen3_coder", None)),
    ],
)
def test_reasoning_is_opt_in_and_the_operators_settings_win(prepared, model, variables, chosen):
    assert prepared(parsers, MODEL_NAME=model(template("qwen3")), **variables) == chosen


@pytest.mark.parametrize(
    ("reasoning", "chosen"), [("auto", ("hf", "hf")), ("qwen3", ("hermes", "qwen3"))]
)
def test_a_declared_format_goes_first_where_it_can_be_used(prepared, model, reasoning, chosen):
    folder = model(template("qwen3"), response_template=DECLARED)
    assert prepared(parsers, MODEL_NAME=folder, REASONING_PARSER=reasoning) == chosen


def test_formats_that_vllm_writes_in_code_need_no_template(prepared, model_with):
    folder = model_with(model_type="gpt_oss")
    assert prepared(parsers, MODEL_NAME=folder) == ("openai", None)
    write_tekken(Path(folder), VOCABULARY)
    config = Path(folder, "config.json")
    config.write_text(config.read_text().replace("gpt_oss", "llama"))
    assert prepared(parsers, MODEL_NAME=folder, TOKENIZER_MODE="mistral") == ("mistral", None)


def test_check_shows_what_was_chosen_and_why(check, model):
    report = check(MODEL_NAME=model(template("qwen3")), REASONING_PARSER="auto")
    assert report["engine"]["reasoning_parser"] == "auto"
    assert report["parsers"]["reasoning_parser"]["name"] == "qwen3"
    shown = "\n".join(_lines(report))
    assert "tool_call_parser = hermes, since it reads back a call" in shown
    assert shown.endswith("No problems found.")


def test_check_says_that_a_template_has_no_place_for_tools(check):
    assert "no place for tools" in check()["parsers"]["tool_call_parser"]["why"]
    assert any("no place for tools" in one for one in check(TOOL_CALL_PARSER="hermes")["warnings"])


def test_the_answer_is_cached_until_the_template_changes(prepared, model, cache, monkeypatch):
    folder = model(template("qwen3"))
    assert prepared(parsers, MODEL_NAME=folder) == ("hermes", None)
    monkeypatch.setattr(cache, "detect", lambda *_: os._exit(1))
    assert prepared(parsers, MODEL_NAME=folder) == ("hermes", None)
    write_tokenizer(Path(folder), template("qwen3") + " ")
    assert prepared(parsers, MODEL_NAME=folder) == (None, None)


def test_a_cache_that_is_broken_or_cannot_be_written_does_no_harm(prepared, model, tmp_path):
    folder = model(template("qwen3"))
    prepared(parsers, MODEL_NAME=folder)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text('{"tool": ')
    assert prepared(parsers, MODEL_NAME=folder) == ("hermes", None)
    file.unlink()
    file.mkdir()
    assert prepared(parsers, MODEL_NAME=folder) == ("hermes", None)


@pytest.mark.parametrize(
    "source",
    ["{{ one two }}", "{{ raise_exception('No.') }}", "{{ messages }}{{ tools }}", ""],
    ids=["broken", "raising", "no calls", "empty"],
)
def test_an_odd_template_does_not_stop_the_start(prepared, model, source):
    assert prepared(parsers, MODEL_NAME=model(source), REASONING_PARSER="auto") == (None, None)


def test_a_search_that_never_ends_is_given_up_with_a_warning(check, model, cache, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_SECONDS", 0.1)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    report = check(MODEL_NAME=model(endless))
    assert report["errors"] == []
    assert any("could not be worked out" in warning for warning in report["warnings"])


def test_the_engine_reuses_the_tokenizer_that_the_search_loaded(prepared, model):
    def loads_again(args):
        from vllm import AsyncEngineArgs
        from vllm.tokenizers import registry

        config = AsyncEngineArgs.from_cli_args(args).create_engine_config().model_config
        before = registry.cached_get_tokenizer.cache_info().misses
        registry.cached_tokenizer_from_config(config)
        return registry.cached_get_tokenizer.cache_info().misses - before

    assert prepared(loads_again, MODEL_NAME=model(template("qwen3"))) == 0


def test_the_search_leaves_no_thread_and_no_parser_in_the_process_that_forks(prepared, model):
    def look(args):
        loaded = "vllm.tool_parsers.seed_oss_engine_tool_parser" in sys.modules
        return args.tool_call_parser, psutil.Process().num_threads(), loaded

    assert prepared(look, MODEL_NAME=model(template("seed-oss"))) == ("seed_oss", 1, False)
