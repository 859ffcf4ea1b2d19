"""A worker on the fake engine, which here also has Anthropic's route and a rate limit."""

import json
from contextlib import aclosing

import podllm
from podllm.jobs import routes, sse
from tests.support import fake_engine, fake_podllm

COMMAND = ("-m", "tests.gateway.fake_worker")


class Engine(fake_engine.FakeEngine):
    def __init__(self):
        super().__init__()
        self.model.routes[routes.MESSAGES] = self.model.routes[routes.CHAT]

    async def _route(self, route, body):
        is_messages = route == routes.MESSAGES
        pieces = self._messages(body) if is_messages else super()._route(route, body)
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece

    async def _messages(self, body):
        def event(kind, **fields):
            return sse.encode({"type": kind, **fields}, named=True).encode()

        usage = {"input_tokens": 1, "output_tokens": body["max_tokens"]}
        message = {"id": "fake", "type": "message", "role": "assistant", "usage": usage}
        steps = self._steps(body["messages"][-1]["content"].split(), body["max_tokens"])
        async with aclosing(steps):
            if not body.get("stream"):
                block = {"type": "text", "text": "".join([text async for _, text in steps])}
                yield json.dumps(message | {"content": [block]}).encode()
                return
            yield event("message_start", message=message | {"content": []})
            yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
            async for _, text in steps:
                delta = {"type": "text_delta", "text": text}
                yield event("content_block_delta", index=0, delta=delta)
        yield event("content_block_stop", index=0)
        yield event("message_delta", delta={"stop_reason": "max_tokens"}, usage=usage)
        yield event("message_stop")


async def limit_rate(job, call_next):
    if any("greedy" in part.text for prompt in job.prompts for part in prompt.texts):
        raise podllm.RateLimited("This team has used its share.", retry_after=7)
    async for chunk in call_next(job):
        yield chunk


if __name__ == "__main__":
    fake_podllm.FakeEngine = Engine
    fake_podllm.install()
    podllm.run(wrap=limit_rate)
