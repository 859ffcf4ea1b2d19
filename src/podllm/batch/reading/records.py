"""What one record of a data set means: its prompt, its own options, and what is only kept."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from podllm.batch.reading import conversations
from podllm.batch.reading.columns import (
    CONVERSATION_COLUMNS,
    find_column,
    folded,
    listed,
    no_prompt_column,
    take,
)
from podllm.batch.reading.conversations import Turn
from podllm.batch.reading.template import WRITE_BRACES, Template, as_text
from podllm.client.packing import TOOL_OPTIONS
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.names import one_edit_away
from podllm.jobs.prompts import with_system
from podllm.jobs.routes import OFFERED
from podllm.jobs.sampling import SAMPLING_NAMES

JOB_OPTIONS = ("apply_chat_template", "chat_template_kwargs", "return_token_ids")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_REQUEST_FIELDS = ("custom_id", "method", "url", "body")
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
    index: int = 0
    position: int = 0
    """Among the rows of this run, which may be only some of the data set's."""
    place: str = ""

    @property
    def input(self) -> Any:
        if self.follow_ups:
            return [*self.fields["messages"], *self.follow_ups]
        return self.fields.get("messages") or self.fields.get("prompt")


class _AmbiguousRow(InvalidRequest):
    pass


@dataclass(frozen=True)
class RowReader:
    """Makes rows of records, by the command's options or else by each record's own shape."""

    column: str | None = None
    template: Template | None = None
    system: str | None = None
    texts_only: bool = False
    """For embedding, where a conversation has no place."""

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
        for column in self.template_columns:
            if find_column(names, column) is None:
                unknown = f"the template has {{{column}}}, and no column is named so"
                return f"{unknown} (found: {listed(names)}). {WRITE_BRACES}"
        if self.system_column and find_column(names, self.system_column) is None:
            return f"--system is {self.system}, and no column is named so (found: {listed(names)})."
        only_one = len(names) == 1 and not self.column and not find_column(names, "id")
        if self.template or only_one or find_column(names, self.column):
            return None
        return no_prompt_column(names, self.column)

    def from_table(self, values: Mapping[str, Any], only: str) -> Row:
        """Read a table's record, which sets no option. `only` is the fallback prompt column."""
        return self._row(values, lambda row, others: _read_shape(row, others, only))

    def from_lmflow(self, instance: Any, column: str) -> Row:
        if not isinstance(instance, dict):
            return self.from_json(instance)
        return self._row(instance, lambda row, others: _read_column(row, others, column))

    def from_json(self, value: Any) -> Row:
        if isinstance(value, str | list):
            return self._row({"prompt": value}, _read_job)
        if not isinstance(value, dict):
            return Row(problem=f"a row must be a text or an object, got {show(value)}")
        names = {folded(key): key for key in value}
        if not self.named_column:
            if "custom_id" in names and find_column(value, None) is None:
                return _request({name: value.get(names.get(name)) for name in _REQUEST_FIELDS})
            if isinstance(value.get("input"), dict) and find_column(value, None) == "input":
                whole_job = dict(value)
                value = {**whole_job.pop("input"), **whole_job}
        return self._row(value, _read_job)

    def _row(self, record: Mapping[str, Any], read: Callable[[Row, dict[str, Any]], None]) -> Row:
        """Make a row. Whatever `read` does not take out of the record becomes its metadata."""
        row, others = Row(), dict(record)
        try:
            if (self.named_column or self.system_column) and (
                problem := self.missing_column_message(others)
            ):
                raise InvalidRequest(problem)
            if self.template:
                _fill(row, others, self.template)
            elif self.column:
                _read_column(row, others, self.column)
            else:
                read(row, others)
            if row.input in (None, "", []):
                raise InvalidRequest("the prompt is empty.")
            if not self.texts_only:
                self._add_system(row, others)
            elif not isinstance(row.input, str):
                raise InvalidRequest(f"--embed needs a text, got {show(row.input)}")
        except InvalidRequest as error:
            row.problem, row.is_ambiguous = error.message, isinstance(error, _AmbiguousRow)
        _keep_metadata(row, others)
        return row

    def _add_system(self, row: Row, others: dict[str, Any]) -> None:
        name = next(filter(None, (find_column(others, name) for name in _SYSTEM_COLUMNS)), None)
        own, common = None, self.system
        if self.system_column:
            own, common = take(others, self.system_column), None
        elif name and not self.named_column:
            own = others.pop(name)
        elif name and others[name] and not find_column(self.template_columns, name):
            row.note = f'the column {name} is not sent. To send it, add --system "{{{name}}}".'
        if not (system := as_text(own) or common):
            return
        if row.fields.get("apply_chat_template") is False:
            raise InvalidRequest("a system turn needs the chat template, which the row turns off.")
        prompt = row.fields.get("messages") or row.fields["prompt"]
        turns = with_system(prompt, system, default=True)
        if as_text(own) and turns[0].get("content") != system:
            turns = with_system(turns, system, default=False)
        row.fields.pop("prompt", None)
        row.fields["messages"] = turns


