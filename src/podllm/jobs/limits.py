"""Limits on a job's input, checked before the work that each is there to prevent."""

import math
import re
from collections.abc import Iterator
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import INT64_MAX, show
from podllm.jobs.engine_protocol import ModelInfo
from podllm.system import strict_json

MAX_DEPTH = 100
MAX_CONVERSATION_OBJECTS = 10_000
MAX_RESPONSES_OBJECTS = 3000  # That route's validation takes four times as long for each.
MAX_PARAMETER_BYTES = 64_000
_BYTES_PER_VALUE = 20
_BYTES_PER_LOGPROB = 50
_MEDIA_KEY = re.compile("image|audio|video|file|embeds")


def is_small(value: Any) -> bool:
    """Whether reading it takes too little time to hold up other jobs."""
    budget = 2000
    for level in levels(value):
        budget -= sum(map(len, level))
        if budget < 0:
            return False
    return True


def check_size(job_input: dict[str, Any], settings: Settings) -> None:
    for name, value in job_input.items():
        _check_depth(name, value, MAX_DEPTH - 1)
    check_value_count(text := strict_json.dumps(job_input), settings)
    if (size := len(text)) > settings.max_input_bytes:
        raise InvalidRequest(
            f"input is {size:,} bytes, and MAX_INPUT_BYTES is {settings.max_input_bytes:,}. "
            "Split it into several jobs.",
            "input",
            413,
        )


