"""What one record of a data set means: its prompt, its own options, and what is only kept."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Self

from podllm.batch.reading import ambiguity, conversations, media
from podllm.batch.reading.ambiguity import AmbiguousRow
from podllm.batch.reading.columns import (
    CONVERSATION_COLUMNS,
    find_column,
    folded,
    listed,
    no_prompt_column,
    take,
)
from podllm.batch.reading.conversations import Turn
from podllm.batch.reading.lookup import AS_TEXT, is_result, locate, look_up
from podllm.batch.reading.media import Folder, Media
from podllm.batch.reading.requests import read_request, refuse_other_providers
from podllm.batch.reading.template import WRITE_BRACES, Template, as_text
from podllm.client.packing import TOOL_OPTIONS
from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, show
from podllm.fields.names import one_edit_away
from podllm.jobs.prompts import user_turn, with_system
from podllm.jobs.sampling import SAMPLING_NAMES

JOB_OPTIONS = ("apply_chat_template", "chat_template_kwargs", "return_token_ids")
NO_INSTRUCTION = "the row has no instruction."
_SYSTEM_COLUMNS = ("system", "system_prompt")
_QUESTION_COLUMNS = ("instruction", "question")
_OPTION_FIELDS = frozenset({"sampling_params", "model", *JOB_OPTIONS, *SAMPLING_NAMES})
_LONG_FIELDS = sorted(name for name in (*_OPTION_FIELDS, "prompt", "messages") if len(name) >= 6)


@dataclass(slots=True)
class Row:
    """One record of a data set, as a job and what its result keeps."""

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
        return self.column in _QUESTION_COLUMNS and isinstance(self.fields.get("prompt"), str)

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
            self.fields = media.replace_media(self.fields, Media.read)
        except OSError as error:
            self.problem = f"{error.filename} cannot be read: {error.strerror}."
        except InvalidRequest as error:
            self.problem = error.message


@dataclass(frozen=True)
class RowReader:
    """Makes rows of records, by the command's options or else by each record's own shape."""

    column: str | None = None
    template: Template | None = None
    system: str | None = None
    texts_only: bool = False
    """For embedding, where a conversation has no place."""
    row_options: bool | None = None
    """Whether columns with an option's name set it. Unset, only a JSON row that is a job's do."""
    folder: Folder | None = None

    def within(self, folder: Folder) -> Self:
        return replace(self, folder=folder)

    @property
    def template_columns(self) -> tuple[str, ...]:
        return self.template.columns if self.template else ()

    @property
    def named_column(self) -> str | None:
        """A column that the options name, and so a header must have."""
        return self.template.columns[0] if self.template else self.column

    @property
    def system_column(self) -> str | None:
        match = re.fullmatch(r"\{([^{}\"]+)\}", self.system or "")
        return match[1] if match else None

    def missing_column_message(self, names: Collection[str]) -> str | None:
        """Say why a record with these columns has no prompt, or return None."""
        if is_result(names):
            return None
        for column in self.template_columns:
            if locate(names, column) is None:
                unknown = f"the template has {{{column}}}, and no column is named so"
                return f"{unknown} (found: {listed(names)}). {WRITE_BRACES}"
        if self.system_column and locate(names, self.system_column) is None:
            return f"--system is {self.system}, and no column is named so (found: {listed(names)})."
        if self.column:
            return None if locate(names, self.column) else no_prompt_column(names, self.column)
        only_one = len(names) == 1 and not find_column(names, "id")
        cells = names if isinstance(names, Mapping) else dict.fromkeys(names)
        has_media = any(media.is_media_column(name, cell) for name, cell in cells.items())
        if self.template or only_one or has_media or find_column(names, None):
            return None
        return no_prompt_column(names, None)

    def from_table(self, values: Mapping[str, Any], only: str | None = None) -> Row:
        """Read a table's record. `only` is its one named column, if it has just one."""
        if len(values) == 1 and not find_column(values, "id"):
            (only,) = values
        return self._row(values, partial(self._read_by_names, in_table=True, only=only))

    def from_lmflow(self, instance: Any, column: str) -> Row:
        if not isinstance(instance, dict):
            return self.from_json(instance)
        return self._row(instance, partial(self._read_column, column=column))

    def from_json(self, value: Any) -> Row:
        if isinstance(value, str | list):
            return self._row({"prompt": value}, partial(self._read_prompt, name="prompt"))
        if not isinstance(value, dict):
            return Row(problem=f"a row must be a text or an object, got {show(value)}")
        if not self.named_column:
            line, usual = (
                {folded(key): cell for key, cell in value.items()},
                find_column(value, None),
            )
            if "custom_id" in line and usual is None:
                return _request(line)
            if usual == "input" and isinstance(value["input"], dict) and not is_result(value):
                beside = {key: cell for key, cell in value.items() if key != "input"}
                reader = replace(self, row_options=True)  # A whole job's are in its input.
                return reader._row(value["input"] | beside, reader._read_by_names)
        return self._row(value, self._read_by_names)

    def _row(self, record: Mapping[str, Any], read: Callable[[Row, dict[str, Any]], None]) -> Row:
        """Make a row. Whatever `read` does not take out of the record becomes its metadata."""
        row, others = Row(is_result=is_result(record)), dict(record)
        try:
            if row.is_result and (error := record.get("error")) and self.column != "input":
                cause = error.get("message") if isinstance(error, dict) else error
                raise InvalidRequest(f"it failed in the batch that wrote this file: {cause}")
            if (self.named_column or self.system_column) and (
                problem := self.missing_column_message(others)
            ):
                raise InvalidRequest(problem)
            if self.row_options:
                _take_options(row, others)
            if self.template:
                self._fill(row, others, self.template)
            elif self.column:
                self._read_column(row, others, self.column)
            else:
                read(row, others)
            if row.input in (None, "", []) and "audio" not in row.fields:
                raise InvalidRequest("the prompt is empty.")
            if not self.texts_only:
                self._add_system(row, others)
            elif not isinstance(row.input, str):
                got = media.replace_media(row.input or row.fields, Media.describe)
                raise InvalidRequest(f"--embed needs a text, got {show(got)}")
        except InvalidRequest as error:
            row.problem, row.is_ambiguous = error.message, isinstance(error, AmbiguousRow)
        _describe_media(row)
        _keep_metadata(row, media.without_media(others))
        return row

    def _fill(self, row: Row, others: dict[str, Any], template: Template) -> None:
        cells = {}
        for name in template.columns:
            cell = look_up(others, name)
            cells[name] = [] if name.endswith(AS_TEXT) else self._media(name, cell)
            cells[name] = cells[name] or [_text_of(name, cell)]
        pieces = template.fill(cells)
        if not conversations.as_content([piece for cell in cells.values() for piece in cell]):
            raise InvalidRequest("every cell that the template names is empty.")
        if not all(isinstance(piece, str) for piece in pieces):
            _send(row, conversations.as_content(pieces))
        elif any(media.kind_of_column(name) and cells[name] == [""] for name in cells):
            row.fields["messages"] = [user_turn("".join(pieces).strip())]  # As the other rows are.
        else:
            row.fields["prompt"] = "".join(pieces)

    def _media(self, column: str, cell: Any) -> list[Any]:
        return media.read_cell(column, cell, self.folder) if self.folder else []

    def _read_column(self, row: Row, others: dict[str, Any], column: str) -> None:
        """Read the prompt from one column. A number there is a text that lost its quotes."""
        if not (row.is_result or locate(others, column)):
            raise InvalidRequest(no_prompt_column(others, column))
        cell = look_up(others, column)
        name = find_column(others, column) or column
        if not (find_column([name], None) or column.endswith(AS_TEXT)) and (
            parts := self._media(name, cell)
        ):
            others.pop(name, None)
            _send(row, parts)
        else:
            others[name] = _text_of(name, cell) if type(cell) in (int, float, bytes) else cell
            self._read_prompt(row, others, name)

    def _read_by_names(
        self, row: Row, others: dict[str, Any], in_table: bool = False, only: str | None = None
    ) -> None:
        """Find the prompt by the names of the columns, and stop where they leave a doubt."""
        record = dict(others)
        refuse_other_providers(record)
        if self.row_options is None and not in_table:
            _take_options(row, others)
            _refuse_misspelt(row, others)
        else:
            _take_tools(row, others)
        options = dict(row.fields)
        name = _prompt_column(others, in_table) or only
        row.column = folded(name or "")
        if row.column == "instruction":
            _read_alpaca(row, others)
        elif name and in_table:
            self._read_column(row, others, name)
        elif name:
            self._read_prompt(row, others, name)
        if name != only or not name:
            sent = [one for one in record if one not in others and folded(one) not in options]
            self._complete(row, others, [one for one in sent if as_text(record[one])], record)
        if self.row_options is None:
            ambiguity.refuse_data_as_options(record, options)
            system = (
                None if self.system_column or self.texts_only else find_column(others, "system")
            )
            is_chat = "messages" in row.fields or row.column == "instruction"
            if system and others[system] and not (is_chat or ambiguity.is_job(record, options)):
                raise AmbiguousRow(
                    f'{system} may be the system prompt, or only data. Add --system "{{{system}}}" '
                    f'to send it. To keep it as data, add --no-row-options or --column "{name}".'
                )

    def _complete(
        self, row: Row, others: dict[str, Any], sent: list[str], order: Collection[str]
    ) -> None:
        """Add the row's media to its prompt. Stop if any other column may belong there too."""
        folder = self.folder or Folder("")
        kinds = {name: media.kind_of_cell(name, cell, folder) for name, cell in others.items()}
        found = [name for name, kind in kinds.items() if kind and folded(name) != "id"]
        own = [name for name in found if media.is_media_column(name, others[name])]
        if not row.column and not own:
            raise InvalidRequest(no_prompt_column(others, None))
        rest = {name: cell for name, cell in others.items() if name not in found}
        is_question = row.column in _QUESTION_COLUMNS or (
            not row.column and kinds[own[0]] != "audio"
        )
        prompt = conversations.last_question(row.input)
        parts = ambiguity.prompt_parts(rest, prompt, is_question=is_question)
        # Beside media, a `text` is as often the caption or the transcript as the prompt.
        if len(own) > 1 or row.column == "text" or row.follow_ups or self.texts_only:
            parts += own
        parts += [] if own else found
        if parts and own and row.column in ("", "text"):
            sent, parts = own[:1], [name for name in (*sent, *parts) if name != own[0]]
        if parts and sent:
            raise ambiguity.half_a_prompt(sent, parts, [*own, *(n for n in order if n not in own)])
        if own and not row.column:
            _send(row, self._media(own[0], others.pop(own[0])))
        elif own and row.input:
            turns = row.fields.get("messages") or [user_turn(as_text(row.fields.pop("prompt")))]
            row.fields["messages"] = turns
            conversations.attach(turns, self._media(own[0], others.pop(own[0])))

    def _read_prompt(self, row: Row, others: dict[str, Any], name: str) -> None:
        _read_prompt(row, others, name)
        for turn in row.fields.get("messages", ()):
            if self.folder and isinstance(turn.get("content"), list):
                turn["content"] = [media.read_part(part, self.folder) for part in turn["content"]]

    def _add_system(self, row: Row, others: dict[str, Any]) -> None:
        name = next(filter(None, (find_column(others, name) for name in _SYSTEM_COLUMNS)), None)
        own, common = None, self.system
        if self.system_column:
            own, common = look_up(others, self.system_column), None
            take(others, self.system_column)
        elif name and (not self.named_column if self.row_options is None else self.row_options):
            own = others.pop(name)
        elif name and others[name] and not find_column(self.template_columns, name):
            row.note = f'the column {name} is not sent. To send it, add --system "{{{name}}}".'
        if not (system := as_text(own) or common):
            return
        if row.fields.get("apply_chat_template") is False:
            raise InvalidRequest("a system turn needs the chat template, which the row turns off.")
        if recording := row.fields.pop("audio", None):
            row.fields["messages"] = [{"role": "user", "content": [recording]}]
        prompt = row.fields.get("messages") or row.fields["prompt"]
        turns = with_system(prompt, system, default=True)
        if as_text(own) and turns[0].get("content") != system:
            turns = with_system(turns, system, default=False)
        row.fields.pop("prompt", None)
        row.fields["messages"] = turns


