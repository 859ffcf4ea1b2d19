"""Wraps that tests give to a worker in another process."""

import runpy

from tests.support.process import ROOT

guard = runpy.run_path(str(ROOT / "examples/guardrail.py"))["guard"]


def guard_if_asked(job, call_next):
    job.cache_salt = job.headers.get("X-Tenant")
    return guard(job, call_next) if "X-Team" in job.headers else call_next(job)


async def shout_if_asked(job, call_next):
    asked = any("SHOUT" in part.text for prompt in job.prompts for part in prompt.texts)
    async for chunk in call_next(job):
        for part in job.texts_in(chunk) if asked else ():
            part.text = f"{part.text.upper()}!"
        yield chunk