def _fill(row: Row, others: dict[str, Any], template: Template) -> None:
    cells = {column: others[find_column(others, column) or ""] for column in template.columns}
    if not any(as_text(cell).strip() for cell in cells.values()):
        raise InvalidRequest("every cell that the template names is empty.")
    row.fields["prompt"] = template.fill(cells)


def _read_job(row: Row, others: dict[str, Any]) -> None:
    """Read a JSON record, which may have options of its own."""
    names = {folded(key): key for key in reversed(others)}
    options = {*_OPTION_FIELDS, *(TOOL_OPTIONS if others.get(names.get("tools", "")) else ())}
    row.fields = {name: others.pop(key) for name, key in reversed(names.items()) if name in options}
    for key in others:
        if (meant := _misspelt(folded(key))) and meant not in names:
            raise InvalidRequest(
                f"{key!r} looks like {meant!r} misspelt. If it is not, use --column."
            )
    if names.keys() >= {"prompt", "messages"}:
        if others[names["prompt"]] and others[names["messages"]]:
            choices = "Choose with --column prompt or --column messages."
            raise InvalidRequest(f"the row has both prompt and messages. {choices}")
        take(others, "prompt" if others[names["messages"]] else "messages")
    if name := find_column(others, "messages"):
        _read_prompt(row, others, name)
    else:
        _read_shape(row, others, None)


def _read_shape(row: Row, others: dict[str, Any], only: str | None) -> None:
    """Find the prompt by the names of the columns. Only a table has an `only` one."""
    name = find_column(others, None) or only
    # These are also usual names for a count or an id.
    if name and folded(name) in CONVERSATION_COLUMNS and len(others) > 1:
        name = name if isinstance(conversations.from_cell(others[name]), list) else None
    if not name:
        raise InvalidRequest(no_prompt_column(others, None))
    instruction = find_column(others, "instruction")
    if instruction and folded(name) != "messages" and _is_alpaca(others, instruction, name):
        _read_alpaca(row, others)
    elif only:
        _read_column(row, others, name)
    else:
        _read_prompt(row, others, name)


def _is_alpaca(others: dict[str, Any], instruction: str, name: str) -> bool:
    """Whether the instruction is the prompt, and not the column `name`."""
    task, other = as_text(others[instruction]).strip(), as_text(others[name])
    if folded(name) in ("input", "instruction") or not other:
        return True
    if task in other:
        # Alpaca's own `text` is the whole example, with its answer.
        return bool(task) and folded(name) == "text" and _has_answer(others, other)
    raise _AmbiguousRow(
        f"the row has both {instruction} and {name}, so its prompt is unclear. Choose one with "
        f'--column, or join them with --template "{{{instruction}}} {{{name}}}".'
    )


def _has_answer(others: dict[str, Any], text: str) -> bool:
    names = (find_column(others, name) for name in ("output", "response"))
    return any(as_text(others[name]).strip() in text for name in names if name)


def _read_alpaca(row: Row, others: dict[str, Any]) -> None:
    """Join the instruction and its input, which Dolly's data set calls `context`."""
    parts = (as_text(take(others, name)) for name in ("instruction", "input", "context"))
    prompt = "\n\n".join(part for part in parts if part.strip())
    history = find_column(others, "history")
    if prompt and history and isinstance(others[history], list):
        earlier = conversations.from_history(others.pop(history))
        if earlier:
            row.fields["messages"] = [*earlier, {"role": "user", "content": prompt}]
            return
    row.fields["prompt"] = prompt


def _read_column(row: Row, others: dict[str, Any], column: str) -> None:
    """Read the prompt from one column. A number there is a text that lost its quotes."""
    if (name := find_column(others, column)) is None:
        raise InvalidRequest(no_prompt_column(others, column))
    if type(others[name]) in (int, float):
        others[name] = as_text(others[name])
    _read_prompt(row, others, name)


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
        if (reference := conversations.take_reference(turns)) is not None:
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
    url, body, method = line["url"], line["body"], line["method"] or "POST"
    if isinstance(url, str) and url not in OFFERED and f"/v1{url}" in OFFERED:
        url = f"/v1{url}"  # Azure's batch files leave it out.
    row = Row({"route": url, "body": body, "method": method}, line["custom_id"], is_request=True)
    if not isinstance(url, str):
        row.problem = f"url must be a route such as /v1/chat/completions, got {show(url)}"
    elif not isinstance(body, dict):
        row.problem = f"body must be an object, got {show(body)}"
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
