"""An OpenAI job's chunks as the server-sent events that its HTTP client expects."""

import msgspec

from podllm.config import Settings
from podllm.errors import PodllmError
from podllm.jobs import sse
from podllm.jobs.shape import JobShape

_AS_TEXT = Settings(raw_openai_output=True)


class EventStream:
    """A chunk is SSE text or, with `RAW_OPENAI_OUTPUT=false`, a list of parsed events."""

    def __init__(self, route: str) -> None:
        self._shape = JobShape.of({"openai_route": route}, _AS_TEXT)
        self._last_text = ""

    def encode(self, chunks: list[bytes]) -> str:
        text = "".join(map(self._encode_chunk, chunks))
        self._last_text = text or self._last_text
        return text

    def ending(self, error: PodllmError | None) -> str:
        """Return the last event, `[DONE]` or the error, unless the worker has sent it."""
        if error is None:
            complete = self._shape.names_events or self._last_text.endswith(sse.DONE)
            return "" if complete else sse.DONE
        was_sent = sse.is_error(sse.last_event(self._last_text))
        return "" if was_sent else str(self._shape.error_chunk(error))

    def _encode_chunk(self, chunk: bytes) -> str:
        value: str | list[object] = msgspec.json.decode(chunk)
        if isinstance(value, str):
            return value
        return "".join(sse.encode(event, named=self._shape.names_events) for event in value)
