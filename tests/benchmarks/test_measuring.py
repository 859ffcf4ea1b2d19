from urllib.parse import urlsplit

import pytest

from benchmarks.__main__ import read_arguments
from benchmarks.conditions import ROUND_TRIP_S, Conditions
from benchmarks.contenders.engine_facts import require_same_engine
from benchmarks.loads import STREAMED, Answer, Load, Outcome, run_serving_loads
from benchmarks.parts import worker
from benchmarks.queued_worker import queued_worker
from benchmarks.rounds import take_turns
from tests.support.servers import FAKE

TINY = Conditions("any-model", {}, scale=0.01)


def test_contenders_take_turns_and_the_median_counts():
    order, seconds = [], iter([1, 10, 30, 100, 3, 20])

    def contender(name):
        return lambda _: order.append(name) or {"seconds": next(seconds)}

    results = take_turns({"a": contender("a"), "b": contender("b")}, TINY, rounds=3)
    assert "".join(order) == "abbaab"
    assert results == {"a": {"seconds": 3}, "b": {"seconds": 20}}


def test_live_contenders_alternate_and_the_middle_run_counts():
    order, seconds = [], iter([9] * 4 + [1, 8, 4, 2, 2, 4] + [9] * 6)

    def runner(name):
        def run(load):
            order.append(name)
            answers = [Answer(request, request.max_tokens, 0.1) for request in load.requests()]
            return Outcome(answers, next(seconds))

        return run

    figures = run_serving_loads({"a": runner("a"), "b": runner("b")}, scale=0.01)
    assert "".join(order) == "ab" * 8
    assert (figures["short_jobs_per_s a"], figures["short_jobs_per_s b"]) == (4 / 2, 4 / 4)


def test_every_contender_gets_the_same_requests_and_engine_options():
    assert STREAMED.requests() == STREAMED.requests()
    options = {"max_model_len": "512", "enforce_eager": "true", "enable_prefix_caching": "False"}
    conditions = Conditions("m", options, 1)
    flags = " ".join(conditions.flags)
    assert flags.startswith("--model m ")
    assert flags.endswith(" --max-model-len 512 --enforce-eager --no-enable-prefix-caching")
    assert conditions.variables == {
        "MODEL_NAME": "m",
        "MAX_MODEL_LEN": "512",
        "ENFORCE_EAGER": "true",
        "ENABLE_PREFIX_CACHING": "False",
    }


def test_engines_that_differ_stop_the_run():
    facts = {"dtype": "half", "max_num_seqs": "256"}
    require_same_engine(facts, dict(facts))
    with pytest.raises(RuntimeError, match=r"differ in max_num_seqs \(256, 128\)\."):
        require_same_engine(facts, facts | {"max_num_seqs": "128"})


def test_an_answer_that_lacks_tokens_stops_the_run():
    request = Load(jobs=1, tokens=(8, 8)).requests()[0]
    with pytest.raises(RuntimeError, match="8 tokens were asked for, and 7 came"):
        Answer(request, tokens=7, first_token_s=0.1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--rounds 0", "above 0"),
        ("--option dtype", "NAME=VALUE"),
        ("--update-docs --scale 0.1", "only whole runs"),
        ("--parts sweep --contenders baseline", "none of these"),
    ],
)
def test_senseless_choices_are_refused(words, cause, capsys):
    with pytest.raises(SystemExit):
        read_arguments(words.split())
    assert cause in capsys.readouterr().err


def test_a_worker_that_ends_stops_the_run_with_its_log():
    with (
        queued_worker(("-c", "raise SystemExit('no such model')"), TINY) as ended,
        pytest.raises(RuntimeError, match="no such model"),
    ):
        ended.first_result_s()


def test_a_worker_yields_every_figure_of_the_table(tmp_path):
    figures = worker.USUAL.worker((*FAKE, "handler"), ("native",), TINY)
    rows = worker.report({"podllm": figures}, tmp_path).splitlines()[2:]
    assert [row for row in rows if "OpenAI" not in row and row.split(" | ")[4] == "-"] == []
    assert figures["first_token_median_ms native"] >= 1000 * ROUND_TRIP_S


@pytest.mark.engine
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.long
def test_the_baseline_relays_whole_answers_from_a_vllm_server(smol_server, stream):
    relay = f"""
from benchmarks.contenders.baseline import take_jobs
take_jobs({urlsplit(smol_server.url).port}, server_is_running=lambda: True)
"""
    with queued_worker(("-c", relay), TINY) as baseline:
        outcome = baseline.run(Load(jobs=2, tokens=(5, 5), stream=stream), "OpenAI")
    assert outcome.tokens == 10
