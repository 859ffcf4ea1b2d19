import pytest

from podllm import InvalidRequest, ServerError
from podllm.client.job import Job, event_texts
from podllm.client.target import Target
from podllm.client.transport import Transport
from tests.client.scripted_endpoint import failed, scripted

pytestmark = pytest.mark.usefixtures("no_retry_pauses")

CHUNKS = [
    {
        "seq": seq,
        "choices": [{"text": text, "finish_reason": "stop" if text == "d" else None}],
        "usage": {"input": 3, "output": seq + 1},
    }
    for seq, text in enumerate("abcd")
]


def completed(order, output=CHUNKS):
    return {"status": "COMPLETED", "output": output, "chunks": [CHUNKS[seq] for seq in order]}


async def read(endpoint, usage=None):
    pieces = endpoint.connection.stream({"prompt": "x"}, {} if usage is None else usage)
    return [piece async for piece in pieces]


@pytest.mark.parametrize(
    ("order", "pieces"),
    [
        ([0, 1, 2, 3], ["a", "b", "c", "d"]),
        ([0, 0, 1, 2, 2, 3, 3], ["a", "b", "c", "d"]),
        ([0, 2, 3], ["a", "bcd"]),
        ([0, 1, 2], ["a", "b", "c", "d"]),
        ([], ["abcd"]),
    ],
)
async def test_the_text_comes_once_though_chunks_repeat_or_are_lost(order, pieces):
    usage = {}
    async with scripted(lambda _: completed(order)) as endpoint:
        assert await read(endpoint, usage) == pieces
    assert usage == {"input": 3, "output": 4}


async def test_a_loss_that_cannot_be_mended_is_raised():
    async with scripted(lambda _: completed([0, 3], [{"streamed_only": True}])) as endpoint:
        with pytest.raises(ServerError, match="lost"):
            await read(endpoint)


@pytest.mark.parametrize("later", [[0, 1, 2, 3], []])
async def test_a_second_workers_text_is_not_spliced_onto_the_firsts(later):
    fate = completed(later)
    fate["chunks"].insert(0, CHUNKS[0] | {"choices": [{"text": "z", "finish_reason": None}]})
    async with scripted(lambda _: fate) as endpoint:
        with pytest.raises(ServerError, match="started again"):
            await read(endpoint)


async def test_a_server_error_before_the_first_piece_is_retried():
    fates = [failed(ServerError("Died.")), completed([0, 1, 2, 3])]
    async with scripted(lambda _: fates.pop(0)) as endpoint:
        assert await read(endpoint) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("error", [ServerError("Died."), InvalidRequest("No.", "prompt")])
async def test_an_error_after_the_first_piece_is_raised(error):
    async with scripted(
        lambda _: failed(error) | {"chunks": [CHUNKS[0], error.body()]}
    ) as endpoint:
        with pytest.raises(type(error), match=error.message):
            await read(endpoint)
    assert len(endpoint.inputs) == 1


async def test_a_cancelled_job_ends_its_stream_with_an_error():
    async with scripted(lambda _: {"status": "CANCELLED", "chunks": CHUNKS[:1]}) as endpoint:
        with pytest.raises(ServerError, match="cancelled"):
            await read(endpoint)


async def test_closing_the_connection_cancels_a_stream_that_is_being_held():
    async with scripted(lambda _: {"status": "IN_PROGRESS", "chunks": CHUNKS[:1]}) as endpoint:
        pieces = endpoint.connection.stream({"prompt": "x"}, {})
        assert await anext(pieces) == "a"
        await endpoint.connection.close()
        await pieces.aclose()
    assert endpoint.cancelled == ["job-0"]


EVENTS = ["data: 1\n\n", "data: 2\n\n", "data: 3\n\ndata: [DONE]\n\n"]
NUMBERED = [f"id: {number}\n{text}" for number, text in enumerate(EVENTS)]
RESTARTED = "id: 0\ndata: 9\n\n"


async def read_events(chunks, output=NUMBERED, status="COMPLETED"):
    async with scripted(lambda _: {"status": status, "output": output, "chunks": chunks}) as api:
        transport = Transport(Target(api.url))
        try:
            async with Job(transport, b'{"input": {}}') as job:
                texts = [text async for text in event_texts(job)]
        finally:
            await transport.close()
    assert not api.cancelled
    return texts


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 0, 1, 0, 2, 2], [0, 2], [1, 2], [0, 1], []])
async def test_openai_events_come_once_though_chunks_repeat_or_are_lost(order):
    assert await read_events([NUMBERED[number] for number in order]) == EVENTS


async def test_a_stream_ends_at_its_last_event_and_its_job_is_left_to_finish():
    assert await read_events(NUMBERED, None, "IN_PROGRESS") == EVENTS


async def test_chunks_without_numbers_are_read_from_the_result():
    assert await read_events([EVENTS[0], *EVENTS], EVENTS) == EVENTS


@pytest.mark.parametrize("later", [[RESTARTED, *NUMBERED[1:]], []])
async def test_a_job_that_was_started_again_is_not_spliced_onto_its_first_try(later):
    with pytest.raises(ServerError, match="started again"):
        await read_events([NUMBERED[0], *later], [RESTARTED, *NUMBERED[1:]])
