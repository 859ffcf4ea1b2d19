import pytest

from podllm import Generator, InvalidRequest, StartupError, generate
from podllm.client.arguments import engine_options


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
        ({"model": "a", "model_path": "b"}, "model='a' and model_path='b'"),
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
