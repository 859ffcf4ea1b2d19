"""The fields of a native job's `input`."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, OBJECT, TEXT, Cast, expect, whole
from podllm.jobs.prompts import user_turn
from podllm.jobs.sampling import SAMPLING_NAMES
from podllm.jobs.stream import Batching
from podllm.jobs.unread import FOR_THE_MODEL, refuse_unread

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


class NativeInput(Batching):
    """A native job. The fields of `sampling_params` may also stand directly in it."""

    prompt: Annotated[list[str | list[int]] | None, _PROMPTS] = None
    """What to continue."""
    messages: Annotated[list[list[Message]] | None, _CONVERSATIONS] = None
    """A conversation in OpenAI's form, images and audio included."""
    sampling_params: Annotated[dict[str, Any], OBJECT] = Field(default={})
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

    @property
    def is_chat(self) -> bool:
        return self.messages is not None or self.apply_chat_template

    def list_prompts(self) -> list[Any]:
        """Return each text, list of token ids or, where `is_chat`, list of messages."""
        if self.chat_template_kwargs and not self.is_chat:
            name = "chat_template_kwargs"
            raise InvalidRequest(f"{name} needs messages or apply_chat_template", name)
        if self.prompt is None or not self.apply_chat_template:
            return self.prompt or self.messages or []
        if not all(isinstance(prompt, str) for prompt in self.prompt):
            name = "apply_chat_template"
            raise InvalidRequest(f"{name} needs a text prompt, got token ids", name)
        # An empty prompt stays what it is, to be refused as such.
        return [text and [user_turn(str(text))] for text in self.prompt]


_OWN_NAMES = {*NativeInput.model_fields, "batch_size"}
_KNOWN_NAMES = _OWN_NAMES | SAMPLING_NAMES
_PROMPT_LIKE = ("text", "input_ids", "inputs", "prompts", "prompt_token_ids")


@dataclass(frozen=True)
class SortedInput:
    """A job's `input`, split into its own fields, sampling parameters and unknown keys."""

    own: NativeInput
    parameters: dict[str, Any]
    """Sampling parameters that stood directly in `input`."""
    others: dict[str, Any]


def sort_input(job_input: dict[str, Any]) -> SortedInput:
    """Read the job's own fields, and set the rest aside."""
    given = {name: value for name, value in job_input.items() if value is not None}
    given.pop("metadata", None)
    others = {k: v for k, v in given.items() if k not in _KNOWN_NAMES}
    refuse_unread(given, _KNOWN_NAMES, FOR_THE_MODEL, "input")
    for name, other in (("prompt", "messages"), ("messages", "prompt")):
        if given.get(name) in ("", []) and given.get(other):  # A form sends every field.
            del given[name]
    own = NativeInput.read(given)
    if (own.prompt is None) == (own.messages is None):
        problem = "neither" if own.prompt is None else "both"
        if own.prompt is None and (meant := next((n for n in _PROMPT_LIKE if n in others), None)):
            problem += f". Rename {meant} to prompt."
        raise InvalidRequest(
            f"input must have either prompt or messages, and has {problem}", own.prompt_field
        )
    return SortedInput(own, {k: v for k, v in given.items() if k in SAMPLING_NAMES}, others)
