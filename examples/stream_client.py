"""Stream an answer from an endpoint, local or on RunPod, with the standard library alone.

    python examples/stream_client.py "Once upon a time"

For RunPod, set ENDPOINT_URL=https://api.runpod.ai/v2/YOUR_ENDPOINT_ID and ENDPOINT_API_KEY.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

OPEN_STATUSES = ("IN_QUEUE", "IN_PROGRESS")


class JobFailed(Exception):
    pass


def call(url: str, key: str, body: object = None) -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    while True:
        try:
            with urlopen(Request(url, data, headers), timeout=60) as response:
                return json.load(response)
        except HTTPError as refusal:
            if refusal.code != 429:
                raise JobFailed(f"{refusal}: {refusal.read().decode()}") from None
        time.sleep(1)  # Over the rate limit. The call had no effect, so it is safe to repeat.


def stream(url: str, key: str, prompt: str, max_tokens: int = 64) -> Iterator[str]:
    job_input = {
        "prompt": prompt,
        "sampling_params": {"max_tokens": max_tokens, "temperature": 0, "repetition_penalty": 1.2},
        "stream": True,
        "use_openai_format": False,
    }
    job_id = call(f"{url}/run", key, {"input": job_input})["id"]
    pieces: list[str] = []
    while True:
        news = call(f"{url}/stream/{job_id}", key)
        for chunk in (item["output"] for item in news["stream"]):
            if "error" in chunk:
                raise JobFailed(chunk["error"]["message"])
            seq, text = chunk["seq"], chunk["choices"][0]["text"]
            if seq == len(pieces):
                pieces.append(text)
                yield text
            elif pieces[seq : seq + 1] != [text]:  # Anything but a repeat, which is dropped.
                raise JobFailed("A chunk was lost, or another worker began the job again.")
        if not news["stream"]:
            if news["status"] not in OPEN_STATUSES:
                break
            time.sleep(0.5 if news["status"] == "IN_QUEUE" else 0.05)
    if news["status"] != "COMPLETED":
        raise JobFailed(call(f"{url}/status/{job_id}", key).get("error", news["status"]))


def main() -> None:
    url = os.environ.get("ENDPOINT_URL", "http://127.0.0.1:8000").rstrip("/")
    key = os.environ.get("ENDPOINT_API_KEY", "")
    try:
        for piece in stream(url, key, " ".join(sys.argv[1:]) or "Once upon a time"):
            print(piece, end="", flush=True)
    except (JobFailed, OSError) as error:
        sys.exit(f"The call to {url} failed: {error}")
    print()


if __name__ == "__main__":
    main()
