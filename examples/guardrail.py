"""A handler.py with logic of its own: it refuses some jobs, and adds a system prompt to chats."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import podllm

Job = dict[str, Any]

SYSTEM_PROMPT = {"role": "system", "content": "You are a concise assistant."}


async def guard(job: Job, call_next: Callable[[Job], AsyncIterator[Any]]) -> AsyncIterator[Any]:
    job_input = job.get("input")
    if "password" in str(job_input).lower():
        raise podllm.InvalidRequest("That is not allowed here.")

    # An OpenAI job keeps its messages one level down. Malformed jobs are left for podllm to refuse.
    match job_input:
        case {"messages": [{"role": "user"}, *_] as messages} | {
            "openai_route": "/v1/chat/completions",
            "openai_input": {"messages": [{"role": "user"}, *_] as messages},
        }:
            messages.insert(0, SYSTEM_PROMPT)

    async for chunk in call_next(job):
        yield chunk


if __name__ == "__main__":
    podllm.run(wrap=guard)
