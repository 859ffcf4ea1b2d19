"""Limits on a job of either format, each checked before the work that it is there to prevent."""

import math
import re
from collections.abc import Iterator
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import INT64_MAX, show
from podllm.jobs import routes
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.request import Request
from podllm.jobs.sampling import SAMPLING_NAMES
from podllm.system import strict_json

MAX_DEPTH = 100
MAX_CONVERSATION_OBJECTS = 10_000
MAX_RESPONSES_OBJECTS = 3000  # That route's validation takes four times as long for each.
MAX_MEDIA_PARTS = 500
MAX_PARAMETER_BYTES = 64_000
_BYTES_PER_VALUE = 20
_BYTES_PER_LOGPROB = 50
_MEDIA_KEY = re.compile("(image|audio|video)_url|input_audio|(image|audio|video|prompt)_embeds")
_MEDIA_SOURCES = (("base64", "data"), ("url", "url"))  # Anthropic's types, each with its key.
_NOT_TEXT = re.compile("^file$|embeds")
_SCHEMA_FIELDS = ("structured_outputs", "response_format", "text", "output_config", "tools")
_COPIED_PER_SAMPLE = {*SAMPLING_NAMES, "stop_sequences", "vllm_xargs", "kv_transfer_params"}
_COPIED_PER_SAMPLE |= {"request_id"}


def is_small(value: Any) -> bool:
    """Whether reading it takes too little time to hold up other jobs."""
    budget = 2000
    for level in levels(value):
        budget -= sum(map(len, level))
        if budget < 0:
            return False
    return True


