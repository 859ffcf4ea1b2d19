"""The conformance check excuses only the failures that the manual gives."""

import pytest

from builder.check_conformance.__main__ import report

FILE = "tests/entrypoints/openai/chat_completion/test_chat.py"
NOT_FOUND = "requests.exceptions.HTTPError: 404 Client Error: Not Found for url: /invocations"
REFUSED = "openai.BadRequestError: logprob_token_ids needs vLLM's V2 model runner"


@pytest.mark.parametrize(
    ("name", "failure", "excused"),
    [
        ("test_invocations", NOT_FOUND, True),
        ("test_logprob_token_ids_stream[a::b]", REFUSED, True),
        ("test_long_seed", "assert ('greater_than_equal' in 'seed must be' or 'less_than", True),
        ("test_response_format_json_schema", "assert {'result': 1} == {'result': 2}", True),
        ("test_invocations", "requests.exceptions.HTTPError: 500 Server Error", False),
        ("test_invocations", "It did not run.", False),
        ("test_invocations", REFUSED, False),
        ("test_long_seed", "Failed: DID NOT RAISE <class 'openai.BadRequestError'>", False),
        ("test_response_format_json_schema", "json.decoder.JSONDecodeError: Expecting", False),
        ("test_single_chat_session", NOT_FOUND, False),
    ],
)
def test_only_a_tests_documented_failure_is_excused(name, failure, excused, capsys):
    test = f"{FILE}::{name}"
    assert report({test: None}, {test: failure}) is excused
    assert capsys.readouterr().out.startswith("explained" if excused else "UNEXPLAINED")
