"""The example clients, behind an edge that cuts calls as RunPod's does."""

import asyncio
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from tests.client.scripted_endpoint import scripted
from tests.e2e.test_example_clients import EXAMPLES, run


@asynccontextmanager
async def edge(behind, status_for):
    """Yield its URL and the paths that were called. `status_for(paths)` may cut the newest call."""
    paths = []

    async def forward(request):
        paths.append(request.path)
        if status := status_for(paths):
            return web.Response(status=status, headers={"Retry-After-Ms": "1"})
        url, body = behind + request.path_qs, await request.read()
        async with aiohttp.request(request.method, url, data=body) as answer:
            return web.Response(body=await answer.read(), content_type=answer.content_type)

    runner = web.ServerRunner(web.Server(forward))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", paths
    finally:
        await runner.cleanup()


async def run_example(name, url):
    program = "sh" if name.endswith(".sh") else sys.executable
    return await asyncio.to_thread(run, program, EXAMPLES / name, ENDPOINT_URL=url)


def cold(paths):
    """A worker is up once a job has been followed, or after four calls have been cut."""
    is_up = len(paths) > 4 or any(path.startswith("/status") for path in paths)
    return 524 if paths[-1].startswith(("/runsync", "/openai")) and not is_up else None


def busy_once(paths):
    return 429 if len(paths) == 2 else None


@pytest.mark.parametrize(
    ("name", "status_for"),
    [("curl.sh", cold), ("openai_client.py", cold), ("stream_client.py", busy_once)],
)
async def test_an_example_gets_its_answer(fake_server, name, status_for):
    async with edge(fake_server.url, status_for) as (url, _):
        done = await run_example(name, url)
    assert done.returncode == 0, done.stderr


async def test_the_openai_example_does_not_repeat_a_chat_that_was_cut(fake_server):
    async with edge(fake_server.url, lambda paths: 524 if paths[1:] else None) as (url, paths):
        await run_example("openai_client.py", url)
    assert paths == ["/openai/v1/models", "/openai/v1/chat/completions"]


@pytest.mark.parametrize(
    ("second", "printed", "code"), [((0, "a"), "ab\n", 0), ((0, "z"), "a", 1), ((2, "c"), "a", 1)]
)
async def test_the_streaming_example_drops_a_repeat_and_splices_nothing(second, printed, code):
    chunks = [{"seq": n, "choices": [{"text": text}]} for n, text in [(0, "a"), second, (1, "b")]]
    async with scripted(lambda _: {"status": "COMPLETED", "chunks": chunks}) as endpoint:
        done = await run_example("stream_client.py", endpoint.url)
    assert (done.stdout, done.returncode) == (printed, code)
