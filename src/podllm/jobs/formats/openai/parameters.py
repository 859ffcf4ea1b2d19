"""Translates sampling parameters to what a route takes, since it would ignore any others."""

from collections.abc import Mapping
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, whole
from podllm.fields.names import Fields
from podllm.jobs import routes
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.sampling import CASTS, OTHER_NAMES, SAMPLING_NAMES, is_neutral, read_sampling
from podllm.jobs.structured import OLD_SPELLINGS, read_constraint

LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# vLLM's models would read `true` as 1 here, or pass on a number that the sampler cannot hold.
_CASTS = {
    name: CASTS[name]
    for name in (
        *("min_tokens", "n", "seed", "top_k", "stop", "stop_token_ids", "allowed_token_ids"),
        *("temperature", "top_p", "min_p"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    )
} | {
    **dict.fromkeys(LENGTHS, whole(0)),
    "stop_sequences": CASTS["stop"],
    **dict.fromkeys(("stream", "use_beam_search"), FLAG),
}
_ROUTES_OWN_NAMES = {
    routes.CHAT: {"extra_args": "vllm_xargs"},
    routes.COMPLETIONS: {"extra_args": "vllm_xargs"},
    routes.RESPONSES: {"extra_args": "vllm_xargs", "max_tokens": "max_output_tokens"},
    routes.MESSAGES: {"extra_args": "vllm_xargs", "stop": "stop_sequences"},
}
NATIVE_NAMES = {own: name for names in _ROUTES_OWN_NAMES.values() for name, own in names.items()}
"""The native name of each field that some route calls otherwise."""
NATIVE_NAMES["top_logprobs"] = "logprobs"


def to_route_fields(parameters: Mapping[str, Any], route: str) -> dict[str, Any]:
    """Translate native sampling parameters to the fields of `route`. Other keys pass unchanged."""
    names = _ROUTES_OWN_NAMES.get(route, {})
    fields = {names.get(name, name): value for name, value in parameters.items()}
    if route == routes.RESPONSES and "logprobs" in fields:
        fields["top_logprobs"] = fields.pop("logprobs")
    elif route == routes.CHAT and type(count := fields.get("logprobs")) is int:
        fields |= {"logprobs": True, "top_logprobs": count}
    return fields


def settle_parameters(body: dict[str, Any], route: str, model: ModelInfo) -> None:
    """Rename, cast and bound the sampling parameters in a body."""
    accepted = model.routes[route]
    _settle_constraint(body, route, accepted)
    if route in routes.GENERATING:
        _rename(body, route, accepted)
    for name, cast in _CASTS.items():
        if name in accepted and name in body:
            body[name] = cast.read(name, body[name])
    if "use_beam_search" in accepted and body.get("use_beam_search"):
        # The route would drop what a beam search cannot apply. It does read these two.
        read_by_route = {"temperature", "include_stop_str_in_output"}
        read_sampling({name: body[name] for name in body.keys() & SAMPLING_NAMES - read_by_route})
    for name in body.keys() & accepted & set(LENGTHS):
        _lower_length(body, name, model.context)


def _settle_constraint(body: dict[str, Any], route: str, accepted: frozenset[str]) -> None:
    """Leave at most one, as `structured_outputs`. The route reads a lone `response_format`."""
    names = [name for name in ("structured_outputs", *OLD_SPELLINGS) if name in body]
    if not names:
        return
    if "structured_outputs" not in accepted:
        raise InvalidRequest(f"{names[0]} is not offered by {route}", names[0])
    if "response_format" in body:
        names.append("response_format")
    constraints = Fields()
    for name in names:
        if constraint := read_constraint(name, body.pop(name)):
            constraints.add("structured_outputs", constraint, name)
    body |= constraints.values


def _rename(body: dict[str, Any], route: str, accepted: frozenset[str]) -> None:
    """Give each native parameter the route's name for it, or refuse it unless it is neutral."""
    strangers = body.keys() & SAMPLING_NAMES - accepted
    if route in (routes.CHAT, routes.COMPLETIONS):
        strangers.discard("best_of")  # The sample plan applies it.
    for typed in sorted(strangers):
        value, usual = body.pop(typed), OTHER_NAMES.get(typed, typed)
        name = usual if usual in accepted else _ROUTES_OWN_NAMES[route].get(usual)
        if typed == "do_sample":
            body |= {} if FLAG.read(typed, value) else {"temperature": 0}
        elif name in accepted:
            both = Fields()
            both.add(name, body.setdefault(name, value), name)
            both.add(name, value, typed)
        elif not is_neutral(typed, value):
            raise InvalidRequest(f"{typed} is not offered by {route}. Leave it out.", typed)


def _lower_length(body: dict[str, Any], name: str, context: int) -> None:
    """Lower a length to the context. The route would refuse more, and lowers the rest itself."""
    thinking = body.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    # Such a budget limits nothing. vLLM refuses it past the length, or with no reasoning parser.
    if isinstance(budget, int) and min(context, body[name] - 1) <= budget < body[name]:
        body["thinking"] = {"type": "adaptive"}
    body[name] = min(body[name], context)
