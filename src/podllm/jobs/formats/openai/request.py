"""Reads an OpenAI job, or a native one in that format, into a `Request` for a route."""

import logging
from dataclasses import dataclass
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.names import Fields, unknown_name
from podllm.jobs import routes
from podllm.jobs.conversation import settle_messages
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.formats.native.input import NativeInput, sort_input
from podllm.jobs.formats.openai.fields import settle_fields
from podllm.jobs.formats.openai.messages import settle_anthropic
from podllm.jobs.formats.openai.parameters import settle_parameters, to_route_fields
from podllm.jobs.formats.openai.responses import settle_responses
from podllm.jobs.formats.openai.tools import settle_tools
from podllm.jobs.request import Request
from podllm.jobs.routes import CHAT, COMPLETIONS
from podllm.jobs.samples import SamplePlan, plan_samples
from podllm.jobs.sampling import CASTS, SAMPLING_NAMES, read_sampling
from podllm.jobs.shape import BODY_NAMES, ROUTE_NAMES
from podllm.jobs.stream import Batching
from podllm.jobs.unread import FOR_THE_MODEL

logger = logging.getLogger(__name__)

_ANTHROPIC = (routes.MESSAGES, routes.COUNT_TOKENS)
_IN_A_BODY = {*SAMPLING_NAMES, *NativeInput.model_fields, *FOR_THE_MODEL, "tools"}
_BESIDE_A_BODY = {"method", "metadata", "use_openai_format", "batch_size", *Batching.model_fields}


@dataclass(frozen=True)
class RouteRequest(Request):
    route: str
    hides_logprobs: bool
    """The route is asked for them only to rank the samples."""
    calls_function: bool
    """Its caller gave `functions`, and so reads `function_call`."""
    model_id: str | None
    """The one entry of `/v1/models` that is asked for."""


