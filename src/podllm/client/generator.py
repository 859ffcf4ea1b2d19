"""A function from prompts to answers, on this machine or on an endpoint."""

import contextlib
import functools
import inspect
import os
import weakref
from collections import abc
from typing import Any, Literal, ParamSpec, Self, TypeVar, cast

from podllm.client.arguments import GeneratorRequest, RouteRequest, engine_options, field_for
from podllm.client.background import Background
from podllm.client.calls import Calls
from podllm.client.connection import Connection, connect
from podllm.client.local import LocalEngine
from podllm.client.results import Sample, Stats
from podllm.client.routes import DETOKENIZE, EMBED, RERANK, TOKENIZE
from podllm.errors import InvalidRequest
from podllm.fields.casts import TEXT
from podllm.jobs.wrap import Wrap
from podllm.jobs.wrap.loading import RUNS_IN_WORKER

Prompt = str | abc.Sequence[int]
Prompts = Prompt | abc.Iterable[Prompt]
Conversation = abc.Sequence[abc.Mapping[str, Any]]
Conversations = Conversation | abc.Iterable[Conversation]
Texts = str | abc.Iterable[str]
Audio = str | os.PathLike[str] | bytes
OnError = Literal["raise", "return"]
P = ParamSpec("P")
T = TypeVar("T")
_Work = abc.Coroutine[Any, Any, T]


def _blocking(prepare: abc.Callable[P, _Work[T]]) -> abc.Callable[P, T]:
    """Make a method that reads its arguments in the caller's thread, and waits for the work."""

    @functools.wraps(prepare)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return cast(Generator, args[0])._background.run(prepare(*args, **kwargs))

    return method


def _awaitable(blocking: abc.Callable[P, T]) -> abc.Callable[P, _Work[T]]:
    """Make the twin for `await` of a `_blocking` method."""

    prepare: abc.Callable[P, _Work[T]] = inspect.unwrap(blocking)

    @functools.wraps(prepare)
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return await cast(Generator, args[0])._background.run_async(prepare(*args, **kwargs))

    return method


