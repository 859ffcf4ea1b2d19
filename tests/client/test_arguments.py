from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

from podllm import Generator, InvalidRequest, StartupError, generate
from podllm.client.arguments import GeneratorRequest, engine_options


@pytest.fixture
def remote(fake_server):
    with Generator.connect(fake_server.url) as remote:
        yield remote


def test_other_libraries_names_become_the_settings():
    given = {"model": None, "llm": "m", "tensor_parallel": 2, "load_dtype": "half", "seed": 0}
    wanted = {"model_name": "m", "tensor_parallel_size": 2, "dtype": "half", "seed": 0}
    assert engine_options(given) == wanted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Name a model"),
        ({"model": "a", "model_path": "b"}, 'model and model_path.*"a" and "b"'),
        ({"model": "a", "load_balancer": True}, "load_balancer"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, words):
    with pytest.raises(StartupError, match=words):
        Generator(**options)


@pytest.mark.parametrize(
    ("method", "prompt", "options", "words"),
    [
        ("generate", "a", {"temprature": 1, "on_error": "return"}, "temperature"),
        ("generate", "a", {"max_tokens": 10.5, "on_error": "return"}, "max_tokens"),
        ("generate", "a", {"top_p": float("nan")}, "top_p"),
        ("generate", "a", {"n": 2, "sampling_params": {"n": 3}}, "twice"),
        ("generate", "a", {"on_error": "ignore"}, "on_error"),
        ("generate", "a", {"stream": True}, "is a method"),
        ("generate", "a", {"apply_chat_template": "maybe", "on_error": "return"}, "true or false"),
        ("generate", None, {}, "prompt must be"),
        ("generate", {"a", "b"}, {}, "prompt must be"),
        ("generate", [["a", "b"]], {}, "one prompt"),
        ("generate", [[{"role": "user", "content": "Hi"}]], {}, "prompt"),
        ("generate", pd.DataFrame({"title": ["a"]}), {}, r'DataFrame.*table\["title"\]'),
        ("generate", ["a", "b"], {"sampling_params": [{}]}, "one per prompt, 2 here, got 1"),
        ("generate", "a", {"sampling_params": object()}, "must be a dict, a dataclass"),
        ("generate", "a", {"schema": {"label": "spam"}}, "must be a JSON schema"),
        ("generate", "a", {"schema": {"type": "string"}, "guided_regex": "a"}, "two constraints"),
        ("generate", "a", {"tools": [{}]}, "Use chat"),
        ("generate", "a", {"tool_choice": "required"}, "needs tools"),
        ("generate", "a", {"timeout": 0}, "timeout must be"),
        ("generate", [1, 2], {"system": "Hi"}, "not token ids"),
        ("stream", "a", {"schema": {"type": "string"}}, "takes no schema"),
        ("chat", "Hi", {}, "messages must be"),
        ("stream", "a", {"num_return_sequences": 2}, "n must be 1"),
        ("stream", ["a", "b"], {}, "one prompt"),
    ],
)
def test_a_bad_call_names_its_cause(remote, method, prompt, options, words):
    with pytest.raises(InvalidRequest, match=words):
        getattr(remote, method)(prompt, **options)


@pytest.mark.parametrize("options", [{"n": 2}, {"temperature": "hot"}, {"on_error": "return"}])
def test_the_function_refuses_a_bad_call_before_it_loads_the_model(options):
    with pytest.raises(InvalidRequest) as raised:
        generate(["a"], "/no/such/model", **options)
    assert {raised.value.param} == options.keys()


def rows(prompts, field="prompt", **options):
    return GeneratorRequest.read(field, prompts, options).rows


@pytest.mark.parametrize("kind", [pd.Series, np.array, pd.Index])
def test_a_column_of_texts_is_a_list_of_prompts(kind):
    assert rows(kind(["a", "b"])) == [{"prompt": "a"}, {"prompt": "b"}]


def test_system_is_the_first_turn_of_a_prompt_that_has_none():
    system, user = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}
    own = [{"role": "system", "content": "Mine"}, user]
    assert rows("Hi", system="Be brief") == [{"messages": [system, user]}]
    sent = rows([[user], own], "messages", system="Be brief")
    assert sent == [{"messages": [system, user]}, {"messages": own}]


@dataclass
class FlexRagLike:
    do_sample: bool = False
    sample_num: int = 1
    temperature: float = 1.0
    max_new_tokens: int = 512
    eos_token_id: int | None = None
    stop_str: list[str] = field(default_factory=list)


def asked(**options):
    (sampling,) = GeneratorRequest.read("prompt", "a", options).samplings
    return sampling.asked()


@pytest.mark.parametrize("name", ["sampling_params", "generation_config"])
def test_a_configuration_object_gives_way_to_keywords(name):
    assert asked(**{name: FlexRagLike()}) == {"max_tokens": 512, "temperature": 0}
    changed = asked(**{name: FlexRagLike()}, max_tokens=3, temperature=0.5)
    assert changed == {"max_tokens": 3, "temperature": 0.5}


@pytest.mark.slow
def test_transformers_configuration_means_what_it_means_there():
    from transformers import GenerationConfig

    greedy = GenerationConfig(max_new_tokens=8, pad_token_id=0, stop_strings=["."])
    assert asked(sampling_params=greedy) == {"max_tokens": 8, "temperature": 0, "stop": ["."]}
    sampled = GenerationConfig(do_sample=True, top_p=0.5, num_return_sequences=2)
    assert asked(sampling_params=sampled) == {"top_p": 0.5, "n": 2}
    assert asked(sampling_params=GenerationConfig(num_beams=3))["best_of"] == 3
    with pytest.raises(InvalidRequest, match="no_repeat_ngram_size"):
        asked(sampling_params=GenerationConfig(no_repeat_ngram_size=2))


def test_with_system_a_missing_cell_still_fails_alone(remote):
    column = pd.Series(["a", None], dtype="string")
    good, bad = remote.generate(column, system="Be brief", max_tokens=1, on_error="return")
    assert (good[0].finish_reason, bad[0].finish_reason) == ("length", "error")