def check_value_count(text: bytes, settings: Settings) -> None:
    """Parsing costs by the value, and holds the interpreter lock all the while."""
    most = max(settings.max_input_bytes // _BYTES_PER_VALUE, 1_000_000)
    if strict_json.has_more_values(text, most):
        raise InvalidRequest(
            f"input holds more than {most:,} JSON values, one for each {_BYTES_PER_VALUE} bytes "
            "of MAX_INPUT_BYTES. Split it into several jobs.",
            "input",
            413,
        )


def check_parameter_size(name: str, value: Any) -> None:
    """The engine keeps a copy of each parameter for every sample."""
    if (size := len(strict_json.dumps(value))) > MAX_PARAMETER_BYTES:
        raise InvalidRequest(
            f"{name} is {size:,} bytes, and a parameter may be {MAX_PARAMETER_BYTES:,}", name
        )


def check_objects(name: str, value: Any, most: int = MAX_CONVERSATION_OBJECTS) -> None:
    """vLLM validates and converts each message and each part of one on the event loop."""
    count = sum(isinstance(one, dict) for level in levels(value) for one in level)
    if count > most:
        raise InvalidRequest(
            f"{name} holds {count:,} messages and parts, and the limit is "
            f"{most:,}. Join some, or leave the oldest out.",
            name,
        )


def check_text_size(name: str, value: Any, model: ModelInfo, bytes_per_token: int = 32) -> None:
    """Tokenizing takes about 150 bytes of memory for each byte, before any text is cut."""
    most = _most_text(model, bytes_per_token)
    if (size := sum(len(text.encode(errors="replace")) for text in _texts(value))) > most:
        detail = f"{name} has {size:,} bytes of text, and at most {most:,} are tokenized at once."
        raise InvalidRequest(
            context_length_message(f"{detail} Shorten it, or split it.", model), name
        )


def check_prompt_logprobs(name: str, count: int, max_result_bytes: int) -> None:
    if count > (most := max_result_bytes // _BYTES_PER_LOGPROB):
        raise InvalidRequest(
            f"{name} asks for {count:,} logprobs of the prompt, and MAX_RESULT_BYTES allows "
            f"{most:,}. Ask for fewer for each token, or split the job.",
            name,
            413,
        )


def check_values(name: str, value: Any) -> None:
    """Refuse what JSON can carry but a tokenizer or the engine's wire format cannot."""
    _check_depth(name, value, MAX_DEPTH)  # JSON given as text was not looked into before.
    for level in levels([value]):
        for container in level:
            items = [*container, *container.values()] if isinstance(container, dict) else container
            for item in items:
                if flaw := _flaw(item):
                    raise InvalidRequest(f"{name} holds {flaw}", name)


def check_schema_size(name: str, schema: Any, settings: Settings) -> None:
    size = len(strict_json.dumps(schema))
    if size > settings.max_schema_bytes:
        raise InvalidRequest(
            f"{name} is {size:,} bytes, and MAX_SCHEMA_BYTES is {settings.max_schema_bytes:,}",
            name,
        )


def check_sequences(field: str, prompts: int, samples: int, settings: Settings) -> None:
    if prompts * samples > settings.max_sequences_per_job:
        raise InvalidRequest(
            f"{prompts:,} prompts times {samples:,} samples (n or best_of) is more than "
            f"MAX_SEQUENCES_PER_JOB ({settings.max_sequences_per_job:,}). Split the job.",
            "n" if samples > prompts else field,
        )


def check_could_fit(field: str, prompt: Any, model: ModelInfo, keep_last: int | None) -> None:
    """Refuse a text, token ids or a conversation that cannot fit however it is tokenized."""
    if keep_last:  # vLLM cuts the text to what that many tokens could hold, then tokenizes it.
        if keep_last * model.longest_token > _most_text(model):
            check_text_size(field, prompt, model)
        return
    least = math.ceil(_least_tokens(prompt, model.longest_token))
    if least > model.context:
        raise too_long(field, f"at least {least:,}", model)
    check_text_size(field, prompt, model)


def too_long(field: str, tokens: str, model: ModelInfo) -> InvalidRequest:
    detail = f"{field} is too long: {tokens} tokens, and the answer needs room too."
    advice = "Shorten it, or set truncate_prompt_tokens."
    return InvalidRequest(context_length_message(f"{detail} {advice}", model), field)


def context_length_message(detail: str, model: ModelInfo) -> str:
    """Clients know this error by its words: LangChain by the first, LiteLLM by the second."""
    context = "This model's maximum context length is"
    if not detail.startswith(context):
        detail = f"{context} {model.context} tokens (MAX_MODEL_LEN). {detail}"
    return f"The prompt is too long. {detail}"


def _least_tokens(prompt: Any, longest_token: int) -> float:
    if isinstance(prompt, str):
        return len(prompt) / longest_token
    if isinstance(prompt, list):
        return sum(max(1, _least_tokens(part, longest_token)) for part in prompt)
    if isinstance(prompt, dict):
        return _least_tokens(prompt.get("content", prompt.get("text")), longest_token)
    return 0


def _most_text(model: ModelInfo, bytes_per_token: int = 32) -> int:
    return max(500_000, bytes_per_token * model.context)


def _texts(value: Any) -> Iterator[str]:
    """The texts of a prompt or a conversation, without its media."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from _texts(part)
    elif isinstance(value, dict) and value.get("type") != "base64":
        for name, part in value.items():
            if not _MEDIA_KEY.search(name):
                yield from _texts(part)


def _check_depth(name: str, value: Any, most: int) -> None:
    if any(depth > most for depth, _ in enumerate(levels(value), start=1)):
        raise InvalidRequest(
            f"{name[:100]} is nested too deeply: the limit is {MAX_DEPTH} levels", name[:100]
        )


def levels(value: Any) -> Iterator[list[Any]]:
    """The lists and objects inside `value`, one depth at a time."""
    level = [value] if isinstance(value, dict | list) else []
    while level:
        yield level
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]


def _flaw(item: Any) -> str | None:
    if isinstance(item, str):
        try:
            item.encode()
        except UnicodeEncodeError as error:
            return f"half of a surrogate pair, which is not text, at character {error.start}"
    elif isinstance(item, int) and not -INT64_MAX - 1 <= item <= INT64_MAX:
        return f"{show(item)}, which does not fit 64 bits"
    elif isinstance(item, float) and not math.isfinite(item):
        return f"{show(item)}, which is not a finite number"
    return None
