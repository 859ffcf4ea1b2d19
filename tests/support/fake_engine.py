"""An engine that counts, for quick tests of podllm's own logic.

Every answer is " 0 1 2 ...", a token per number, and a prompt has a token per word. Words in the
prompt steer it: `slow` takes 20 ms a token, `stall` waits for ever after the first token, `fail`
raises a server error after it, `die` breaks the engine, and `wide` makes each token 10 kB. With
`json` an unstreamed answer is `{"words": COUNT, "last": WORD}`, cut off below four tokens.

With `FAKE_POOLING` set it also embeds a text, as its counts of words and characters, and scores a
document by the words that it shares with the query. To `/tokenize`, a character is a token. A
recording's text is its size, its language and its token limit.
"""

import asyncio
import base64
import json
import os
import struct
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from podllm.errors import InvalidRequest, ServerError
from podllm.jobs import routes, sse
from podllm.jobs.engine_protocol import (
    Conversation,
    Delta,
    ModelInfo,
    Rendered,
    Response,
    current_job,
)
from podllm.jobs.room import Room, StepStats
from podllm.jobs.sampling import CASTS, Sampling

_FIELDS = frozenset({*CASTS, "model", "stream", "stream_options", "echo", "response_format"})
_FIELDS -= {"best_of", "detokenize", "early_stopping", "extra_args"}
_LIKELIEST = [{"token": f" {n}", "token_id": n, "logprob": -1.0 - n} for n in range(20)]

FACTS = ModelInfo(
    names=["fake"],
    adapters=["adapter"],
    context=2048,
    vocabulary=50_000,
    longest_token=20,
    max_logprobs=20,
    max_sequences=64,
    default_temperature=1.0,
    output_cap=None,
    steps_may_merge=False,
    routes={
        "/v1/models": frozenset(),
        routes.COMPLETIONS: _FIELDS | {"prompt"},
        routes.CHAT: _FIELDS
        | {"messages", "tools", "top_logprobs", "chat_template_kwargs"}
        | {"tool_choice", "return_token_ids"},
    },
)
POOLING = replace(
    FACTS,
    routes={
        **FACTS.routes,
        "/v1/embeddings": frozenset({"model", "input", "encoding_format", "dimensions"}),
        "/v1/rerank": frozenset({"model", "query", "documents"}),
        "/v1/audio/transcriptions": frozenset(
            {"model", "file", "language", "max_completion_tokens"}
        ),
        "/tokenize": frozenset({"model", "prompt"}),
        "/detokenize": frozenset({"model", "tokens"}),
    },
)


def counted(tokens):
    """The text of an answer of this length."""
    return "".join(f" {number}" for number in range(tokens))


