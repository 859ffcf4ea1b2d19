"""The soak's seeded jobs, and what each must give."""

import base64
import io
import random
import string
from dataclasses import dataclass
from typing import Any

from PIL import Image

CANCELLED_SHARE = 0.05


@dataclass(frozen=True)
class Order:
    input: dict[str, Any]
    tokens: int | None
    """What a valid job must generate."""
    cancel_after_s: float | None
    pattern: str | None = None
    """What a constrained answer must match. `tokens` is then its most."""


def make_constraint(chance: random.Random) -> tuple[dict[str, Any], str]:
    """Return a new constraint, and a regular expression of the answers that it allows."""
    key, *choices = ("".join(chance.choices(string.digits, k=5)) for _ in range(4))
    one_of = f"({'|'.join(choices)})"
    closed = {"required": [key], "additionalProperties": False}
    schema = {"type": "object", "properties": {key: {"enum": choices}}, **closed}
    kinds: list[tuple[dict[str, Any], str]] = [
        ({"guided_choice": choices}, one_of),
        ({"guided_regex": f"{key}[a-z]{{3}}"}, f"{key}[a-z]{{3}}"),
        ({"guided_json": schema}, rf'\s*{{\s*"{key}"\s*:\s*"{one_of}"\s*}}\s*'),
    ]
    return chance.choice(kinds)


def make_image(chance: random.Random) -> dict[str, Any]:
    Image.frombytes("RGB", (8, 8), chance.randbytes(192)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def make_order(chance: random.Random) -> Order:
    shares = {"prompt": 30, "prompts": 10, "messages": 10, "openai": 25, "invalid": 5}
    shares |= {"constraint": 5, "image": 1}
    (kind,) = chance.choices(list(shares), list(shares.values()))
    # A new text of old words. New words would fill the tokenizer's cache, which looks like a leak.
    text = f"Story {' '.join(chance.choices(string.digits, k=9))}:"
    length = chance.randint(1, 48)
    stream = chance.random() < 0.5
    body: dict[str, Any] = {"stream": stream, "max_tokens": length, "ignore_eos": True}
    tokens: int | None = length
    pattern = None
    if kind == "openai":
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        body = {
            "openai_route": "/v1/completions",
            "openai_input": {"prompt": text, **body, **usage},
            "number_chunks": stream and chance.random() < 0.5,
        }
    elif kind == "constraint":
        (constraint, pattern), tokens = make_constraint(chance), 200
        body = {"prompt": text, "stream": stream, "max_tokens": tokens, **constraint}
    elif kind == "image":
        content = [make_image(chance), {"type": "text", "text": text}]
        body["messages"] = [{"role": "user", "content": content}]
    elif kind == "prompts":
        body, tokens = {"prompt": [text, "And so"], "n": 2, "logprobs": 1, **body}, 4 * length
    elif kind == "messages":
        body["messages"] = [{"role": "user", "content": text}]
    elif kind == "prompt":
        body |= {"prompt": text, "temperature": 0}
    else:
        body, tokens = {**body, "prompt": text, "max_tokens": 10.5}, None
    cancelled = chance.random() < CANCELLED_SHARE
    return Order(body, tokens, chance.uniform(0, 1) if cancelled else None, pattern)
