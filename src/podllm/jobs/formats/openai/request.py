"""A call to one of the OpenAI routes, from an OpenAI job or from a native one in that format."""

import logging
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.names import Fields, unknown_name
from podllm.jobs import limits, routes
from podllm.jobs.engine_protocol import Conversation, ModelInfo
from podllm.jobs.formats.native.input import (
    Batching,
    NativeInput,
    check_vocabulary,
    list_prompts,
    sort_input,
)
from podllm.jobs.formats.openai.functions import functions_to_tools, in_functions_words
from podllm.jobs.formats.openai.parameters import settle_parameters
from podllm.jobs.formats.openai.samples import BestOf, Copies, plan_samples
from podllm.jobs.formats.openai.tools import check_tools
from podllm.jobs.routes import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from podllm.jobs.sampling import SAMPLING_NAMES, Sampling, read_sampling
from podllm.jobs.shape import BODY_NAMES, ROUTE_NAMES

logger = logging.getLogger(__name__)

_BESIDE_A_BODY = {"method", "metadata", "use_openai_format", "batch_size", *Batching.model_fields}
_SCHEMA_FIELDS = ("structured_outputs", "response_format", "text", "output_config", "tools")
_PROMPT_FIELDS = dict.fromkeys((CHAT, MESSAGES, COUNT_TOKENS), "messages")
_PROMPT_FIELDS |= {COMPLETIONS: "prompt", RESPONSES: "input"}
_LIST_FIELDS = ("prompt", "input", "documents", "queries", "items", "text_1", "text_2", "data_2")
_COPIED_PER_SAMPLE = {*SAMPLING_NAMES, "stop_sequences", "vllm_xargs", "kv_transfer_params"}
_COPIED_PER_SAMPLE |= {"cache_salt", "request_id"}
_NOT_TEXT = re.compile("^file$|embeds")


@dataclass(frozen=True)
class RouteCall:
    """An OpenAI job, read and checked."""

    method: str
    route: str
    body: dict[str, Any]
    sequences: int
    samples: Copies | BestOf | None = None
    calls_function: bool = False
    """Its caller gave `functions`, and so reads `function_call`."""
    model_id: str | None = None
    """The one entry of `/v1/models` that is asked for."""