class FakeEngine:
    def __init__(self, model=None):
        self.model = model or (POOLING if os.environ.get("FAKE_POOLING") else FACTS)
        self.calls = Counter()
        self.asked = []
        """Each `Sampling`, or route body, that reached the engine."""
        self.running = 0
        self.room = Room(self.model.max_sequences)
        self.idle = asyncio.Event()
        self._broken = asyncio.Event()

    async def start(self):
        pass

    async def stop(self):
        pass

    def metrics(self):
        return f"# TYPE fake_requests_running gauge\nfake_requests_running {self.running}\n"

    async def wait_broken(self):
        await self._broken.wait()
        return ServerError("The engine died.")

    async def render(self, prompt, keep_last):
        self.calls["render"] += 1
        if isinstance(prompt, Conversation):
            prompt = " ".join(str(message.get("content")) for message in prompt.messages)
        words = prompt.split() if isinstance(prompt, str) else prompt
        words = words[-keep_last:] if keep_last else words
        return Rendered(range(max(len(words), 1)), words)

    async def validate(self, constraint, text):
        """This engine follows no constraint. The tests on the real one hold answers to theirs."""

    async def generate(self, prompt, sampling, adapter, *, stream):
        self.asked.append(sampling)
        async with aclosing(self._steps(prompt.payload, sampling.max_tokens)) as steps:
            if stream:
                async for step in steps:
                    for sample in range(sampling.n):
                        yield _delta(sample, [step], prompt, sampling)
                return
            made = [step async for step in steps]
        for sample in range(sampling.n):
            delta = _delta(sample, made, prompt, sampling)
            yield _as_json(delta, prompt.payload) if "json" in prompt.payload else delta

    async def _steps(self, words, length):
        self.running += 1
        self.idle.clear()
        try:
            with self.room.holding(1):
                for number in range(length):
                    self.room.on_step(StepStats(self.running))
                    if "die" in words:
                        self._broken.set()
                        raise ServerError("The engine died.")
                    if number and "fail" in words:
                        raise ServerError("The engine failed on this job.")
                    if number and "stall" in words:
                        await asyncio.Event().wait()
                    await asyncio.sleep(0.02 if "slow" in words else 0)
                    yield number, f" {number}".ljust(10_000 if "wide" in words else 0, ".")
        finally:
            self.running -= 1
            if not self.running:
                self.idle.set()

    @asynccontextmanager
    async def call(self, method, route, body):
        self.asked.append(body)
        kind = "text/event-stream" if body.get("stream") else "application/json"
        async with aclosing(self._route(route, body)) as pieces:
            yield Response(200, kind, pieces)

    async def _route(self, route, body):
        if route == "/v1/models":
            models = [{"id": name, "object": "model"} for name in self.model.names]
            if root := self.model.paths.get("model"):
                models[0]["root"] = root
            yield json.dumps({"object": "list", "data": models}).encode()
            return
        if route not in FACTS.routes:
            yield json.dumps(await self._pool(route, body)).encode()
            return
        field = "messages" if route == routes.CHAT else "prompt"
        if not body.get(field):
            raise InvalidRequest(f"{field} is required", field)
        given = Conversation(body[field]) if route == routes.CHAT else body[field]
        prompt = await self.render(given, None)
        length = body.get("max_tokens") or 16
        current_job.get().usage.update(input=len(prompt.token_ids), output=length)
        usage = {"prompt_tokens": len(prompt.token_ids), "completion_tokens": length}
        usage["total_tokens"] = sum(usage.values())
        async with aclosing(self._steps(prompt.payload, length)) as steps:
            if not body.get("stream"):
                text = "".join([text async for _, text in steps])
                yield json.dumps(_openai(route, body, text, True) | {"usage": usage}).encode()
                return
            async for number, text in steps:
                event = _openai(route, body, text, number == length - 1)
                yield sse.encode(event, named=False).encode()
        if (body.get("stream_options") or {}).get("include_usage"):
            yield sse.encode(event | {"choices": [], "usage": usage}, named=False).encode()
        yield sse.DONE.encode()

    async def _pool(self, route, body):
        if route == "/tokenize":
            return {"tokens": list(map(ord, body["prompt"]))}
        if route in routes.AUDIO:
            size = len(base64.b64decode(body["file"].rpartition(",")[2]))
            text = f"{size} {body.get('language')} {body.get('max_completion_tokens')}"
            return {"text": text, "usage": {"type": "duration", "seconds": 1}}
        if route == "/detokenize":
            return {"prompt": "".join(map(chr, body["tokens"]))}
        given = body.get("documents") or body["input"]
        texts = [given] if isinstance(given, str) else given
        if any(len(text.split()) > self.model.context for text in texts):
            raise InvalidRequest("input is too long", "input")
        if body.get("dimensions", 1) > 2:
            raise InvalidRequest("dimensions must be at most 2", "dimensions")
        await asyncio.sleep(0.02 * sum("slow" in text for text in texts))
        usage = {"total_tokens": sum(len(text.split()) for text in texts)}
        if route == "/v1/rerank":
            scores = [len({*text.split()} & {*body["query"].split()}) for text in texts]
            ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
            return {
                "results": [{"index": at, "relevance_score": s} for at, s in ranked],
                "usage": usage,
            }
        size = 4 * body.get("dimensions", 2)
        vectors = [struct.pack("<2f", len(text.split()), len(text))[:size] for text in texts]
        data = [
            {"index": at, "embedding": base64.b64encode(v).decode()} for at, v in enumerate(vectors)
        ]
        return {"data": data, "usage": usage}


def _as_json(delta, words):
    text = json.dumps({"words": len(words), "last": words[-1]})
    if delta.tokens < 4:
        return replace(delta, text=text[:9])
    return replace(delta, text=text, finish_reason="stop")


def _delta(sample, steps, prompt, sampling: Sampling):
    ids = [number for number, _ in steps]
    lists = {"token_ids": ids}
    if sampling.logprobs is not None:
        lists["logprobs"] = [-1 / (sample + 1)] * len(ids)
    if sampling.logprobs:
        lists["top_logprobs"] = [_LIKELIEST[: sampling.logprobs]] * len(ids)
    if sampling.prompt_logprobs is not None and sample == 0 and ids[0] == 0:
        lists["prompt_token_ids"] = list(prompt.token_ids)
        scored = len(prompt.token_ids) - 1
        lists["prompt_logprobs"] = [None] + [-2.0] * scored
        if count := sampling.prompt_logprobs:
            lists["prompt_top_logprobs"] = [None] + [_LIKELIEST[:count]] * scored
    text = "".join(text for _, text in steps) if sampling.detokenize else ""
    reason = "length" if ids[-1] == sampling.max_tokens - 1 else None
    return Delta(sample, text, len(ids), lists, reason)


def _openai(route, body, text, last):
    choice = {"index": 0, "finish_reason": "length" if last else None}
    if route == routes.COMPLETIONS:
        kind, choice["text"] = "text_completion", text
    elif body.get("stream"):
        kind, choice["delta"] = "chat.completion.chunk", {"content": text}
    else:
        kind, choice["message"] = "chat.completion", {"role": "assistant", "content": text}
        if body.get("tools") and body.get("tool_choice") == "required":
            function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
            calls = [{"id": "call", "type": "function", "function": function}]
            choice["message"] |= {"content": None, "tool_calls": calls, "reasoning": text}
            choice["finish_reason"] = "tool_calls"
    return {"id": "fake", "object": kind, "created": 0, "model": body["model"], "choices": [choice]}
