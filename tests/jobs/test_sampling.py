import json

import pytest

from podllm import InvalidRequest
from podllm.jobs.sampling import read_sampling

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"max_tokens": "5", "temperature": "0.7"}, {"max_tokens": 5, "temperature": 0.7}),
        ({"max_tokens": 5.0, "temperature": 0}, {"max_tokens": 5, "temperature": 0.0}),
        ({"max_tokens": " 1e2 "}, {"max_tokens": 100}),
        ({"ignore_eos": "True", "detokenize": 0}, {"ignore_eos": True, "detokenize": False}),
        ({"stop": "6"}, {"stop": ["6"]}),
        ({"stop": ["", "a"]}, {"stop": ["a"]}),
        ({"logit_bias": {"7": "-5"}}, {"logit_bias": {7: -5.0}}),
        ({"top_p": None, "stop": None, "seed": None}, {}),
        ({"max_new_tokens": 5, "max_completion_tokens": "5"}, {"max_tokens": 5}),
        ({"do_sample": False, "temperature": 0.9}, {"temperature": 0.0}),
        ({"do_sample": True}, {}),
        ({"sample_num": 2}, {"n": 2}),
        ({"num_output_sequences": 2, "num_return_sequences": 2}, {"n": 2}),
        ({"stop_str": "###", "random_seed": 0}, {"stop": ["###"], "seed": 0}),
        ({"eos_token_id": 2, "additional_stop_token_ids": [9]}, {"stop_token_ids": [2, 9]}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"early_stopping": False}, {"early_stopping": False}),
        ({"response_format": {"type": "text"}}, {}),
    ],
)
def test_what_has_one_meaning_is_cast_to_exact_types(given, meant):
    read = read_sampling(given).model_dump(exclude_unset=True)
    assert repr(sorted(read.items())) == repr(sorted(meant.items()))


@pytest.mark.parametrize(
    ("given", "constraint"),
    [
        ({"guided_json": SCHEMA}, {"json": SCHEMA}),
        ({"guided_json": json.dumps(SCHEMA)}, {"json": SCHEMA}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
            {"json": SCHEMA},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"json": SCHEMA},
        ),
    ],
)
def test_every_spelling_of_structured_output_gives_one_constraint(given, constraint):
    assert read_sampling(given).structured_outputs == constraint


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"max_tokens": 10.5}, ["max_tokens", "whole number", "10.5"]),
        ({"max_new_tokens": True}, ["max_new_tokens", "true"]),
        ({"max_tokens": 0}, ["max_tokens", "at least 1"]),
        ({"max_tokens": "1_0"}, ["max_tokens"]),
        ({"temperature": float("nan")}, ["temperature", "NaN"]),
        ({"temperature": "warm"}, ["temperature", '"warm"']),
        ({"temperature": 10**400}, ["temperature"]),
        ({"top_p": 0}, ["top_p", "above 0"]),
        ({"seed": 2**63}, ["seed", "64 bits"]),
        ({"ignore_eos": "perhaps"}, ["ignore_eos"]),
        ({"logit_bias": {"the": 1}}, ["logit_bias"]),
        ({"stop": ["x"] * 65}, ["stop", "64"]),
        ({"temprature": 0}, ["temprature", "nearest known name is temperature"]),
        ({"max_tokens": 5, "max_new_tokens": 6}, ["max_tokens and max_new_tokens", "5 and 6"]),
        ({"min_tokens": 6, "max_tokens": 5}, ["min_tokens"]),
        ({"n": 3, "best_of": 2}, ["best_of"]),
        ({"logprobs": 2, "top_logprobs": 3}, ["top_logprobs"]),
        ({"logprobs": False, "top_logprobs": 3}, ["top_logprobs"]),
        ({"stop": "a", "detokenize": False}, ["stop", "detokenize"]),
        ({"length_penalty": 2}, ["length_penalty", "use_beam_search"]),
        ({"use_beam_search": True, "stop": "a", "seed": 1}, ["seed, stop", "beam search"]),
        ({"use_beam_search": True, "guided_regex": "a"}, ["guided_regex", "beam search"]),
        ({"guided_regex": "a", "guided_choice": ["b"]}, ["guided_regex and guided_choice"]),
        ({"guided_choice": []}, ["guided_choice"]),
        ({"guided_json": "{oops"}, ["guided_json"]),
        ({"structured_outputs": {"regexp": "a"}}, ["regexp", "regex"]),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, ["one constraint"]),
        ({"structured_outputs": {"json": {}, "disable_any_whitespace": True}}, ["per job"]),
        ({"response_format": {"type": "yaml"}}, ["response_format", "yaml"]),
        ({"response_format": {"type": "json_schema"}}, ["schema"]),
    ],
)
def test_the_rest_is_refused_by_name(given, words):
    with pytest.raises(InvalidRequest) as caught:
        read_sampling(given)
    assert caught.value.param
    for word in words:
        assert word in caught.value.message


def test_a_beam_search_accepts_what_it_cannot_apply_at_its_neutral_value():
    neutral = {"temperature": 0, "top_p": 1, "top_k": -1, "stop": [], "presence_penalty": 0}
    assert read_sampling({"use_beam_search": True, **neutral}).use_beam_search
