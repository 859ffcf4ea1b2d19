from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from podllm.engine.runtime.mailbox import Mailbox
from podllm.jobs.engine_protocol import JobScope


@dataclass
class Output:
    """What the mailbox uses of vLLM's `RequestOutput`."""

    text: str
    finished: bool = False
    prompt_token_ids: tuple = (1, 2, 3)
    logprobs: list = field(default_factory=list)

    @property
    def outputs(self):
        return [SimpleNamespace(text=self.text, token_ids=list(self.text), logprobs=self.logprobs)]

    def add(self, later, aggregate):
        self.text, self.finished = self.text + later.text, later.finished


def open_mailbox(scope, streams=True, on_end=lambda _: None):
    return Mailbox(SimpleNamespace(request_id="r", aggregate=streams), scope, on_end)


async def test_a_late_reader_still_gets_each_step_by_itself():
    ended, scope = [], JobScope()
    mailbox = open_mailbox(scope, on_end=ended.append)
    for step in Output("a"), Output("bc"), Output("d", finished=True):
        assert not ended
        mailbox.put(step)
    assert [(await mailbox.get()).text for _ in range(3)] == ["a", "bc", "d"]
    assert (ended, scope.usage) == ([mailbox], {"input": 3, "output": 4})


def test_held_steps_arrive_as_one_when_released():
    held = []
    mailbox = open_mailbox(JobScope(hold=held.append))
    mailbox.put(Output("a"))
    mailbox.put(Output("bc", finished=True))
    assert mailbox.get_nowait() is None
    assert [(step.tokens, step.last) for step in held] == [(1, False), (2, True)]
    held[-1].release()
    assert (mailbox.get_nowait(), mailbox.get_nowait()) == (Output("abc", finished=True), None)


def test_a_failure_comes_after_the_steps_that_were_held():
    mailbox = open_mailbox(JobScope(hold=lambda _: None))
    mailbox.put(Output("a"))
    mailbox.put(RuntimeError("The engine died."))
    assert mailbox.get_nowait().text == "a"
    with pytest.raises(RuntimeError, match="died"):
        mailbox.get_nowait()


def test_an_unstreamed_answer_is_counted_once_at_its_end():
    sizes = []
    scope = JobScope(gathered=lambda *counts: sizes.append(counts))
    mailbox = open_mailbox(scope, streams=False)
    mailbox.put(Output("a"))
    mailbox.put(Output("ab", finished=True, logprobs=[{1: 0, 2: 0}, {3: 0}]))
    assert (sizes, scope.usage["output"]) == ([(2, 3)], 2)
