"""One start with everything that needs a setting: an adapter, parsers, formats and a wrap."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from podllm import Generator, InvalidRequest
from tests.support.jobs import COUNT, FRANCE, route, run, texts
from tests.support.models import SMOL, fast_dtype
from tests.support.process import ROOT
from tests.support.servers import serve

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def make_adapter(folder):
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": (
            random.normal(0, 0.5, shape).astype(np.float32)
        )
        for layer in range(30)
        for module in config["target_modules"]
        for half, shape in (("A", (8, 576)), ("B", (576, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(
        script=ROOT / "examples/guardrail.py",
        MODEL_NAME=SMOL,
        DTYPE=fast_dtype(),
        MAX_MODEL_LEN=512,
        LORA_MODULES=f"noisy={make_adapter(tmp_path_factory.mktemp('adapter'))}",
        ENABLE_AUTO_TOOL_CHOICE=True,
        TOOL_CALL_PARSER="hermes",
        REASONING_PARSER="olmo3",
        # So that a constraint can make this small model think aloud on cue.
        STRUCTURED_OUTPUTS_CONFIG='{"enable_in_reasoning": true}',
        OUTPUT_FORMAT="openai",
        RAW_OPENAI_OUTPUT=False,
        ALLOWED_ROUTES=f"{CHAT},/v1/completions,/v1/models",
    ) as process:
        yield process


def test_an_adapter_answers_by_name_from_the_very_first_job(server):
    job = {"prompt": COUNT, "temperature": 0, "max_tokens": 5}
    (adapted,) = texts(run(server, job | {"model": "noisy", "use_openai_format": False}))
    (body,) = run(server, job | {"model": "noisy"})
    (plain,) = run(server, job)
    assert plain["choices"][0]["text"] == " 4, 5"
    assert body["choices"][0]["text"] == adapted != " 4, 5"
    assert [model["id"] for model in route(server, "/v1/models")["data"]] == [SMOL, "noisy"]


def whole_and_streamed(server, **body):
    (choice,) = route(server, CHAT, temperature=0, **body)["choices"]
    events = route(server, CHAT, temperature=0, stream=True, **body)
    return choice, [event["choices"][0]["delta"] for event in events]


def test_reasoning_is_set_apart_from_the_answer(server):
    said = "<think>Easy.</think> Paris"
    choice, deltas = whole_and_streamed(server, messages=FRANCE, guided_choice=[said])
    for name, text in (
        ("reasoning", "Easy."),
        ("reasoning_content", "Easy."),
        ("content", " Paris"),
    ):
        assert choice["message"][name] == text
        assert "".join(delta.get(name) or "" for delta in deltas) == text


def test_a_template_with_no_place_for_tools_takes_only_a_forced_call(server):
    messages = [{"role": "user", "content": "Rain?\n</think>\n"}]  # The reasoning is over.
    asked = {"messages": messages, "tools": [WEATHER], "max_tokens": 60}
    with pytest.raises(InvalidRequest, match="chat template does not show tools"):
        route(server, CHAT, **asked)
    named = {"type": "function", "function": {"name": "weather"}}
    choice, deltas = whole_and_streamed(server, tool_choice=named, **asked)
    whole = [call["function"] for call in choice["message"]["tool_calls"]]
    streamed = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    for parts in (whole, streamed):
        assert parts[0]["name"] == "weather"
        assert json.loads("".join(part.get("arguments", "") for part in parts)) == {"city": "Paris"}


def test_native_text_is_raw(server):
    said = "<think>Easy.</think>Paris"
    job = {"messages": FRANCE, "guided_choice": [said], "use_openai_format": False}
    assert texts(run(server, job)) == [said]


def test_a_generators_sample_has_the_reasoning(server):
    with Generator.connect(server.url) as llm:
        ((sample,),) = llm.chat(FRANCE, guided_choice=["<think>Easy.</think> Paris"])
    assert (sample.reasoning, sample.content) == ("Easy.", " Paris")


def test_streams_are_lists_of_events(server):
    chunks = run(server, {"prompt": COUNT, "temperature": 0, "max_tokens": 5, "stream": True})
    assert "".join(event["choices"][0]["text"] for chunk in chunks for event in chunk) == " 4, 5"


def test_a_route_outside_the_allowed_ones_is_refused(server):
    with pytest.raises(InvalidRequest, match="ALLOWED_ROUTES"):
        route(server, "/tokenize", prompt="a")


def test_the_guardrail_example_refuses_and_adds_its_system_prompt(server):
    with pytest.raises(InvalidRequest, match="not allowed"):
        run(server, {"prompt": "My password is"})
    body = route(server, CHAT, messages=FRANCE, max_tokens=1, return_prompt_text=True)
    assert "You are a concise assistant." in body["prompt_text"]
