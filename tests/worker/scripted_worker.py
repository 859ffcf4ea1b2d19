"""A worker process whose jobs say what their handler does, so the loop is tested on its own.

A job's input may hold `delivery`, and `steps`: each is a chunk, or `{"do": NAME}`.
"""

import asyncio
import ctypes
import os
import sys
from pathlib import Path

import uvloop

from podllm import worker
from podllm.config import Config
from podllm.errors import InvalidRequest, ServerError, StartupError
from podllm.jobs.room import Room, StepStats
from podllm.jobs.service import Delivery, Reply
from podllm.system.logs import configure_logging

BATCH_SIZE = 64


class ScriptedService:
    def __init__(self, startup_error=None):
        self._startup_error = startup_error
        self._broken = asyncio.Event()
        self.room = Room(int(os.environ.get("SCRIPTED_BATCH_SIZE", BATCH_SIZE)))

    async def start(self):
        pass

    async def stop(self):
        say("Service stopped")

    async def wait_broken(self):
        await self._broken.wait()
        return ServerError("The engine died.")

    def reply(self, job):
        script = job.get("input") if isinstance(job.get("input"), dict) else {}
        if script.get("breaks_the_handler"):
            raise RuntimeError("A bug.")
        delivery = Delivery[script.get("delivery", "WHOLE")]
        chunks = self._chunks(job["id"], script.get("steps"))
        return Reply(chunks, delivery, lambda error: error.body(), {"input": 3, "output": 7})

    async def _chunks(self, job_id, steps):
        if self._startup_error:
            raise self._startup_error
        if steps is None:
            raise InvalidRequest("The job has no steps.", "steps")
        say(f"Began {job_id}")
        try:
            for step in steps:
                if isinstance(step, dict) and "do" in step:
                    if (chunk := await self._do(**step)) is not None:
                        yield chunk
                else:
                    yield step
        finally:
            say(f"Closed {job_id}")

    async def _do(self, do, value=None):
        match do:
            case "hang":
                await asyncio.Event().wait()
            case "wait_for_file":
                while not Path(value).exists():
                    await asyncio.sleep(0.01)
            case "hold_the_interpreter":  # Until a pipe is opened. `PyDLL` keeps the lock.
                os.close(ctypes.PyDLL(None).open(value.encode(), os.O_RDONLY))
            case "break_engine":
                self._broken.set()
            case "break_the_stops":
                worker.protocol.QueueClient.jobs_to_stop = None
            case "fill_the_engine":  # With room for as many more.
                with self.room.holding(1):
                    self.room.on_step(StepStats(running=self.room.jobs))
                    await asyncio.Event().wait()
            case "refuse":
                raise InvalidRequest(value, "prompt")
            case "crash":
                raise RuntimeError(value)
            case "cancel_itself":
                raise asyncio.CancelledError
            case "text":
                return "x" * value
            case "odd_values":
                return {"nan": float("nan"), "low": float("-inf"), "half": "a\ud83d"}
            case "no_json":
                return {"a", "set"}
        return None


def say(text):
    sys.stdout.write(f"{text}\n")


def main(*arguments):
    """An argument such as `protocol.FIRST_SILENCE=1` shortens one of the loop's waits."""
    for argument in arguments:
        name, value = argument.split("=")
        module, constant = name.split(".")
        assert hasattr(getattr(worker, module), constant)
        setattr(getattr(worker, module), constant, float(value))
    settings = Config(os.environ).settings
    configure_logging(settings.log_level, os.environ)
    queue = worker.RunPodQueue.from_env(os.environ)
    if cause := os.environ.get("SCRIPTED_FAILURE"):
        error = StartupError(cause)
        uvloop.run(worker.answer_with_error(queue, error, ScriptedService(error).reply))
    elif settings.job_loop == "sdk":
        worker.work_under_sdk(ScriptedService(), settings)
    else:
        uvloop.run(worker.work(queue, ScriptedService(), settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