def check_value_count(text: bytes, settings: Settings) -> None:
    """Refuse JSON of too many values, since the parser holds the interpreter lock throughout."""
    most = max(settings.max_input_bytes // _BYTES_PER_VALUE, 1_000_000)
    if strict_json.has_more_values(text, most):
        raise InvalidRequest(
            f"input holds more than {most:,} JSON values, one for each {_BYTES_PER_VALUE} bytes "
            "of MAX_INPUT_BYTES. Split it into several jobs.",
            "input",
            413,
        )


def check_size(job_input: dict[str, Any], settings: Settings) -> None:
    """Refuse an input that is too deep or too large to be read."""
    for name, value in job_input.items():
        _check_depth(name[:100], value, MAX_DEPTH - 1)
    check_value_count(text := strict_json.dumps(job_input), settings)
    if (size := len(text)) > (most := settings.max_input_bytes):
        excess = f"input is {size:,} bytes, and MAX_INPUT_BYTES is {most:,}."
        raise InvalidRequest(f"{excess} Split it into several jobs.", "input", 413)


def check_request(request: Request, settings: Settings, model: ModelInfo) -> None:
    """Refuse a request that is past any limit. A native prompt is left to fail alone, later."""
    samples = max(request.samples.n, request.samples.generated)
    check_sequences(request.prompt_field, len(request.prompts) or 1, samples, settings)
    read = model.routes[request.route] if request.route else request.fields
    for name, value in request.fields.items():
        _check_values(name, value)
        if name in _SCHEMA_FIELDS:
            _check_bytes(name, value, settings.max_schema_bytes, "MAX_SCHEMA_BYTES is")
        elif name in _COPIED_PER_SAMPLE:
            _check_bytes(name, value, MAX_PARAMETER_BYTES, "a parameter may be")
        elif name in read and not _NOT_TEXT.search(name):
            _check_content(name, value, request.route, model)
    for prompt in request.prompts if request.route else ():
        check_prompt(prompt, request, model)


def check_sequences(field: str, prompts: int, samples: int, settings: Settings) -> None:
    if prompts * samples > settings.max_sequences_per_job:
        raise InvalidRequest(
            f"{prompts:,} prompts times {samples:,} samples (n or best_of) is more than "
            f"MAX_SEQUENCES_PER_JOB ({settings.max_sequences_per_job:,}). Split the job.",
            "n" if samples > prompts else field,
        )


def check_prompt(prompt: Any, request: Request, model: ModelInfo) -> None:
    """Refuse unknown token ids, and a prompt that cannot fit however it is tokenized."""
    field, keep_last = request.prompt_field, request.keep_last
    if isinstance(prompt, list) and all(type(item) is int for item in prompt):
        check_vocabulary(field, prompt, model)
    if request.route and request.route not in routes.PROMPT_FIELDS:
        return
    least = 0 if keep_last else math.ceil(_least_tokens(prompt, model.longest_token))
    if least > model.context:
        raise too_long(field, f"at least {least:,}", model)
    # vLLM cuts a text to what `keep_last` tokens could hold, and only then tokenizes it.
    if not keep_last or keep_last * model.longest_token > _most_text(model):
        _check_text_size(field, prompt, _most_text(model), model)


def check_vocabulary(name: str, token_ids: list[int], model: ModelInfo) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < model.vocabulary:
            known = f"the model's are 0 to {model.vocabulary - 1}"
            raise InvalidRequest(f"{name} holds the token id {token_id}, and {known}", name)


def check_prompt_logprobs(name: str, count: int, max_result_bytes: int) -> None:
    if count > (most := max_result_bytes // _BYTES_PER_LOGPROB):
        raise InvalidRequest(
            f"{name} asks for {count:,} logprobs of the prompt, and MAX_RESULT_BYTES allows "
            f"{most:,}. Ask for fewer for each token, or split the job.",
            name,
            413,
        )


def too_long(field: str, tokens: str, model: ModelInfo) -> InvalidRequest:
    detail = f"{field} is too long: {tokens} tokens, and the answer needs room too."
    advice = "Shorten it, or set truncate_prompt_tokens."
    return InvalidRequest(context_length_message(f"{detail} {advice}", model), field)


def context_length_message(detail: str, model: ModelInfo) -> str:
    """Begin a message with the words that LangChain (the first) and LiteLLM (the second) match."""
    context = "This model's maximum context length is"
    if not detail.startswith(context):
        detail = f"{context} {model.context} tokens (MAX_MODEL_LEN). {detail}"
    return f"The prompt is too long. {detail}"


def levels(value: Any) -> Iterator[list[Any]]:
    """Yield the lists and objects inside `value`, one depth at a time."""
    level = [value] if isinstance(value, dict | list) else []
    while level:
        yield level
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]


def _check_content(name: str, value: Any, route: str | None, model: ModelInfo) -> None:
    """Limit a field's objects, which vLLM converts on the event loop, and the text to tokenize."""
    most = MAX_RESPONSES_OBJECTS if route == routes.RESPONSES else MAX_CONVERSATION_OBJECTS
    for part in value if route is None and name == "messages" else [value]:
        if (count := sum(isinstance(one, dict) for level in levels(part) for one in level)) > most:
            excess = f"{name} holds {count:,} messages and parts, and the limit is {most:,}."
            raise InvalidRequest(f"{excess} Join some, or leave the oldest out.", name)
        if count and (count := sum(one is None for one in _contents(part))) > MAX_MEDIA_PARTS:
            excess = f"{name} holds {count:,} images, clips and videos"
            raise InvalidRequest(f"{excess}, and the limit is {MAX_MEDIA_PARTS}.", name)
    if name == "tokens" and isinstance(value, list):
        if len(value) > (most := max(200_000, model.context)):
            raise InvalidRequest(f"tokens may hold {most:,} ids, got {len(value):,}", name)
    # These prompts are truncated before they are tokenized, so `check_prompt` measures them.
    elif not (name in ("prompt", "messages") and route in (None, routes.CHAT, routes.COMPLETIONS)):
        many = name in routes.LIST_FIELDS and route not in routes.PROMPT_FIELDS
        for text in value if many and isinstance(value, list) else [value]:
            _check_text_size(name, text, _most_text(model, route), model)


def _check_bytes(name: str, value: Any, most: int, limit: str) -> None:
    if (size := len(strict_json.dumps(value))) > most:
        raise InvalidRequest(f"{name} is {size:,} bytes, and {limit} {most:,}", name)


def _check_text_size(name: str, value: Any, most: int, model: ModelInfo) -> None:
    """Refuse too much text, since tokenizing takes about 150 bytes of memory for each byte."""
    texts = filter(None, _contents(value, takes_media=name != "chat_template_kwargs"))
    if (size := sum(len(text.encode(errors="replace")) for text in texts)) > most:
        detail = f"{name} has {size:,} bytes of text, and at most {most:,} are tokenized at once."
        message = context_length_message(f"{detail} Shorten it, or split it.", model)
        raise InvalidRequest(message, name)


def _most_text(model: ModelInfo, route: str | None = None) -> int:
    # /tokenize returns every token, where other routes stop at the context.
    return max(500_000, (4 if route == "/tokenize" else 32) * model.context)


def _least_tokens(prompt: Any, longest_token: int) -> float:
    if isinstance(prompt, str):
        return len(prompt) / longest_token
    if isinstance(prompt, list):
        return sum(max(1, _least_tokens(part, longest_token)) for part in prompt)
    if isinstance(prompt, dict):
        return _least_tokens(prompt.get("content", prompt.get("text")), longest_token)
    return 0


def _contents(value: Any, takes_media: bool = True) -> Iterator[str | None]:
    """Yield the texts of a prompt or a conversation, and None for each piece of media.

    Outside a message's content, as in a tool's arguments, all is text, the keys included.
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from _contents(part, takes_media)
    elif isinstance(value, dict):
        for name, part in value.items():
            is_media = _MEDIA_KEY.fullmatch(name) or (value.get("type"), name) in _MEDIA_SOURCES
            if takes_media and is_media and part:
                yield None
            else:
                yield "" if takes_media else name
                yield from _contents(part, takes_media and name in ("content", "output", "source"))


def _check_depth(name: str, value: Any, most: int) -> None:
    if any(depth > most for depth, _ in enumerate(levels(value), start=1)):
        raise InvalidRequest(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels", name)


def _check_values(name: str, value: Any) -> None:
    """Refuse what JSON can carry but a tokenizer or the engine's wire format cannot."""
    _check_depth(name[:100], value, MAX_DEPTH)  # JSON given as text was not looked into before.
    for level in levels([name, value]):
        for container in level:
            items = [*container, *container.values()] if isinstance(container, dict) else container
            if flaw := next(filter(None, map(_flaw, items)), None):
                raise InvalidRequest(f"{name[:100]} holds {flaw}", name[:100])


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