def _send(row: Row, parts: list[Any]) -> None:
    """Make a user's turn of parts with media. A recording with no word to it is transcribed."""
    match parts:
        case [Media(kind="audio") as recording]:
            row.fields["audio"] = recording
        case _:
            row.fields["messages"] = [{"role": "user", "content": parts}]


def _text_of(column: str, cell: Any) -> str:
    if isinstance(cell, bytes):
        raise InvalidRequest(f"{column} holds bytes that are neither UTF-8 text nor known media.")
    return as_text(media.without_media(cell) if isinstance(cell, list | dict) else cell)


def _describe_media(row: Row) -> None:
    def describe(one: Media) -> dict[str, str]:
        row.media_bytes += max(one.size, 1)
        return one.describe()

    if "prompt" not in row.fields:
        described = media.replace_media(row.fields.get("audio") or row.input, describe)
        row.described = described if row.media_bytes else None


def _take_options(row: Row, others: dict[str, Any]) -> None:
    for key in list(others):
        if (name := folded(key)) in _OPTION_FIELDS and name not in row.fields:
            row.fields[name] = None if (cell := others.pop(key)) == "" else cell
    _take_tools(row, others)


def _take_tools(row: Row, others: dict[str, Any]) -> None:
    """Take the columns that only a conversation's chat template reads."""
    names = {folded(key): key for key in others}
    if tools := conversations.read_tools(others.get(names.get("tools", ""))):
        row.fields |= {name: take(others, name) for name in TOOL_OPTIONS if name in names}
        row.fields["tools"] = tools
    if FLAG.read("continue_final_message", take(others, "continue_final_message") or False):
        take(others, "add_generation_prompt")
        row.fields |= {"continue_final_message": True, "add_generation_prompt": False}