def read_openai(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> RouteRequest:
    given, present = Fields(), [name for name, value in job_input.items() if value is not None]
    for name in (*ROUTE_NAMES, *BODY_NAMES):
        if name in present:
            given.add("route" if name in ROUTE_NAMES else "body", job_input[name], name)
    body_name = given.typed.get("body", "openai_input")
    for name in {*present} - {*ROUTE_NAMES, *BODY_NAMES, *_BESIDE_A_BODY}:
        if name in _IN_A_BODY:
            raise InvalidRequest(f"In an OpenAI job, {name} belongs in {body_name}", name)
        logger.warning("Not a field of input, and so not read: %s", show(name))
    path, model_id = routes.split(given.values.get("route", CHAT))
    route = routes.check_route(path, given.typed.get("route", "openai_route"), settings, model)
    method = routes.OFFERED[route]
    if str(job_input.get("method") or method).upper() != method:
        got = show(job_input["method"])
        raise InvalidRequest(f"method must be {method} for {route}, got {got}", "method", 405)
    if not isinstance(body := given.values.get("body", {}), dict):
        raise InvalidRequest(f"{body_name} must be an object, got {show(body)}", body_name)
    return _read_body(route, body if method == "POST" else {}, model, model_id)


def convert_native(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> RouteRequest:
    given = sort_input(job_input)
    own, prompts, field = given.own, given.own.list_prompts(), given.own.prompt_field
    is_chat = own.is_chat and any(prompts)
    route = routes.check_route(CHAT if is_chat else COMPLETIONS, field, settings, model)
    if is_chat and len(prompts) > 1:
        raise InvalidRequest(
            f"In OpenAI format a job holds one conversation, and {field} has {len(prompts)}. "
            "Send a job for each, or set use_openai_format to false.",
            field,
        )
    accepted = model.routes[route] | {"best_of", *(("functions", "function_call") * is_chat)}
    body = Fields()
    body.add(routes.PROMPT_FIELDS[route], prompts[0] if len(prompts) == 1 else prompts, field)
    for name in ("stream", "model", "return_token_ids", "chat_template_kwargs"):
        if value := getattr(own, name):
            body.add(name, value, name)
    parameters = {}
    for name, value in own.sampling_params.items():
        if name in SAMPLING_NAMES:
            parameters[name] = value
        elif name not in accepted:
            raise unknown_name(name, SAMPLING_NAMES | accepted, f"sampling_params for {route}")
        elif name == "stream" and bool(value) != own.stream:
            raise InvalidRequest("stream belongs in input, not in sampling_params", name)
        elif value is not None:
            body.add(name, value, name)
    for name, value in given.others.items():
        if name in accepted:
            body.add(name, value, name)
        else:
            logger.warning("Not a field of input, and so not read: %s", show(name))

    sampling = read_sampling(parameters, given.parameters)
    asked, values = sampling.asked(), sampling.model_dump(mode="json", exclude_unset=True)
    # A neutral value still overrides the model's own default, where the route has the field.
    kept = {k: v for k, v in values.items() if k in asked or (k in accepted and v not in ([], {}))}
    if sampling.logprob_token_ids:
        kept["logprobs"] = len(sampling.logprob_token_ids)
    kept.setdefault("max_tokens", max(settings.default_max_tokens, sampling.min_tokens))
    for name, value in to_route_fields(kept, route).items():
        if name not in accepted:
            advice = "Set use_openai_format to false for it."
            raise InvalidRequest(f"{name} is not offered by {route}. {advice}", name)
        body.add(name, value, name)
    return _read_body(route, body.values, model, None)


def _read_body(
    route: str, given: dict[str, Any], model: ModelInfo, model_id: str | None
) -> RouteRequest:
    """Make a body one that the route honours in full, or refuse it."""
    body = {name: value for name, value in given.items() if value is not None}  # Null means unset.
    if routes.OFFERED[route] == "POST" and body.get("model") in (None, ""):
        body["model"] = model.names[0]
    settle_fields(body, route, model.routes[route])
    settle_parameters(body, route, model)
    if route == routes.RESPONSES:
        settle_responses(body, model)
    elif route in _ANTHROPIC:
        settle_anthropic(body, model)
    calls_function = settle_tools(body, route, model)
    if route not in _ANTHROPIC and isinstance(body.get("messages"), list):
        shows_calls = model.shows_calls or bool(body.get("chat_template"))
        body["messages"] = settle_messages(body["messages"], shows_calls=shows_calls)
    samples = _plan(body, route, model)
    if hides_logprobs := samples.needs_logprobs and body.get("logprobs", False) is False:
        body["logprobs"] = True if route == CHAT else 0
    keep_last = body.get("truncate_prompt_tokens")
    if keep_last is not None and route in (CHAT, COMPLETIONS):
        # vLLM's default too, but it cuts a huge text before tokenizing only if this is set.
        body["truncation_side"] = body.get("truncation_side") or "left"
    if type(keep_last) is not int or keep_last < 1:
        truncates = keep_last is not None or body.get("truncation") == "auto"
        keep_last = model.context if truncates else None
    field, prompts = _find_prompts(body, route)
    return RouteRequest(
        route, body, field, prompts, keep_last, samples, hides_logprobs, calls_function, model_id
    )


def _plan(body: dict[str, Any], route: str, model: ModelInfo) -> SamplePlan:
    """Plan the samples, and set the body's `n` to what has to be generated."""
    n = body.get("n", 1) if "n" in model.routes[route] else 1
    if route not in (CHAT, COMPLETIONS):
        return SamplePlan(n, n)
    best_of = CASTS["best_of"].read("best_of", body.pop("best_of", 1))
    # 1 is OpenAI's default, which some clients always send.
    best_of = None if best_of == 1 else read_sampling({"n": n, "best_of": best_of}).best_of
    temperature = body.get("temperature", model.default_temperature)
    plan = plan_samples(n, best_of, temperature, beams=bool(body.get("use_beam_search")))
    if plan.selects and body.get("stream"):
        message = "best_of above n cannot be streamed: the best is known only at the end."
        raise InvalidRequest(message, "best_of")
    if plan.generated != n:
        body["n"] = plan.generated
    return plan


def _find_prompts(body: dict[str, Any], route: str) -> tuple[str, list[Any]]:
    """Return the field that has the most prompts, and those prompts."""
    field = routes.PROMPT_FIELDS.get(route)
    prompts = [body.get(field)] if field else []
    for name in routes.LIST_FIELDS if field in (None, "prompt") else ():
        if isinstance(value := body.get(name), list) and len(value) >= max(len(prompts), 1):
            field, prompts = name, [value] if isinstance(value[0], int) else value
    return field or "n", prompts
