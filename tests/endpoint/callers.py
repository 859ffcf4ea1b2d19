"""Callers of a `podllm serve` process."""

import asyncio
import json

import aiohttp
import httpx

CLIENTS, JOBS_EACH = 200, 10


def job(prompt, tokens=3, **fields):
    return {"input": {"prompt": prompt, "max_tokens": tokens, **fields}}


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def connect(server):
    port = server.wait_for(r"Listening on http://\S+:(\d+)")[1]
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)


async def send_crowd(url, make_case):
    """Have all clients call at once, in three ways, and check every answer.

    `make_case(client, tokens)` gives a request's further fields and the text that it must get.
    """

    async def client(number):
        async with aiohttp.ClientSession(url) as http:
            for turn in range(number, number + JOBS_EACH):
                ask, tokens = (_by_runsync, _by_polling, _by_sse)[turn % 3], 1 + turn % 11
                fields, expected = make_case(number, tokens)
                assert await ask(http, {"prompt": "Hi", "max_tokens": tokens, **fields}) == expected

    async def count_completed():
        async with aiohttp.request("GET", f"{url}/health") as response:
            return (await response.json())["jobs"]["completed"]

    before = await count_completed()
    await asyncio.gather(*map(client, range(CLIENTS)))
    assert await count_completed() - before == CLIENTS * JOBS_EACH


async def _by_runsync(http, fields):
    async with http.post("/runsync", json={"input": fields}) as response:
        return text_of((await response.json())["output"])


async def _by_polling(http, fields):
    async with http.post("/run", json={"input": {**fields, "stream": True}}) as response:
        path = f"/stream/{(await response.json())['id']}"
    chunks = []
    while True:
        async with http.get(path) as response:
            news = await response.json()
        chunks += [item["output"] for item in news["stream"]]
        if news["status"] not in ("IN_QUEUE", "IN_PROGRESS") and not news["stream"]:
            assert news["status"] == "COMPLETED"
            return text_of(chunks)


async def _by_sse(http, fields):
    async with http.post("/v1/completions", json={**fields, "stream": True}) as response:
        *events, done = (await response.text()).strip().split("\n\n")
    assert done == "data: [DONE]"
    return text_of(json.loads(event.removeprefix("data:")) for event in events)
