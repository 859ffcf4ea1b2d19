"""The fields of a native job's `input`."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields import casts
from podllm.fields.casts import FLAG, OBJECT, TEXT, Cast, expect, number, show, whole
from podllm.fields.names import Fields, one_edit_away
from podllm.jobs import limits
from podllm.jobs.engine_protocol import Conversation, ModelInfo, Prompt
from podllm.jobs.sampling import SAMPLING_NAMES, Sampling, read_sampling

Message = dict[str, Any]


def _to_prompts(value: Any) -> list[str | list[int]]:
    if isinstance(value, str):
        return [value]
    expect(isinstance(value, list) and value)
    prompts = value if isinstance(value[0], str | list) else [value]
    return [prompt if isinstance(prompt, str) else _to_token_ids(prompt) for prompt in prompts]


def _to_token_ids(value: Any) -> list[int]:
    # Among prompts, "7" is a text.
    expect(isinstance(value, list) and not any(isinstance(item, str) for item in value))
    return [item if type(item) is int else whole().convert(item) for item in value]


def _to_conversations(value: Any) -> list[list[Message]]:
    expect(isinstance(value, list) and value)
    conversations = value if isinstance(value[0], list) else [value]
    for messages in conversations:
        expect(isinstance(messages, list) and messages)
        expect(all(isinstance(one, dict) and isinstance(one.get("role"), str) for one in messages))
    return list(conversations)


_PROMPTS = Cast("a text, a list of token ids, or a list of either", _to_prompts)
_CONVERSATIONS = Cast(
    "a list of objects with a role and content, or a list of such lists", _to_conversations
)


class Batching(BaseModel):
    """A streamed job's own chunking."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    min_batch_size: Annotated[int | None, whole(1)] = None
    """Tokens in the first chunk, and the fewest in any but the last."""
    max_batch_size: Annotated[int | None, whole(1)] = None
    """The most tokens in a chunk. Also `batch_size`."""
    batch_size_growth_factor: Annotated[float | None, number(1, 1000000)] = None
    """How fast chunks grow from the minimum to the maximum."""


class NativeInput(Batching):
    """A native job. The fields of `sampling_params` may also stand directly in it."""

    prompt: Annotated[list[str | list[int]] | None, _PROMPTS] = None
    """What to continue."""
    messages: Annotated[list[list[Message]] | None, _CONVERSATIONS] = None
    """A conversation in OpenAI's form, images and audio included."""
    sampling_params: Annotated[dict[str, Any], OBJECT] = {}
    """How to generate. It may be JSON text."""
    apply_chat_template: Annotated[bool, FLAG] = False
    """Treat each text prompt as one user turn."""
    chat_template_kwargs: Annotated[dict[str, Any] | None, OBJECT] = None
    """Values for the chat template."""
    stream: Annotated[bool, FLAG] = False
    """Send chunks as they come."""
    model: Annotated[str | None, TEXT] = None
    """The served name, or a LoRA adapter's."""
    return_token_ids: Annotated[bool, FLAG] = False
    """Add `token_ids` to each choice."""
    use_openai_format: Annotated[bool | None, FLAG] = None
    """Overrides `OUTPUT_FORMAT`, either way."""

    @property
    def prompt_field(self) -> str:
        return "prompt" if self.messages is None else "messages"


_OWN_NAMES = {name: name for name in NativeInput.model_fields} | {"batch_size": "max_batch_size"}
_GUESSABLE = sorted(name for name in {*_OWN_NAMES, *SAMPLING_NAMES} if len(name) >= 6)
_PROMPT_LIKE = ("text", "input_ids", "inputs", "prompts", "prompt_token_ids")
_TOOL_NAMES = ("tools", "tool_choice")


@dataclass(frozen=True)
class SortedInput:
    """A job's `input`, split into its own fields, sampling parameters and unknown keys."""

    own: NativeInput
    parameters: dict[str, Any]
    """Sampling parameters that stood directly in `input`."""
    others: dict[str, Any]


@dataclass(frozen=True)
class NativeRequest:
    """A native job, read and checked."""

    own: NativeInput
    prompts: list[Prompt]
    sampling: Sampling
    adapter: str | None
    warnings: list[str]


def read_batching(job_input: dict[str, Any]) -> Batching:
    return _read_own(Batching, job_input)


def sort_input(job_input: dict[str, Any]) -> SortedInput:
    """Read the job's own fields, and set the rest aside."""
    given = {name: value for name, value in job_input.items() if value is not None}
    given.pop("metadata", None)
    others = {k: v for k, v in given.items() if k not in _OWN_NAMES and k not in SAMPLING_NAMES}
    for name in others:
        if meant := one_edit_away(name, (known for known in _GUESSABLE if known not in given)):
            raise InvalidRequest(f"{show(name)} is not a field of input. Is it {meant}?", name)
    for name, other in (("prompt", "messages"), ("messages", "prompt")):
        if given.get(name) in ("", []) and given.get(other):  # A form sends every field.
            del given[name]
    own = _read_own(NativeInput, given)
    if (own.prompt is None) == (own.messages is None):
        problem = "neither" if own.prompt is None else "both"
        if own.prompt is None and (meant := next((n for n in _PROMPT_LIKE if n in others), None)):
            problem += f". Rename {meant} to prompt."
        raise InvalidRequest(
            f"input must have either prompt or messages, and has {problem}", own.prompt_field
        )
    return SortedInput(own, {k: v for k, v in given.items() if k in SAMPLING_NAMES}, others)


