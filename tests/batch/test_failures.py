"""The tally of what went wrong, and the trial of a run's first rows."""

import pytest

from podllm.batch.failures import Tally, Trial
from podllm.batch.progress import SavedRows
from podllm.batch.results import Result
from podllm.errors import InvalidRequest


def answered(index, text="a", reason="stop"):
    return Result(index, {"output": [text], "finish_reason": [reason]}, False)


def failed(index, message="Too long.", **traits):
    return Result(index, {"error": {"message": message}}, True, **traits)


def judge(results, rows=1000, saved=None, keep_going=False):
    """Return the indexes that are saved."""
    trial, kept = Trial(saved or SavedRows(), rows, keep_going=keep_going), []
    for result in results:
        kept += trial.admit([result])
        trial.check(lambda: "")
    return sorted(result.index for result in kept)


def test_causes_that_differ_only_in_their_particulars_are_one():
    tally = Tally()
    for index in range(5):
        tally.add(failed(index, f'a.jsonl, line {index}: it ends with "{"x" * index}\\"y".'))
    tally.add(failed(5, "Something else."))
    assert tally.commonest_causes() == [
        '5 failed like this: a.jsonl, line 0: it ends with "\\"y".',
        "1 failed like this: Something else.",
    ]


def test_cut_off_and_empty_answers_are_counted_in_both_forms_of_result():
    tally = Tally()
    choices = [{"message": {"content": ""}, "finish_reason": "length"}]
    tally.add(Result(0, {"response": {"body": {"choices": choices}}}, False))
    for text, reason in [("a", "length"), (" \n", "stop"), ("", "tool_calls"), ("a", "stop")]:
        tally.add(answered(0, text, reason))
    for body in ({"stop_reason": "max_tokens"}, {"status": "incomplete"}, {"status": "completed"}):
        tally.add(Result(0, {"response": {"body": body}}, False))
    assert tally.counts == {"failed": 0, "cut off": 4, "empty": 2}


def test_nine_in_ten_of_the_first_rows_of_a_run_stop_it():
    results = [*map(answered, range(300, 310)), *map(failed, range(310, 400))]
    assert judge(results[:-1], saved=SavedRows(300)) == [*range(300, 310)]
    with pytest.raises(InvalidRequest, match=r"90 failed like this: Too long"):
        judge(results, saved=SavedRows(300))
    assert len(judge(results, saved=SavedRows(300), keep_going=True)) == 100


@pytest.mark.parametrize(
    "results",
    [
        [*map(failed, range(89)), *map(answered, range(89, 100))],
        [*map(failed, range(100, 500)), *map(answered, range(100))],
        [failed(index, "ab"[index % 2]) for index in range(100)],
        [failed(index, was_sent=False) for index in range(100)],
    ],
    ids=["fewer", "later rows that come back first", "two causes", "rows that were never sent"],
)
def test_other_failures_are_all_saved(results):
    assert judge(results) == [*range(len(results))]


def test_a_short_batch_is_finished():
    assert len(judge(map(failed, range(150)), rows=150)) == 150
