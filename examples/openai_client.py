"""Chat with an endpoint, local or on RunPod, through the openai package.

    python examples/openai_client.py "What is the capital of France?"

For RunPod, set ENDPOINT_URL=https://api.runpod.ai/v2/YOUR_ENDPOINT_ID and ENDPOINT_API_KEY.
"""

import os
import sys

from openai import OpenAI


def main() -> None:
    url = os.environ.get("ENDPOINT_URL", "http://127.0.0.1:8000").rstrip("/")
    # The package insists on a key, even for an endpoint that has none.
    key = os.environ.get("ENDPOINT_API_KEY") or "none"
    client = OpenAI(base_url=f"{url}/openai/v1", api_key=key)

    question = " ".join(sys.argv[1:]) or "What is the capital of France?"
    events = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_tokens=64,
        temperature=0,
        stream=True,
    )
    for event in events:
        for choice in event.choices:
            print(choice.delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