def _refuse_misspelt(row: Row, others: dict[str, Any]) -> None:
    names = {*row.fields, *map(folded, others)}
    for key in others:
        if (meant := _misspelt(folded(key))) and meant not in names:
            raise InvalidRequest(
                f"{key!r} looks like {meant!r} misspelt. If it is not, use --column."
            )


def _prompt_column(others: dict[str, Any], in_table: bool) -> str | None:
    prompt, messages = find_column(others, "prompt"), find_column(others, "messages")
    if prompt and messages:
        if others[prompt] and others[messages]:
            choices = "Choose with --column prompt or --column messages."
            raise AmbiguousRow(f"the row has both prompt and messages. {choices}")
        del others[prompt if others[messages] else messages]
    name = (None if in_table else find_column(others, "messages")) or find_column(others, None)
    # These are also usual names for a count or an id.
    if name and folded(name) in CONVERSATION_COLUMNS and len(others) > 1:
        name = name if isinstance(conversations.from_cell(others[name]), list) else None
    instruction = find_column(others, "instruction")
    if (
        name
        and instruction
        and folded(name) != "messages"
        and _is_alpaca(others, instruction, name)
    ):
        return instruction
    return name


def _is_alpaca(others: dict[str, Any], instruction: str, name: str) -> bool:
    """Whether the instruction is the prompt, and not the column `name`."""
    task, other = as_text(others[instruction]).strip(), as_text(others[name])
    if folded(name) in ("input", "instruction") or not other:
        return True
    if task in other:
        # Alpaca's own `text` is the whole example, with its answer.
        return bool(task) and folded(name) == "text" and _has_answer(others, other)
    raise AmbiguousRow(
        f"the row has both {instruction} and {name}, so its prompt is unclear. Choose one with "
        f'--column, or join them with --template "{{{instruction}}} {{{name}}}".'
    )