def read_native(job_input: dict[str, Any], settings: Settings, model: ModelInfo) -> NativeRequest:
    if "/v1/completions" not in model.routes:
        raise InvalidRequest(
            f"The model {model.names[0]} does not answer a prompt or messages. "
            f"Send an OpenAI job to one of its routes: {', '.join(model.routes)}",
            "prompt",
        )
    fields = sort_input(job_input)
    own = fields.own
    parameters = {k: v for k, v in own.sampling_params.items() if k not in _TOOL_NAMES}
    for name in _TOOL_NAMES:
        if (fields.others.get(name) or own.sampling_params.get(name) or "none") != "none":
            raise InvalidRequest(
                f"{name} is not for native jobs, whose text is raw. Send an OpenAI job "
                '("openai_route": "/v1/chat/completions"), or set use_openai_format.',
                name,
            )
    sampling = read_sampling(parameters, fields.parameters)
    prompts = list_prompts(own)
    limits.check_sequences(own.prompt_field, len(prompts), sampling.width, settings)
    limits.check_schema_size("structured_outputs", sampling.structured_outputs, settings)
    for name in ("prompt", "messages", "chat_template_kwargs"):
        limits.check_values(name, getattr(own, name))
    for name, value in sampling.asked().items():
        limits.check_values(name, value)
        if name != "structured_outputs":
            limits.check_parameter_size(name, value)
    for messages in own.messages or ():
        limits.check_objects("messages", messages)
    limits.check_text_size("chat_template_kwargs", own.chat_template_kwargs, model)
    _check_against_model(sampling, model)
    served = [*model.names, *model.adapters]
    if own.model not in (None, *served) and not model.loads_adapters:
        wanted = f"model must be one of {', '.join(served)}"
        raise InvalidRequest(f"{wanted}, got {show(own.model)}", "model", 404)
    adapter = None if own.model in model.names else own.model
    names = [name[:60] for name in fields.others]
    unread = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    warnings = [f"Not fields of input, and so not read: {unread}"] if names else []
    return NativeRequest(own, prompts, sampling, adapter, warnings)


def list_prompts(own: NativeInput) -> list[Prompt]:
    values = own.chat_template_kwargs
    if own.messages is not None:
        return [Conversation(messages, values) for messages in own.messages]
    prompts = own.prompt or []
    if not own.apply_chat_template:
        if values:
            raise InvalidRequest(
                "chat_template_kwargs needs messages or apply_chat_template", "chat_template_kwargs"
            )
        return list(prompts)
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InvalidRequest(
            "apply_chat_template needs a text prompt, got token ids", "apply_chat_template"
        )
    # An empty prompt stays what it is, to be refused as such.
    return [text and Conversation([{"role": "user", "content": text}], values) for text in prompts]


def _read_own(model: type[casts.Model], job_input: dict[str, Any]) -> casts.Model:
    fields = Fields()
    for typed, name in _OWN_NAMES.items():
        value = job_input.get(typed)
        if name in model.model_fields and value is not None:
            is_size = name == "max_batch_size"  # Two names, so "5" and 5 must compare equal.
            fields.add(name, whole(1).read(typed, value) if is_size else value, typed)
    least, most = fields.values.get("min_batch_size"), fields.values.get("max_batch_size")
    own = casts.read_model(model, fields.values, fields.typed)
    if least is not None and most is not None and whole(1).convert(least) > most:
        raise InvalidRequest(
            f"min_batch_size must be at most max_batch_size ({most}), got {least}", "min_batch_size"
        )
    return own


def _check_against_model(sampling: Sampling, model: ModelInfo) -> None:
    for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
        check_vocabulary(name, list(getattr(sampling, name)), model)
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(sampling, name) or 0) > model.max_logprobs:
            raise InvalidRequest(
                f"{name} must be at most MAX_LOGPROBS ({model.max_logprobs}), got {count}", name
            )
    if sampling.use_beam_search and 2 * sampling.width > model.max_logprobs:
        name = "best_of" if sampling.best_of else "n"
        raise InvalidRequest(
            f"In a beam search {name} must be at most half of MAX_LOGPROBS "
            f"({model.max_logprobs}), got {sampling.width}",
            name,
        )


def check_vocabulary(name: str, token_ids: list[int], model: ModelInfo) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < model.vocabulary:
            raise InvalidRequest(
                f"{name} holds the token id {token_id}, and the model's are 0 to "
                f"{model.vocabulary - 1}",
                name,
            )
