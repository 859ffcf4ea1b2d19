"""One start with LORA_SOURCES: a folder, and an owner on the stand-in hub."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from podllm import InvalidRequest
from tests.support.adapters import make_adapter
from tests.support.hub import Hub, files_of
from tests.support.jobs import COUNT, FRANCE, call, joined, route, run
from tests.support.models import make_fast_model
from tests.support.servers import serve

pytestmark = pytest.mark.engine

KEPT = 3
GREEDY = {"prompt": COUNT, "temperature": 0, "max_tokens": 6}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, scratch, fixed = map(tmp_path_factory.mktemp, ["sources", "t", "fixed"])
    with (
        Hub() as hub,
        serve(
            MODEL_NAME=make_fast_model(tmp_path_factory.mktemp("model"), context=32_768),
            SERVED_MODEL_NAME="base",
            DTYPE="float32",  # In bfloat16, greedy text depends on what else is in the batch.
            LORA_SOURCES=f"{folder},acme",
            LORA_MODULES=f"fixed={make_adapter(fixed, seed=1, head=True)}",
            MAX_LORAS=2,
            MAX_CPU_LORAS=KEPT + 1,
            MAX_LORA_RANK=16,
            MAX_NUM_BATCHED_TOKENS=32,
            MAX_NUM_SEQS=32,
            TMPDIR=scratch,
            **hub.environment,
        ) as process,
    ):
        process.hub, process.folder, process.scratch = hub, folder, scratch
        yield process


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def answer(server, model="base"):
    return joined(run(server, GREEDY | {"model": model}))[0]["text"]


def listed(server):
    return [model["id"] for model in route(server, "/v1/models")["data"]][2:]


@contextmanager
def running(server, model):
    """A job that generates throughout the block."""
    endless = GREEDY | {"max_tokens": 30_000, "ignore_eos": True, "stream": True}
    job = call(server, "/run", {"input": endless | {"model": model}})["id"]

    def goes_on():
        for _ in range(2):  # The first reply may hold only what was made earlier.
            while not (reply := call(server, f"/stream/{job}"))["stream"]:
                assert reply["status"] in ("IN_QUEUE", "IN_PROGRESS"), reply
            assert reply["status"] == "IN_PROGRESS", reply

    try:
        goes_on()
        yield
        goes_on()
    finally:
        call(server, f"/cancel/{job}", {})


def test_an_adapter_in_a_folder_answers_every_shape_of_job(server):
    shutil.copytree(
        make_adapter(server.folder / "team/sql", seed=1, head=True), server.folder / "b"
    )
    expected = answer(server, "fixed")
    assert answer(server, "team/sql") == expected != answer(server)
    body = route(server, "/v1/completions", model="b", **GREEDY)
    assert (body["model"], body["choices"][0]["text"]) == ("b", expected)
    events = route(server, "/v1/completions", model=str(server.folder / "b"), stream=True, **GREEDY)
    assert "".join(event["choices"][0]["text"] for event in events) == expected


def test_jobs_that_arrive_together_fetch_once_and_hold_up_no_other(server, pool, tmp_path):
    hub = server.hub
    files = files_of(make_adapter(tmp_path, seed=1, head=True))
    hub.publish("acme/sql", files | {"tokenizer.json": b"{}"})
    hub.publish("acme/quick", files)
    expected = answer(server, "fixed")
    hub.hold_after = 1000
    given_up = call(server, "/run", {"input": GREEDY | {"model": "acme/sql"}})["id"]
    assert hub.holding.wait(120)
    waiting = [pool.submit(answer, server, "acme/sql") for _ in range(4)]
    call(server, f"/cancel/{given_up}", {})
    assert answer(server) != expected == answer(server, "acme/quick")
    assert not any(job.done() for job in waiting)
    hub.release.set()
    assert [job.result() for job in waiting] == [expected] * 4
    assert sorted(one.name for one in hub.downloads if one.repository == "acme/sql") == sorted(
        files
    )
    assert server.log.count("Loaded the adapter acme/sql") == 1


def test_any_other_name_is_refused_before_a_fetch(server, tmp_path):
    outside = make_adapter(tmp_path / "outside")
    (server.folder / "link").symlink_to(outside)
    server.hub.publish("stranger/sql", files_of(outside))
    asked = len(server.hub.requests)
    for name in ("stranger/sql", "missing", "link", str(outside), f"../..{outside}"):
        for job in (
            GREEDY | {"model": name},
            {"openai_input": {"model": name, "messages": FRANCE}},
        ):
            with pytest.raises(InvalidRequest, match="base, fixed, acme/NAME") as refusal:
                run(server, job)
            assert (refusal.value.param, refusal.value.code) == ("model", 404)
    assert len(server.hub.requests) == asked


def test_the_least_used_leave_memory_and_disk_but_not_one_in_use(server):
    for seed in range(4):
        make_adapter(server.folder / f"n{seed}", seed)
    with running(server, "n0"):
        answers = {name: answer(server, name) for name in ("n1", "n2", "n1", "n3")}
        server.wait_for("Dropped the adapter n2")
        assert sorted(listed(server)) == ["n0", "n1", "n3"]
        assert len(list(server.scratch.glob("podllm-adapter-*"))) == KEPT
    assert len(set(answers.values())) == 3
    # What is loaded needs its source no more, and what is loaded again is read again.
    shutil.rmtree(server.folder / "n3")
    assert answer(server, "n3") == answers["n3"]
    shutil.copytree(server.folder / "n1", server.folder / "n2", dirs_exist_ok=True)
    assert answer(server, "n2") == answers["n1"]


def test_more_adapters_than_there_is_room_for_are_used_at_once(server, pool):
    names = [make_adapter(server.folder / f"m{seed}", seed, head=True).name for seed in range(6)]
    together = list(pool.map(lambda name: answer(server, name), names))
    assert together == [answer(server, name) for name in names]
    assert len(set(together)) == len(names)


def test_a_bad_adapter_fails_its_own_job_alone(server, pool):
    def spoil(half, value):
        return {"change": lambda weights: weights.update({f"{Q_PROJ}.{half}.weight": value})}

    cases = {
        "odd": ({"prefix": "model.language_model"}, "none of its weights fits"),
        "norm": ({"target_modules": ["rotary_emb"]}, "none of its weights fits"),
        "narrow": ({"width": 32}, "is for another model"),
        "dora": ({"use_dora": True}, "DoRA"),
        "large": ({"r": 32}, "greater than MAX_LORA_RANK 16"),
        "lying": ({"r": 32}, "vLLM can load"),
        "nan": (spoil("lora_B", np.full((64, 8), np.nan, "f4")), "holds NaN"),
        "diverged": (spoil("lora_A", np.full((8, 64), 1e30, "f4")), "a weight over"),
        "uneven": (spoil("lora_B", np.ones((64, 4), "f4")), "differ in rank"),
        "half": ({"change": lambda weights: weights.pop(f"{Q_PROJ}.lora_B.weight")}, "incomplete"),
        "empty": ({"change": dict.clear}, "no LoRA weights"),
        "cut": ({}, "vLLM can load"),
    }
    for name, (options, _) in cases.items():
        make_adapter(server.folder / name, **options)
    shutil.copy(server.folder / "cut/adapter_config.json", server.folder / "lying")
    weights = server.folder / "cut/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])

    def refusal(name):
        with pytest.raises(InvalidRequest, match=f"The adapter '{name}'") as caught:
            answer(server, name)
        return caught.value.message

    expected = answer(server, "fixed")
    with running(server, "fixed"):
        for message, (_, words) in zip(pool.map(refusal, cases), cases.values(), strict=True):
            assert words in message
    assert cases.keys().isdisjoint(listed(server))
    assert answer(server, "fixed") == expected
    make_adapter(server.folder / "cut", seed=1, head=True)
    assert answer(server, "cut") == expected


def test_a_missing_repository_is_the_callers_fault(server):
    with pytest.raises(InvalidRequest, match="not found on the hub"):
        answer(server, "acme/missing")


def test_an_adapter_reaches_only_the_jobs_that_name_it(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": COUNT}]}]

    def chat():
        body = route(server, "/v1/chat/completions", messages=parts, temperature=0, max_tokens=6)
        return body["choices"][0]["message"]["content"]

    expected = answer(server), chat()
    make_adapter(server.folder / "text", head=True)
    with running(server, "text"), running(server, "fixed"):  # Both slots are taken.
        assert (answer(server), chat()) == expected


def test_jobs_that_wait_for_an_adapter_keep_no_other_out(server):
    for name in ("first", "later"):
        make_adapter(server.folder / name)
    expected = answer(server, "later")
    with running(server, "first"), running(server, "fixed"):
        job = {"input": GREEDY | {"model": "later"}}
        waiting = [call(server, "/run", job)["id"] for _ in range(31)]  # They would fill the batch.
        assert answer(server) != expected
    assert {joined(result(server, job))[0]["text"] for job in waiting} == {expected}


def result(server, job):
    while (reply := call(server, f"/status-sync/{job}"))["status"] != "COMPLETED":
        assert reply["status"] in ("IN_QUEUE", "IN_PROGRESS"), reply
    return reply["output"]


def test_an_adapter_gets_its_turn_beside_steady_traffic_on_others(server, pool):
    for name in ("steady", "rare"):
        make_adapter(server.folder / name)
    stop, flowing = threading.Event(), threading.Barrier(7)

    def send(model, tokens):
        answer(server, model)
        flowing.wait(120)
        while not stop.is_set():
            run(server, GREEDY | {"model": model, "max_tokens": tokens, "ignore_eos": True})

    # Their lengths differ, so an adapter always has a job running.
    callers = [pool.submit(send, name, n) for name in ("steady", "fixed") for n in (37, 53, 71)]
    try:
        flowing.wait(120)
        assert pool.submit(answer, server, "rare").result(120)
    finally:
        stop.set()
    assert [caller.result() for caller in callers] == [None] * 6


def scores(server, model, prompt):
    job = {"prompt": prompt, "model": model, "max_tokens": 1, "prompt_logprobs": 0}
    return joined(run(server, job))[0]["prompt_logprobs"][1:]


def test_prompts_are_scored_beside_running_jobs_with_their_own_adapter(server, pool):
    prompt = list(range(100, 140))  # It takes two steps.
    models = ["base", "fixed"]
    alone = [scores(server, model, prompt) for model in models]
    assert alone[0] != pytest.approx(alone[1], abs=0.1)
    # A sampled token's logprob does not go through the scoring of prompts.
    forced = {"prompt": prompt[:-1], "max_tokens": 1, "logprobs": 0, "model": "fixed"}
    (last,) = joined(run(server, forced | {"allowed_token_ids": prompt[-1:]}))[0]["logprobs"]
    assert alone[1][-1] == pytest.approx(last, abs=1e-3)

    with running(server, "base"), running(server, "fixed"):
        beside = pool.map(lambda model: scores(server, model, prompt), models)
        for got, expected in zip(beside, alone, strict=True):
            assert got == pytest.approx(expected, abs=1e-3)
        echoed = route(
            server,
            "/v1/completions",
            model="fixed",
            prompt=prompt,
            echo=True,
            logprobs=0,
            max_tokens=0,
        )
        assert echoed["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(
            alone[1], abs=1e-3
        )
        chat = route(
            server, "/v1/chat/completions", messages=FRANCE, prompt_logprobs=1, max_tokens=1
        )
        assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
