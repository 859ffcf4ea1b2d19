"""What the handler needs from an engine."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from podllm.errors import PodllmError
from podllm.jobs.sampling import Sampling
from podllm.jobs.service import Lifecycle
from podllm.system import strict_json


@dataclass(slots=True)
class Delta:
    """What is new in one sample."""

    index: int
    """From the engine, the sample's number; in a chunk, the choice's."""
    text: str = ""
    tokens: int = 0
    lists: dict[str, list[Any]] = field(default_factory=dict)
    """`token_ids`, `logprobs` and the other fields of a choice that have an entry per token."""
    finish_reason: str | None = None
    error: PodllmError | None = None
    parts: dict[str, str] = field(default_factory=dict)
    """A whole answer's `reasoning` and `content`, where a parser has found reasoning."""
    cached_tokens: int = 0
    attention_density: float | None = None
    """The share of the prompt's attention that was computed, with sparse attention on."""
    first_token_at: float | None = None
    """On the monotonic clock, for an answer that comes whole."""

    @property
    def divisible(self) -> bool:
        return len(self.text) > 1 or any(len(values) > 1 for values in self.lists.values())

    def size(self) -> int:
        """Return its bytes in a chunk, where the text stands twice."""
        size = 2 * len(strict_json.dumps_plain(self.text))
        if self.lists:
            size += sum(len(strict_json.dumps_plain(values)) for values in self.lists.values())
        if self.parts:
            size += len(strict_json.dumps_plain(self.parts))
        return size + (len(self.error.text()) if self.error else 0)

    def halves(self) -> tuple["Delta", "Delta"]:
        """Return two deltas that join to this one."""
        cut = len(self.text) // 2
        heads = {name: values[: len(values) // 2] for name, values in self.lists.items()}
        tails = {name: values[len(values) // 2 :] for name, values in self.lists.items()}
        head = Delta(self.index, self.text[:cut], self.tokens // 2, heads)
        tail = replace(self, text=self.text[cut:], tokens=self.tokens - head.tokens, lists=tails)
        return head, tail


@dataclass(frozen=True)
class ModelInfo:
    names: Sequence[str]
    """What it is served as; the first is the usual one."""
    adapters: Sequence[str]
    context: int
    vocabulary: int
    longest_token: int
    """In characters, which bounds a text's tokens without tokenizing it."""
    max_logprobs: int
    max_sequences: int
    """How many the engine runs at once."""
    default_temperature: float
    output_cap: int | None
    """The operator's limit on any answer's tokens."""
    steps_may_merge: bool
    """Whether `JobScope.hold` may be used: a reasoning parser has to see every step."""
    routes: Mapping[str, frozenset[str]]
    """The routes that it can serve, each with the fields of its body."""
    shows_tools: bool = True
    """Whether the chat template has a place for a request's `tools`."""
    shows_calls: bool = True
    """Whether it has one for the tool calls of earlier turns."""
    parses_tools: bool = True
    """Whether a parser reads tool calls out of answers."""
    tool_types: tuple[str, ...] = ("function", "custom", "namespace")
    """The types of tool that `/v1/responses` shows to the model."""
    uses_harmony: bool = False
    """Whether conversations are rendered in gpt-oss's format, with no chat template."""
    loads_adapters: bool = False
    """Whether the engine looks for adapters that `adapters` lacks, and refuses those it cannot."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """Where the `model`, the `tokenizer` and each `adapter NAME` were loaded from."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    template_values: dict[str, Any] | None = None


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Rendered:
    """A prompt after its chat template and tokenizer."""

    token_ids: Sequence[int]
    payload: Any = None
    """The engine's own form, with any media."""
    chat: Any = None
    """The engine's form of the conversation that it was rendered from."""


@dataclass(frozen=True)
class Response:
    status: int
    content_type: str
    body: AsyncIterator[bytes]


@dataclass(frozen=True)
class HeldStep:
    """One engine step of a stream, kept back so that it can merge with the next."""

    tokens: int
    characters: int
    last: bool
    release: Callable[[], None]
    """Passes on all the steps held so far, as one."""


@dataclass(eq=False)
class JobScope:
    """Ties the engine's requests to their job, also those that vLLM's own routes make."""

    usage: dict[str, int] = field(default_factory=lambda: {"input": 0, "output": 0})
    """The engine counts tokens here."""
    hold: Callable[[HeldStep], None] | None = None
    """If set, the engine holds each step of a stream back, and calls this with it."""
    gathered: Callable[[int, int], None] | None = None
    """Called with the counts of tokens and logprobs when an unstreamed answer ends."""
    scoring: Callable[[int], None] | None = None
    """Called with the count of prompt logprobs that a request asks for. It may refuse them."""
    parses_reasoning: bool = False
    """Whether whole answers get `Delta.parts`."""
    uncounted: set[Callable[[], int]] = field(default_factory=set)
    """For each running request that reports only at its end, the tokens that it has made."""

    def usage_so_far(self) -> dict[str, int]:
        return self.usage | {"output": self.usage["output"] + sum(n() for n in self.uncounted)}


current_job: ContextVar[JobScope] = ContextVar("current_job")
current_trace: ContextVar[Mapping[str, str] | None] = ContextVar("current_trace", default=None)
"""The caller's `traceparent` and `tracestate`, for the engine's own tracing."""
wrap_salt: ContextVar[str | None] = ContextVar("wrap_salt", default=None)
"""The `cache_salt` that the wrap gave the job."""


class Engine(Lifecycle, Protocol):
    """Renders and generates. Its calls raise `InvalidRequest` or `ServerError`."""

    @property
    def model(self) -> ModelInfo:
        """Known once started."""

    async def render(self, prompt: Prompt, keep_last: int | None) -> Rendered:
        """Apply the chat template, fetch media and tokenize."""

    def generate(
        self, prompt: Rendered, sampling: Sampling, adapter: str | None, *, stream: bool
    ) -> AsyncGenerator[Delta, None]:
        """Generate `sampling.n` samples, or beams in order. Closing it stops them."""

    async def validate(self, constraint: dict[str, Any], text: str) -> str | None:
        """Return how a finished answer breaks its schema, in words that follow "The answer"."""

    def call(
        self, method: str, route: str, body: dict[str, Any]
    ) -> AbstractAsyncContextManager[Response]:
        """Answer an OpenAI route. Leaving the block stops the generation."""
