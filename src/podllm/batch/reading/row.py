"""One record of a data set, as a job and what its result keeps."""

from dataclasses import dataclass, field
from typing import Any

from podllm.batch.reading import media
from podllm.batch.reading.columns import QUESTION_COLUMNS, take
from podllm.batch.reading.conversations import Turn
from podllm.batch.reading.media import Media
from podllm.errors import InvalidRequest

JOB_OPTIONS = ("apply_chat_template", "chat_template_kwargs", "return_token_ids")


@dataclass(slots=True)
class Row:
    fields: dict[str, Any] = field(default_factory=dict)
    """A native job's input or, with `is_request`, an OpenAI job's."""
    id: Any = None
    metadata: Any = field(default_factory=dict)
    follow_ups: list[Turn] = field(default_factory=list)
    """User turns that are each sent once the one before has its answer."""
    problem: str | None = None
    """Why the row cannot be sent."""
    is_ambiguous: bool = False
    """Whether the problem is that it has two meanings, which stops the whole batch."""
    note: str | None = None
    """What its reader may not expect."""
    is_request: bool = False
    is_result: bool = False
    """Whether the record is of an earlier batch's output."""
    column: str = ""
    """Where its prompt was found, if no option named it."""
    media_bytes: int = 0
    described: Any = None
    """Its input with a description in place of each picture or recording, if it has any."""
    index: int = 0
    position: int = 0
    """Among the rows of this run, which may be only some of the data set's."""
    place: str = ""

    @property
    def is_question(self) -> bool:
        """Whether it is a user's turn for a model that has a chat template."""
        return self.column in QUESTION_COLUMNS and isinstance(self.fields.get("prompt"), str)

    @property
    def input(self) -> Any:
        if self.described:
            return self.described
        if self.follow_ups:
            return [*self.fields["messages"], *self.follow_ups]
        return self.fields.get("messages") or self.fields.get("prompt")

    def load_media(self) -> None:
        """Replace each picture and recording with its bytes. This blocks."""
        if not self.media_bytes:
            return
        try:
            self.fields = media.replace_media(self.fields, lambda one: one.part or one.read())
        except OSError as error:
            self.problem = f"{error.filename} cannot be read: {error.strerror}."
        except InvalidRequest as error:
            self.problem = error.message

    def send(self, parts: list[Any]) -> None:
        """Make a user's turn of parts with media. A recording with no word to it is transcribed."""
        match parts:
            case [Media(kind="audio") as recording]:
                self.fields["audio"] = recording
            case _:
                self.fields["messages"] = [{"role": "user", "content": parts}]

    def keep(self, others: dict[str, Any]) -> None:
        """Set what its result keeps: its input and the other columns, without their media."""

        def describe(one: Media) -> dict[str, str]:
            self.media_bytes += max(one.size, 1)
            return one.describe()

        if "prompt" not in self.fields:
            described = media.replace_media(self.fields.get("audio") or self.input, describe)
            self.described = described if self.media_bytes else None
        others = media.without_media(others)
        self.id, self.metadata = take(others, "id"), others
        own = others.get("metadata")
        if isinstance(own, dict) and own.keys().isdisjoint(others):
            del others["metadata"]
            self.metadata = {**own, **others}
        elif own is not None and len(others) == 1:
            self.metadata = own
