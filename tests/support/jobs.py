"""Sending jobs to a server, and reading what comes back."""

import json
import urllib.request

from podllm.errors import read_error
from podllm.jobs import sse

COUNT = "Count upwards: 1, 2, 3,"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(server, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    with _direct.open(request, timeout=400) as response:
        return json.load(response)


def run(server, job_input):
    """The job's output, or its error raised."""
    job = call(server, "/runsync?wait=300000", {"input": job_input})
    if job["status"] == "FAILED":
        raise read_error(job["error"])
    assert job["status"] == "COMPLETED", job
    return job["output"]


def route(server, path, **body):
    """An OpenAI route's body or, for a stream, its parsed events."""
    output = run(server, {"openai_route": path, "openai_input": body})
    return events(output) if body.get("stream") else output[0]


def events(chunks):
    return [e for chunk in chunks for e in (sse.parse_all(chunk) if type(chunk) is str else chunk)]


def joined(chunks):
    """A native job's choices by index, each put together from its chunks."""
    choices = {}
    for part in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(part["index"], {})
        for name, value in part.items():
            grows = name in whole and isinstance(value, list | str) and name != "finish_reason"
            whole[name] = whole[name] + value if grows else value
    return [choices[index] for index in sorted(choices)]


def texts(chunks):
    return [choice["text"] for choice in joined(chunks)]