class Generator:
    """Loads `model` in a child process. Its options are podllm's settings, in lower case.

    Any thread and any event loop may use one Generator, and their calls share the engine's batches.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        wrap: Wrap | str | None = None,
        **options: Any,
    ) -> None:
        """`wrap`, a function or `"module:function"`, runs around every job, in that process."""
        engine = LocalEngine(engine_options({"model": model, **options}), wrap=wrap)
        self._attach(engine.connect(), engine.close)

    @classmethod
    def connect(cls, endpoint: str, api_key: str | None = None, *, wrap: None = None) -> Self:
        """Use a deployed endpoint, by its name, id or URL.

        The key defaults to `RUNPOD_API_KEY` on RunPod, and to `PODLLM_API_KEY` anywhere else.
        """
        if wrap is not None:
            raise InvalidRequest(
                f"wrap cannot go with a deployed endpoint. {RUNS_IN_WORKER}", "wrap"
            )
        generator = cls.__new__(cls)
        connection = connect(endpoint, api_key)
        generator._attach(connection, connection.report_uncancelled)
        return generator

    def _attach(self, connection: Connection, free: abc.Callable[[], None]) -> None:
        self._calls = Calls(connection)
        self._background = Background()
        self._close = weakref.finalize(self, self._background.close, connection.close, free)

    @property
    def stats(self) -> Stats:
        return self._calls.stats

    @_blocking
    def generate(
        self,
        prompts: Prompts,
        sampling_params: Any = None,
        *,
        on_error: OnError = "raise",
        **options: Any,
    ) -> _Work[list[list[Sample]]]:
        """Continue each prompt. The result is `samples[prompt][sample]`."""
        options["sampling_params"] = sampling_params
        return self._calls.answer(GeneratorRequest.read("prompt", prompts, options), on_error)

    @_blocking
    def chat(
        self,
        conversations: Conversations,
        sampling_params: Any = None,
        *,
        on_error: OnError = "raise",
        **options: Any,
    ) -> _Work[list[list[Sample]]]:
        """Answer each conversation. The result is `samples[conversation][sample]`."""
        options["sampling_params"] = sampling_params
        request = GeneratorRequest.read("messages", conversations, options)
        return self._calls.answer(request, on_error)

    @_blocking
    def embed(self, texts: Texts, **options: Any) -> _Work[list[list[float]]]:
        """Return a vector for each text, from an embedding model."""
        return self._calls.ask(RouteRequest.read(EMBED, "texts", texts, options))

    @_blocking
    def rerank(self, query: str, documents: Texts, **options: Any) -> _Work[list[float]]:
        """Return each document's score for the query, in the order given."""
        request = RouteRequest.read(RERANK, "documents", documents, options)
        request.options["query"] = TEXT.read("query", query)
        return self._calls.ask(request)

    @_blocking
    def transcribe(self, audio: Audio | abc.Iterable[Audio], **options: Any) -> _Work[Any]:
        """Return the text of a recording, given as a path or as bytes, or of each of many."""
        return self._calls.ask(RouteRequest.of_audio(audio, options))

    @_blocking
    def tokenize(self, texts: Texts | Conversations, **options: Any) -> _Work[Any]:
        """Return the ids that the model sees for a text or a conversation, or for each of many."""
        return self._calls.ask(RouteRequest.read(TOKENIZE, "texts", texts, options))

    @_blocking
    def detokenize(self, token_ids: abc.Iterable[Any], **options: Any) -> _Work[Any]:
        """Return the text of a list of token ids, or of each of a list of those."""
        return self._calls.ask(RouteRequest.read(DETOKENIZE, "token_ids", token_ids, options))

    async_generate = _awaitable(generate)
    async_chat = _awaitable(chat)
    async_embed = _awaitable(embed)
    async_rerank = _awaitable(rerank)
    async_transcribe = _awaitable(transcribe)
    async_tokenize = _awaitable(tokenize)
    async_detokenize = _awaitable(detokenize)

    def stream(
        self, prompt: Prompt | Conversation, **options: Any
    ) -> abc.Generator[str, None, None]:
        """Yield one answer's text as it is made. Closing or dropping this stops the generation."""
        return self._relay(self._pieces(prompt, options))

    def async_stream(
        self, prompt: Prompt | Conversation, **options: Any
    ) -> abc.AsyncGenerator[str, None]:
        return self._async_relay(self._pieces(prompt, options))

    def close(self) -> None:
        """Cancel what is running, and end a local engine's processes."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, prompt: Any, options: dict[str, Any]) -> abc.AsyncGenerator[str, None]:
        field = field_for(prompt)
        request = GeneratorRequest.read(field, prompt, options)
        request.refuse_samples("stream")
        for name in ("schema", "tools"):
            if options.get(name):
                raise InvalidRequest(f"stream gives plain text, so it takes no {name}.", name)
        if len(request.prompts) != 1:
            message = f"stream takes one prompt or one conversation, got {len(request.prompts)}."
            raise InvalidRequest(message, field)
        return self._calls.stream(request)

    def _relay(self, pieces: abc.AsyncGenerator[str, None]) -> abc.Generator[str, None, None]:
        try:
            while (piece := self._background.run(_next(pieces))) is not None:
                yield piece
        finally:
            self._background.clean_up(_close(pieces))

    async def _async_relay(
        self, pieces: abc.AsyncGenerator[str, None]
    ) -> abc.AsyncGenerator[str, None]:
        try:
            while (piece := await self._background.run_async(_next(pieces))) is not None:
                yield piece
        finally:
            await self._background.clean_up_async(_close(pieces))


async def _next(pieces: abc.AsyncGenerator[str, None]) -> str | None:
    return await anext(pieces, None)


async def _close(pieces: abc.AsyncGenerator[str, None]) -> None:
    # After a second Ctrl-C it is still closing from the first.
    with contextlib.suppress(RuntimeError):
        await pieces.aclose()