def _has_answer(others: dict[str, Any], text: str) -> bool:
    names = (find_column(others, name) for name in ("output", "response"))
    return any(as_text(others[name]).strip() in text for name in names if name)


def _read_alpaca(row: Row, others: dict[str, Any]) -> None:
    """Join the instruction and its input, which Dolly's data set calls `context`."""
    parts = [as_text(take(others, name)) for name in ("instruction", "input", "context")]
    if not parts[0].strip():
        raise InvalidRequest(NO_INSTRUCTION)
    prompt = "\n\n".join(part for part in parts if part.strip())
    history = find_column(others, "history")
    if prompt and history and isinstance(others[history], list):
        earlier = conversations.from_history(others.pop(history))
        if earlier:
            row.fields["messages"] = [*earlier, {"role": "user", "content": prompt}]
            return
    row.fields["prompt"] = prompt


def _read_prompt(row: Row, others: dict[str, Any], name: str) -> None:
    value = others.pop(name)
    if folded(name) in ("messages", *CONVERSATION_COLUMNS):
        value = conversations.from_cell(value)
    if not (isinstance(value, list) and value):
        row.fields["prompt"] = value
    elif folded(name) == "turns" and (questions := conversations.read_questions(value)):
        row.fields["messages"], row.follow_ups = questions[:1], questions[1:]
    elif len(value) == 1 and isinstance(value[0], list):
        others[name] = value[0]
        _read_prompt(row, others, name)
    elif isinstance(value[0], dict) or folded(name) == "messages":
        row.fields["messages"] = turns = conversations.read_turns(value)
        continues = row.fields.get("continue_final_message")
        if not continues and (reference := conversations.take_reference(turns)) is not None:
            others["reference" if "reference" not in others else "reference_turn"] = reference
        if turns and turns[-1]["role"] == "user" and not turns[-1].get("content"):
            raise InvalidRequest("the last user turn is empty.")
        if role := conversations.unknown_role(turns):
            row.note = f"a turn has the role {show(role)}, which a chat template may leave out."
    elif isinstance(value[0], str) and len(value) > 1:
        raise InvalidRequest(
            f"{name} is a list of {len(value)} texts. Give each a row or, if they are the turns "
            "of one conversation, call the column turns."
        )
    else:
        row.fields["prompt"] = value


def _request(line: dict[str, Any]) -> Row:
    row = Row(id=line["custom_id"], is_request=True, is_result=is_result(line))
    try:
        row.fields = read_request(line)
    except InvalidRequest as error:
        row.problem = error.message
    return row


@lru_cache(1024)
def _misspelt(name: str) -> str | None:
    return None if name in _LONG_FIELDS else one_edit_away(name, _LONG_FIELDS)


def _keep_metadata(row: Row, others: dict[str, Any]) -> None:
    row.id, row.metadata = take(others, "id"), others
    own = others.get("metadata")
    if isinstance(own, dict) and own.keys().isdisjoint(others):
        del others["metadata"]
        row.metadata = {**own, **others}
    elif own is not None and len(others) == 1:
        row.metadata = own
