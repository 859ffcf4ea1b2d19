import logging

import pytest

from podllm.jobs import handler

JOBS = [
    {"prompt": "My private words", "max_tokens": 3},
    {"prompt": "My private words", "max_tokens": 3, "stream": True},
    {"openai_input": {"messages": [{"role": "user", "content": "My private words"}]}},
]


@pytest.fixture
def log(caplog, monkeypatch):
    """Listen at the logger itself, since podllm's do not propagate once logging is set up."""
    monkeypatch.setattr(handler.logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, handler.logger.name)
    return caplog


@pytest.mark.parametrize("job", JOBS)
async def test_prompts_and_answers_are_logged_at_info_only_when_asked(make_worker, log, job):
    await make_worker().run(job)
    assert log.text == ""
    await make_worker(enable_log_requests=True).run(job)
    assert "My private words" in log.messages[0]
    assert " 2'" in "".join(log.messages) or " 2 3" in log.messages[-1]


async def test_a_long_input_is_cut_in_the_log(make_worker, log):
    await make_worker(enable_log_requests=True).run({"prompt": "a" * 20_000, "max_tokens": 1})
    assert len(log.messages[0]) == len("Job job input: ") + 10_000
