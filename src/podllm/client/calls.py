"""What a Generator's methods do, on the loop that its connection belongs to."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

from podllm.client.arguments import GeneratorRequest, RouteRequest
from podllm.client.connection import Connection, Report
from podllm.client.results import Answer, Sample, Stats, Usage, no_usage, to_samples
from podllm.errors import InvalidRequest, ServerError

_LONG_LIST = 16


class CallTimeout(ServerError, TimeoutError):
    """A call outlasted its `timeout`."""

    default_code = 504


class Calls:
    """Runs a Generator's requests, and keeps its statistics."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.stats = Stats()

    async def answer(self, request: GeneratorRequest, on_error: str) -> list[list[Sample]]:
        if on_error not in ("raise", "return"):
            message = f"on_error must be 'raise' or 'return', got {on_error!r}."
            raise InvalidRequest(message, "on_error")
        async with self._call(len(request.rows), request.timeout, on_error) as report:
            answers = await self._connection.answer(
                request.rows, on_answer=report, schema=request.schema
            )
        samples, before = [], 0
        for place, (answer, sampling) in enumerate(zip(answers, request.samplings, strict=True)):
            samples.append(to_samples(answer, place, sampling.n, before))
            before += len(samples[-1])
        return samples

    async def ask(self, request: RouteRequest) -> Any:
        """Return the route's value for each item, or only the value where one item was given."""
        values = [None] * len(request.items)
        async with self._call(len(values), request.timeout, "raise") as report:

            def keep(position: int, answer: Answer) -> None:
                report(position, answer)
                (values[position],) = answer.choices

            await self._connection.send(request.route.packs(request.items, request.options), keep)
        return values[0] if request.single else values

    async def stream(self, request: GeneratorRequest) -> AsyncGenerator[str, None]:
        began = time.monotonic()
        with self._counted() as usage:
            async with aclosing(self._connection.stream(request.rows[0], usage)) as pieces:
                while True:
                    # Each piece is read in a task of its own, which one timeout cannot span.
                    async with _time_limit(request.timeout, began):
                        piece = await anext(pieces, None)
                    if piece is None:
                        return
                    yield piece

    @asynccontextmanager
    async def _call(
        self, count: int, timeout: float | None, on_error: str
    ) -> AsyncIterator[Report]:
        """Count, time and show a call of `count` rows. Yield what hears of their answers."""
        with self._counted() as usage, _progress_bar(count) as advance:

            def report(position: int, answer: Answer) -> None:
                usage["input"] += answer.usage["input"]
                usage["output"] += answer.usage["output"]
                if answer.error and on_error == "raise":
                    if count > 1:
                        answer.error.add_note(f"It is the prompt at position {position}.")
                    raise answer.error
                advance()

            async with _time_limit(timeout, time.monotonic()):
                yield report

    @contextmanager
    def _counted(self) -> Iterator[Usage]:
        usage, began = no_usage(), time.monotonic()
        try:
            yield usage
        finally:
            self.stats = Stats(
                self.stats.calls + 1,
                self.stats.input_tokens + usage["input"],
                self.stats.output_tokens + usage["output"],
                self.stats.seconds + time.monotonic() - began,
            )


@asynccontextmanager
async def _time_limit(seconds: float | None, since: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds and since + seconds - time.monotonic()) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        message = f"The call outlasted its timeout of {seconds:g} s, and was cancelled."
        raise CallTimeout(message, "timeout") from None


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[], None]]:
    if total < _LONG_LIST or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        # Other threads of the caller may be printing.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("Answering", total=total)
        yield lambda: bar.advance(task)
