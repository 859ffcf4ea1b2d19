import asyncio
import threading

from podllm.jobs import limits


async def test_a_stream_goes_on_while_a_large_job_is_being_read(worker, monkeypatch):
    reading, gate, check_size = threading.Event(), threading.Event(), limits.check_size

    def held_at_the_gate(job_input, settings):
        if "metadata" in job_input:
            reading.set()
            assert gate.wait(30), "The event loop was blocked."
        check_size(job_input, settings)

    monkeypatch.setattr(limits, "check_size", held_at_the_gate)
    large = asyncio.create_task(worker.run({"prompt": "a", "metadata": [0] * 5000}))
    await asyncio.to_thread(reading.wait)
    chunks = await worker.run({"prompt": "a", "max_tokens": 120, "stream": True})
    assert chunks[-1]["usage"]["output"] == 120
    assert not large.done()
    gate.set()
    assert await large
