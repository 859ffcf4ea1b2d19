"""Well-known shapes of a record: native jobs, Alpaca's rows and conversations.

What a function here reads, it takes out of `others`, the columns that are left of the record.
"""

from functools import lru_cache
from typing import Any

from podllm.batch.reading import conversations
from podllm.batch.reading.ambiguity import AmbiguousRow
from podllm.batch.reading.columns import CONVERSATION_COLUMNS, find_column, folded, take
from podllm.batch.reading.row import JOB_OPTIONS, Row
from podllm.batch.reading.template import as_text
from podllm.client.packing import TOOL_OPTIONS
from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, show
from podllm.fields.names import one_edit_away
from podllm.jobs.sampling import SAMPLING_NAMES

NO_INSTRUCTION = "the row has no instruction."
_OPTION_FIELDS = frozenset({"sampling_params", "model", *JOB_OPTIONS, *SAMPLING_NAMES})
_LONG_FIELDS = sorted(name for name in (*_OPTION_FIELDS, "prompt", "messages") if len(name) >= 6)


def take_options(row: Row, others: dict[str, Any]) -> None:
    for key in list(others):
        if (name := folded(key)) in _OPTION_FIELDS and name not in row.fields:
            row.fields[name] = None if (cell := others.pop(key)) == "" else cell
    take_tools(row, others)


def take_tools(row: Row, others: dict[str, Any]) -> None:
    """Take the columns that only a conversation's chat template reads."""
    names = {folded(key): key for key in others}
    if tools := conversations.read_tools(others.get(names.get("tools", ""))):
        row.fields |= {name: take(others, name) for name in TOOL_OPTIONS if name in names}
        row.fields["tools"] = tools
    if FLAG.read("continue_final_message", take(others, "continue_final_message") or False):
        take(others, "add_generation_prompt")
        row.fields |= {"continue_final_message": True, "add_generation_prompt": False}


def refuse_misspelt(row: Row, others: dict[str, Any]) -> None:
    names = {*row.fields, *map(folded, others)}
    for key in others:
        if (meant := _misspelt(folded(key))) and meant not in names:
            raise InvalidRequest(
                f"{key!r} looks like {meant!r} misspelt. If it is not, use --column."
            )


def prompt_column(others: dict[str, Any], in_table: bool) -> str | None:
    prompt, messages = find_column(others, "prompt"), find_column(others, "messages")
    if prompt and messages:
        if not (others[prompt] and others[messages]):
            del others[prompt if others[messages] else messages]
        # Many chat data sets repeat the first turn as `prompt`.
        elif conversations.starts_with(others[messages], others[prompt]):
            return messages
        else:
            choices = "Choose with --column prompt or --column messages."
            raise AmbiguousRow(f"the row has both prompt and messages. {choices}")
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


def read_alpaca(row: Row, others: dict[str, Any]) -> None:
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


def read_prompt(row: Row, others: dict[str, Any], name: str) -> None:
    value = others.pop(name)
    if folded(name) in ("messages", *CONVERSATION_COLUMNS):
        value = conversations.from_cell(value)
    if not (isinstance(value, list) and value):
        row.fields["prompt"] = value
    elif folded(name) == "turns" and (questions := conversations.read_questions(value)):
        row.fields["messages"], row.follow_ups = questions[:1], questions[1:]
    elif len(value) == 1 and isinstance(value[0], list):
        others[name] = value[0]
        read_prompt(row, others, name)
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


@lru_cache(1024)
def _misspelt(name: str) -> str | None:
    return None if name in _LONG_FIELDS else one_edit_away(name, _LONG_FIELDS)
