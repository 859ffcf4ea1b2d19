"""Makes a row of a record: finds its prompt and its own options, and keeps the rest."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from podllm.batch.reading import ambiguity, conversations, media, shapes
from podllm.batch.reading.ambiguity import AmbiguousRow
from podllm.batch.reading.columns import find_column, folded, listed, no_prompt_column, take
from podllm.batch.reading.lookup import AS_TEXT, is_result, locate, look_up
from podllm.batch.reading.media import Folder, Media
from podllm.batch.reading.requests import read_request, refuse_other_providers
from podllm.batch.reading.row import Row
from podllm.batch.reading.template import WRITE_BRACES, Template, as_text
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs.prompts import user_turn, with_system

_SYSTEM_COLUMNS = ("system", "system_prompt")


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

    @cached_property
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
            usual = find_column(value, None)
            if usual is None and find_column(value, "custom_id"):
                return _request({folded(key): cell for key, cell in value.items()})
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
                shapes.take_options(row, others)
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
        row.keep(others)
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
            row.send(conversations.as_content(pieces))
        elif any(media.kind_of_column(name) and cells[name] == [""] for name in cells):
            row.fields["messages"] = [user_turn("".join(pieces).strip())]  # As the other rows are.
        else:
            row.fields["prompt"] = "".join(pieces)

    def _media(self, column: str, cell: Any) -> list[Any]:
        try:
            return media.read_cell(column, cell, self.folder) if self.folder else []
        except InvalidRequest as error:
            advice = f"To send it as text, write {{{column}{AS_TEXT}}} in a --template."
            raise InvalidRequest(f"{error.message} {advice}") from None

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
            row.send(parts)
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
            shapes.take_options(row, others)
            shapes.refuse_misspelt(row, others)
        else:
            shapes.take_tools(row, others)
        options = dict(row.fields)
        name = shapes.prompt_column(others, in_table) or only
        row.column = folded(name or "")
        if row.column == "instruction":
            shapes.read_alpaca(row, others)
        elif name and in_table:
            self._read_column(row, others, name)
        elif name:
            self._read_prompt(row, others, name)
        if name != only or not name:
            sent = [one for one in record if one not in others and folded(one) not in options]
            self._complete(row, others, [one for one in sent if as_text(record[one])], record)
        if self.row_options is None:
            ambiguity.refuse_data_as_options(record, options)
            is_chat = "messages" in row.fields or row.column == "instruction"
            if name and not (is_chat or self.system_column or self.texts_only):
                ambiguity.refuse_data_as_system(record, options, name)

    def _complete(
        self, row: Row, others: dict[str, Any], sent: list[str], record: dict[str, Any]
    ) -> None:
        """Add the row's media to its prompt. Stop if any other column may belong there too."""
        folder = self.folder or Folder("")
        kinds = {name: media.kind_of_cell(name, cell, folder) for name, cell in others.items()}
        found = [name for name, kind in kinds.items() if kind and folded(name) != "id"]
        own = [name for name in found if media.is_media_column(name, others[name])]
        if not row.column and not own:
            raise InvalidRequest(no_prompt_column(others, None))
        left_out = [*found, self.system_column and find_column(others, self.system_column)]
        if is_chat := "messages" in row.fields and row.column != "instruction":
            left_out.append(find_column(others, "title"))
        rest = {name: cell for name, cell in others.items() if name not in left_out}
        prompt = conversations.text_of(row.input)
        parts = ambiguity.prompt_parts(rest, prompt, row.column or str(kinds[own[0]]))
        # Beside media, a `text` is as often the caption or the transcript as the prompt.
        if len(own) > 1 or row.column == "text" or row.follow_ups or self.texts_only:
            parts += own
        parts += [] if own else found
        if parts and own and row.column in ("", "text"):
            sent, parts = own[:1], [name for name in (*sent, *parts) if name != own[0]]
        if parts and sent and is_chat:
            are_texts = not {*parts} & {*found, "tools", "functions"}
            raise ambiguity.half_a_conversation(sent[0], parts, are_texts=are_texts)
        if parts and sent:
            flags = " --apply-chat-template" if row.is_question and not self.texts_only else ""
            own += [name for name in rest if media.kind_of_column(name) and not rest[name]]
            raise ambiguity.half_a_prompt(record, sent, parts, own, flags)
        if own and not row.column:
            row.send(self._media(own[0], others.pop(own[0])))
        elif own and row.input:
            turns = row.fields.get("messages") or [user_turn(as_text(row.fields.pop("prompt")))]
            row.fields["messages"] = turns
            conversations.attach(turns, self._media(own[0], others.pop(own[0])))
        elif any(map(media.kind_of_column, rest)) and conversations.MEDIA_MARK.search(prompt):
            raise InvalidRequest("the prompt has a place for media, and the row has none.")

    def _read_prompt(self, row: Row, others: dict[str, Any], name: str) -> None:
        shapes.read_prompt(row, others, name)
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


def _text_of(column: str, cell: Any) -> str:
    if isinstance(cell, bytes):
        raise InvalidRequest(f"{column} holds bytes that are neither UTF-8 text nor known media.")
    return as_text(media.without_media(cell) if isinstance(cell, list | dict) else cell)


def _request(line: dict[str, Any]) -> Row:
    row = Row(id=line["custom_id"], is_request=True, is_result=is_result(line))
    try:
        row.fields = read_request(line)
    except InvalidRequest as error:
        row.problem = error.message
    return row
