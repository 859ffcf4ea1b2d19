"""The rules that the client and the batch share with the worker."""

import copy

import pytest

from podllm import InvalidRequest
from podllm.jobs import routes
from podllm.jobs.formats.openai.parameters import to_route_fields
from podllm.jobs.prompts import with_system
from tests.support.jobs import FRANCE


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("prompt", "default", "expected"),
    [
        (FRANCE[0]["content"], True, [system("A"), *FRANCE]),
        (FRANCE, False, [system("A"), *FRANCE]),
        ([system("B"), *FRANCE], True, [system("B"), *FRANCE]),
        ([*FRANCE, system("B")], True, [*FRANCE, system("B")]),
        ([system("B"), *FRANCE], False, [system("A\n\nB"), *FRANCE]),
    ],
)
def test_a_system_prompt_is_added_to_a_copy_and_a_default_yields(prompt, default, expected):
    given = copy.deepcopy(prompt)
    assert with_system(given, "A", default=default) == expected
    assert given == prompt


def test_token_ids_take_no_system_prompt():
    with pytest.raises(InvalidRequest, match="token ids"):
        with_system([1, 2], "A", default=True)


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        (routes.COMPLETIONS, {"max_tokens": 8, "stop": "a", "logprobs": 2}),
        (routes.CHAT, {"max_tokens": 8, "stop": "a", "logprobs": True, "top_logprobs": 2}),
        (routes.RESPONSES, {"max_output_tokens": 8, "stop": "a", "top_logprobs": 2}),
        (routes.MESSAGES, {"max_tokens": 8, "stop_sequences": "a", "logprobs": 2}),
    ],
)
def test_native_parameters_get_the_routes_names(route, expected):
    assert to_route_fields({"max_tokens": 8, "stop": "a", "logprobs": 2}, route) == expected