def read_openai(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> RouteCall:
    given = Fields()
    for name, spellings in (("route", ROUTE_NAMES), ("body", BODY_NAMES)):
        for typed in spellings:
            if job_input.get(typed) is not None:
                given.add(name, job_input[typed], typed)
    for name in job_input.keys() - {*ROUTE_NAMES, *BODY_NAMES, *_BESIDE_A_BODY}:
        if job_input[name] is None:
            continue
        if name in SAMPLING_NAMES or name in NativeInput.model_fields:
            body_name = given.typed.get("body", "openai_input")
            raise InvalidRequest(f"In an OpenAI job, {name} belongs in {body_name}", name)
        logger.warning("Not a field of input, and so not read: %s", show(name))
    field = given.typed.get("route", "openai_route")
    path, model_id = routes.split(given.values.get("route", CHAT))
    route = routes.check_route(path, field, settings, model)
    method = routes.OFFERED[route]
    if str(job_input.get("method") or method).upper() != method:
        got = show(job_input["method"])
        raise InvalidRequest(f"method must be {method} for {route}, got {got}", "method", 405)
    body = given.values.get("body", {})
    if not isinstance(body, dict):
        field = given.typed["body"]
        raise InvalidRequest(f"{field} must be an object, got {show(body)}", field)
    call = _checked(route, body, settings, model)
    return replace(call, model_id=model_id) if model_id else call


def convert_native(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> RouteCall:
    fields = sort_input(job_input)
    own, prompts = fields.own, list_prompts(fields.own)
    chats = [prompt for prompt in prompts if isinstance(prompt, Conversation)]
    route = routes.check_route(CHAT if chats else COMPLETIONS, own.prompt_field, settings, model)
    if chats and len(prompts) > 1:
        raise InvalidRequest(
            f"In OpenAI format a job holds one conversation, and {own.prompt_field} has "
            f"{len(prompts)}. Send a job for each, or set use_openai_format to false.",
            own.prompt_field,
        )
    accepted = model.routes[route] | {"best_of"}
    if chats:
        accepted |= {"functions", "function_call"}
    body = Fields()
    if chats:
        body.add("messages", chats[0].messages, own.prompt_field)
    else:
        body.add("prompt", prompts[0] if len(prompts) == 1 else prompts, "prompt")
    for name in ("stream", "model", "return_token_ids", "chat_template_kwargs"):
        if value := getattr(own, name):
            body.add(name, value, name)

    table_fields = {}
    for name, value in own.sampling_params.items():
        if name in SAMPLING_NAMES:
            table_fields[name] = value
        elif name not in accepted:
            raise unknown_name(name, SAMPLING_NAMES | accepted, f"sampling_params for {route}")
        elif name == "stream" and bool(value) != own.stream:
            raise InvalidRequest("stream belongs in input, not in sampling_params", name)
        elif value is not None:
            body.add(name, value, name)
    for name, value in fields.others.items():
        if name in accepted and name not in ROUTE_NAMES:
            body.add(name, value, name)
        else:
            logger.warning("Not a field of input, and so not read: %s", show(name))

    sampling = read_sampling(table_fields, fields.parameters)
    for name, value in _route_parameters(sampling, route, settings, model).items():
        if name not in accepted:
            raise InvalidRequest(
                f"{name} is not offered by {route}. Set use_openai_format to false for it.", name
            )
        body.add(name, value, name)
    return _checked(route, body.values, settings, model)


def _route_parameters(
    sampling: Sampling, route: str, settings: Settings, model: ModelInfo
) -> dict[str, Any]:
    given = sampling.model_dump(mode="json", exclude_unset=True)
    asked, accepted = sampling.asked(), model.routes[route]
    # A neutral value still overrides the model's own default, where the route has the field.
    body = {k: v for k, v in given.items() if k in asked or (k in accepted and v not in ([], {}))}
    if "extra_args" in body:
        body["vllm_xargs"] = body.pop("extra_args")
    if sampling.logprob_token_ids:
        body["logprobs"] = len(sampling.logprob_token_ids)
    if route == CHAT and "logprobs" in body:
        body |= {"top_logprobs": body["logprobs"], "logprobs": True}
    length = max(settings.default_max_tokens, sampling.min_tokens)
    body.setdefault("max_tokens", length)
    return body


def _checked(route: str, body: dict[str, Any], settings: Settings, model: ModelInfo) -> RouteCall:
    method, accepted = routes.OFFERED[route], model.routes[route]
    if method == "GET":
        return RouteCall(method, route, {}, 0)
    body = {name: value for name, value in body.items() if value is not None}  # Null means unset.
    for name in ("previous_response_id", "background"):
        if route == RESPONSES and body.get(name):
            raise InvalidRequest(
                f"{name} needs state that workers do not share. Send the whole conversation as "
                "input, and wait for or stream the answer.",
                name,
            )
    if body.get("model") in (None, ""):
        body["model"] = model.names[0]
    calls_function = route == CHAT and functions_to_tools(body)
    settle_parameters(body, route, model)
    samples = plan_samples(body, route, model)
    for name, value in body.items():
        limits.check_values(name[:100], [name, value])
        if name in _SCHEMA_FIELDS:
            limits.check_schema_size(name, value, settings)
        elif name in _COPIED_PER_SAMPLE:
            limits.check_parameter_size(name, value)
        elif name in accepted and name not in _LIST_FIELDS and not _NOT_TEXT.search(name):
            limits.check_objects(name, value)
            if name != _PROMPT_FIELDS.get(route):
                limits.check_text_size(name, value, model, _bytes_per_token(route))
    if unknown := [show(name) for name in body if name not in accepted][:20]:
        logger.warning("%s has no field %s; it is passed on unread.", route, ", ".join(unknown))
    if body.get("truncate_prompt_tokens") is not None and route in (CHAT, COMPLETIONS):
        # vLLM's default too, but it cuts a huge text before tokenizing only if this is set.
        body["truncation_side"] = body.get("truncation_side") or "left"
    with in_functions_words() if calls_function else nullcontext():
        check_tools(route, body, model)
    copies = samples.n if isinstance(samples, Copies) else 1
    sequences = _check_prompts(route, body, copies, settings, model)
    return RouteCall(method, route, body, sequences, samples, calls_function)


def _check_prompts(
    route: str, body: dict[str, Any], copies: int, settings: Settings, model: ModelInfo
) -> int:
    """Return the number of sequences."""
    field = _PROMPT_FIELDS.get(route)
    prompts = [body.get(field)] if field else []
    if route not in (CHAT, MESSAGES, COUNT_TOKENS, RESPONSES):
        for name in _LIST_FIELDS:
            value = body.get(name)
            if isinstance(value, list) and len(value) >= max(len(prompts), 1):
                field, prompts = name, [value] if isinstance(value[0], int) else value
    samples = copies * body.get("n", 1) if "n" in model.routes[route] else 1
    limits.check_sequences(field or "n", len(prompts) or 1, samples, settings)
    keep_last = body.get("truncate_prompt_tokens")
    if type(keep_last) is not int or keep_last < 1:
        keep_last = (
            None if keep_last is None and body.get("truncation") != "auto" else model.context
        )
    for name in body.keys() & _LIST_FIELDS:
        slow = route == RESPONSES
        most = limits.MAX_RESPONSES_OBJECTS if slow else limits.MAX_CONVERSATION_OBJECTS
        limits.check_objects(name, body[name], most)
        if route not in _PROMPT_FIELDS:
            for text in body[name] if isinstance(body[name], list) else [body[name]]:
                limits.check_text_size(name, text, model, _bytes_per_token(route))
    tokens, most = body.get("tokens"), max(200_000, model.context)
    if isinstance(tokens, list) and len(tokens) > most:
        raise InvalidRequest(f"tokens may hold {most:,} ids, got {len(tokens):,}", "tokens")
    for prompt in prompts:
        if route in _PROMPT_FIELDS:
            limits.check_could_fit(str(field), prompt, model, keep_last)
            if route not in (CHAT, COMPLETIONS):  # The others tokenize a text before they cut it.
                limits.check_text_size(str(field), prompt, model)
        if isinstance(prompt, list) and all(type(item) is int for item in prompt):
            check_vocabulary(str(field), prompt, model)
    return (len(prompts) or 1) * samples


def _bytes_per_token(route: str) -> int:
    """`/tokenize` returns every token, where other routes stop at the context."""
    return 4 if route == "/tokenize" else 32
