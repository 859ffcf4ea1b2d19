import asyncio
import types
import typing

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from podllm import InvalidRequest
from podllm.config import Settings
from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.formats.native.request import read_native
from podllm.jobs.formats.openai.request import convert_native, read_openai
from podllm.jobs.limits import check_request
from podllm.jobs.sampling import SAMPLING_NAMES, Sampling
from podllm.jobs.shape import JobShape
from tests.support.fake_engine import FACTS
from tests.support.generated import json_values
from tests.support.jobs import FRANCE, joined

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

inner_keys = st.sampled_from(["json", "regex", "choice", "type", "role", "content", "7", "schema"])
values = json_values(inner_keys)
parameters = st.dictionaries(st.sampled_from(sorted(SAMPLING_NAMES)), values, max_size=2)
own_fields = st.dictionaries(st.sampled_from(sorted(NativeInput.model_fields)), values, max_size=1)
starts = st.sampled_from([{"prompt": "a"}, {"messages": FRANCE}])
near_jobs = st.builds(
    lambda start, inner, outer, own: {**start, "sampling_params": inner, **outer, **own},
    starts,
    parameters,
    st.just({}) | parameters,
    st.just({}) | own_fields,
)


def is_exactly(value, annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType:
        return any(is_exactly(value, member) for member in arguments)
    if origin is list:
        return type(value) is list and all(is_exactly(item, arguments[0]) for item in value)
    if origin is dict:
        return type(value) is dict and all(
            is_exactly(key, arguments[0]) and is_exactly(item, arguments[1])
            for key, item in value.items()
        )
    return annotation is typing.Any or type(value) is annotation


@settings(seeded, max_examples=1500)
@given(near_jobs)
def test_a_job_gives_exact_types_or_a_refusal_that_names_a_field(job):
    try:
        check_request(request := read_native(job, Settings(), FACTS), Settings(), FACTS)
    except InvalidRequest as error:
        refusal = error
    else:
        for name, field in Sampling.model_fields.items():
            assert is_exactly(getattr(request.sampling, name), field.annotation), name
        return
    assert refusal.param is not None
    assert refusal.param.split(".")[0] in refusal.message


@settings(seeded, max_examples=500)
@given(near_jobs, st.sampled_from([None, *FACTS.routes]))
def test_an_openai_job_gives_a_call_or_a_refusal_that_names_a_field(fields, route):
    job = {"openai_route": route, "openai_input": fields} if route else fields
    assert JobShape.of(job, Settings()).names_route == bool(route)
    try:
        request = (read_openai if route else convert_native)(job, Settings(), FACTS)
        check_request(request, Settings(), FACTS)
        outcome = request.route
    except InvalidRequest as error:
        outcome = error.param
    assert outcome


@settings(seeded, max_examples=300)
@given(json_values(st.sampled_from(["prompt", "messages", "route", "body", "stream", "x"])))
def test_any_json_value_is_answered_or_refused(make_worker, job):
    try:
        outcome = asyncio.run(make_worker(default_max_tokens=2).run(job))
    except InvalidRequest as error:
        outcome = error.param
    assert outcome


@settings(seeded, max_examples=150)
@given(
    job=st.fixed_dictionaries(
        {
            "prompt": st.lists(st.sampled_from(["a", "b c", ""]), min_size=2, max_size=4)
            | st.just("a"),
            "max_tokens": st.integers(1, 80),
            "n": st.integers(1, 3),
        },
        optional={
            "logprobs": st.integers(0, 2),
            "prompt_logprobs": st.just(0),
            "temperature": st.just(0),
            "min_batch_size": st.integers(1, 5),
            "max_batch_size": st.integers(5, 20),
            "batch_size_growth_factor": st.floats(1, 4),
        },
    ),
    lag=st.integers(0, 30),
)
def test_streamed_chunks_join_to_the_unstreamed_answer(make_worker, job, lag):
    async def both():
        worker, streamed = make_worker(), []
        async for chunk in worker.reply(job | {"stream": True}).chunks:
            streamed.append(chunk)
            for _ in range(lag):  # Turns of the loop in which the engine runs ahead.
                await asyncio.sleep(0)
        return streamed, await worker.run(job)

    streamed, whole = asyncio.run(both())
    assert streamed[-1]["usage"] == whole[0]["usage"]
    for one, other in zip(joined(streamed), joined(whole), strict=True):
        assert "".join(one.pop("tokens")) == "".join(other.pop("tokens")) == one["text"]
        assert one == other
