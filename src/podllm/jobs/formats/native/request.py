"""Reads a native job into a `Request` that the engine answers directly."""

from dataclasses import dataclass
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs import limits, routes
from podllm.jobs.conversation import settle_messages
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.formats.native.input import NativeInput, sort_input
from podllm.jobs.request import Request
from podllm.jobs.samples import plan_samples
from podllm.jobs.sampling import Sampling, read_sampling

_TOOL_NAMES = ("tools", "tool_choice")


@dataclass(frozen=True)
class NativeRequest(Request):
    own: NativeInput
    sampling: Sampling
    adapter: str | None
    warnings: list[str]


def read_native(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> NativeRequest:
    if routes.COMPLETIONS not in model.routes:
        raise InvalidRequest(
            f"The model {model.names[0]} does not answer a prompt or messages. "
            f"Send an OpenAI job to one of its routes: {', '.join(model.routes)}",
            "prompt",
        )
    given = sort_input(job_input)
    own = given.own
    for name in _TOOL_NAMES:
        if (given.others.get(name) or own.sampling_params.get(name) or "none") != "none":
            raise InvalidRequest(
                f"{name} is not for native jobs, whose text is raw. Send an OpenAI job "
                '("openai_route": "/v1/chat/completions"), or set use_openai_format.',
                name,
            )
    parameters = {k: v for k, v in own.sampling_params.items() if k not in _TOOL_NAMES}
    sampling, prompts = read_sampling(parameters, given.parameters), own.list_prompts()
    if own.messages:
        prompts = [settle_messages(chat, shows_calls=model.shows_calls) for chat in prompts]
    _check_against_model(sampling, model)
    served = [*model.names, *model.adapters]
    if own.model not in (None, *served) and not model.loads_adapters:
        wanted = f"model must be one of {', '.join(served)}"
        raise InvalidRequest(f"{wanted}, got {show(own.model)}", "model", 404)

    chats = list(filter(None, prompts)) if own.is_chat else None
    texts: dict[str, Any] = {"prompt": own.prompt, "messages": chats}
    texts["chat_template_kwargs"] = own.chat_template_kwargs
    has_temperature = "temperature" in sampling.model_fields_set
    temperature = sampling.temperature if has_temperature else model.default_temperature
    if sampling.max_tokens == 0:  # Empty answers are all alike, as greedy ones are.
        temperature = 0
    names = [name[:60] for name in given.others]
    unread = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    return NativeRequest(
        route=None,
        fields={name: value for name, value in texts.items() if value} | sampling.asked(),
        prompt_field=own.prompt_field,
        prompts=prompts,
        keep_last=_keep_last(sampling, settings, model.context),
        samples=plan_samples(
            sampling.n, sampling.best_of, temperature, beams=sampling.use_beam_search
        ),
        own=own,
        sampling=sampling,
        adapter=None if own.model in model.names else own.model,
        warnings=[f"Not fields of input, and so not read: {unread}"] if names else [],
    )


def _keep_last(sampling: Sampling, settings: Settings, context: int) -> int | None:
    """Return the most tokens that a prompt keeps. For -1, an answer takes at most half from it."""
    if (count := sampling.truncate_prompt_tokens) == -1:
        answer = min(sampling.max_tokens or settings.default_max_tokens, context // 2)
        # A length past the context asks only for whatever room the prompt leaves.
        count = context - (1 if (sampling.max_tokens or 0) >= context else answer)
    return count and min(count, context - 1)


def _check_against_model(sampling: Sampling, model: ModelInfo) -> None:
    """Refuse token ids and counts of logprobs that vLLM's routes would refuse for themselves."""
    for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
        limits.check_vocabulary(name, list(getattr(sampling, name)), model)
    limit = f"MAX_LOGPROBS ({model.max_logprobs})"
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(sampling, name) or 0) > model.max_logprobs:
            raise InvalidRequest(f"{name} must be at most {limit}, got {count}", name)
    if sampling.use_beam_search and 2 * sampling.width > model.max_logprobs:
        name = "best_of" if sampling.best_of else "n"
        wanted = f"In a beam search {name} must be at most half of {limit}"
        raise InvalidRequest(f"{wanted}, got {sampling.width}", name)
