"""Sends rows to one endpoint, local or remote, through a bounded window."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from podllm.batch.job_defaults import JobDefaults
from podllm.batch.progress import SavedRows
from podllm.batch.reading.records import Row
from podllm.batch.results import (
    Result,
    embedding_result,
    failed_result,
    native_result,
    request_result,
)
from podllm.client import Answer, Connection, routes
from podllm.client.generating import generate_answers
from podllm.client.packing import sampling_of
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.fields.casts import FLAG
from podllm.system.tasks import task_group

Save = Callable[[list[Result]], None]

_Outcome = tuple[Row, Result | PodllmError]

_PROBE = {"prompt": "Hi", "max_tokens": 1, "use_openai_format": False}


def unsaved_groups(rows: Iterable[Row], saved: SavedRows, size: int) -> Iterator[list[Row]]:
    unsaved = (row for row in rows if row.position not in saved)
    while group := list(islice(unsaved, size)):
        yield group


async def answer_groups(
    connection: Connection,
    groups: Iterator[list[Row]],
    defaults: JobDefaults,
    at_once: int,
    save: Save,
) -> None:
    """Each group is saved as it ends and replaced at once, so a slow one holds up no other."""

    async def work() -> None:
        for group in groups:
            save(await answer_group(connection, group, defaults))

    async with task_group() as tasks:
        for _ in range(at_once):
            tasks.create_task(work())


async def answer_group(
    connection: Connection, rows: list[Row], defaults: JobDefaults
) -> list[Result]:
    """Raises errors that no row caused, so that a later run does these rows again."""
    usable = [row for row in rows if not row.problem]
    native = [row for row in usable if not row.is_request]
    answer_native = _generate if defaults.embedding is None else _embed
    outcomes = [
        *((row, InvalidRequest(f"{row.place}: {row.problem}")) for row in rows if row.problem),
        *await answer_native(connection, native, defaults),
        *await asyncio.gather(
            *(_send(connection, row, defaults) for row in usable if row.is_request)
        ),
    ]
    errors = [outcome for _, outcome in outcomes if isinstance(outcome, PodllmError)]
    await _raise_if_all_jobs_fail(connection, errors, defaults)
    return [
        failed_result(row, one) if isinstance(one, PodllmError) else one for row, one in outcomes
    ]


async def served_models(connection: Connection) -> list[str]:
    """The model's names and its adapters', or none where the endpoint keeps that route closed."""
    output = await connection.run({"route": "/v1/models", "method": "GET"})
    if isinstance(output, InvalidRequest):
        return []
    if isinstance(output, PodllmError):
        raise output
    try:
        return [model["id"] for model in output[0]["data"]]
    except (LookupError, TypeError):
        return []


async def loads_adapter(connection: Connection, name: str) -> bool:
    """An adapter from LORA_SOURCES is not listed until a job has named it."""
    output = await connection.run({**_PROBE, "model": name})
    if isinstance(output, InvalidRequest) and output.param == "prompt":  # It does not generate.
        body = {"model": name, "input": "Hi"}
        output = await connection.run({"route": "/v1/embeddings", "body": body})
    if isinstance(output, PodllmError) and output.code != 404:
        raise output
    return not isinstance(output, PodllmError)


@dataclass
class _Exchange:
    """A row on its way through its turns, of which most rows have one."""

    row: Row
    job: dict[str, Any]
    answers: list[Answer] = field(default_factory=list)

    def add(self, answer: Answer) -> _Outcome | None:
        """Return the row's outcome, or else make `job` that of its next turn."""
        if answer.error:
            return self.row, answer.error
        self.answers.append(answer)
        if len(self.answers) > len(self.row.follow_ups):
            return self.row, _native_result(self.row, self.job, self._joined())
        (choice,) = answer.choices
        reply = {"role": "assistant", "content": choice.get("content", choice["text"])}
        turns = [*self.job["messages"], reply, self.row.follow_ups[len(self.answers) - 1]]
        self.job = {**self.job, "messages": turns}
        return None

    def _joined(self) -> Answer:
        last = self.answers[-1]
        if not self.row.follow_ups:
            return last
        outputs = [answer.choices[0]["text"] for answer in self.answers]
        usage = {side: sum(answer.usage[side] for answer in self.answers) for side in last.usage}
        return replace(last, choices=[{**last.choices[0], "turn_outputs": outputs}], usage=usage)


async def _generate(
    connection: Connection, rows: list[Row], defaults: JobDefaults
) -> list[_Outcome]:
    outcomes: list[_Outcome] = []
    waiting = []
    for row in rows:
        try:
            job = defaults.native_job(row.fields)
            if row.follow_ups and ((asked := sampling_of(job)).n > 1 or not asked.detokenize):
                raise InvalidRequest("A row of several turns needs n of 1, and detokenize.", "n")
            waiting.append(_Exchange(row, job))
        except InvalidRequest as error:
            outcomes.append((row, error))
    while waiting:
        answers: dict[int, Answer] = {}
        jobs = [exchange.job for exchange in waiting]
        await generate_answers(connection, jobs, defaults.schema, answers.__setitem__, len(rows))
        ended = [exchange.add(answers[at]) for at, exchange in enumerate(waiting)]
        outcomes += filter(None, ended)
        waiting = [exchange for exchange, end in zip(waiting, ended, strict=True) if not end]
    return outcomes


async def _embed(connection: Connection, rows: list[Row], defaults: JobDefaults) -> list[_Outcome]:
    outcomes: list[_Outcome] = []
    plain = []
    for row in rows:
        if options := [name for name in row.fields if name != "prompt"]:
            cause = f"{options[0]} is an option, which --embed cannot apply to one row"
            outcomes.append(
                (row, InvalidRequest(f"{row.place}: {cause}. Use --column to keep it."))
            )
        else:
            plain.append(row)

    def report(at: int, answer: Answer) -> None:
        outcomes.append((plain[at], answer.error or embedding_result(plain[at], answer)))

    await routes.embed(connection, [row.input for row in plain], defaults.embedding or {}, report)
    return outcomes


async def _send(connection: Connection, row: Row, defaults: JobDefaults) -> _Outcome:
    output = await connection.run(defaults.request_job(row.fields))
    return row, output if isinstance(output, PodllmError) else request_result(row, output[0])


async def _raise_if_all_jobs_fail(
    connection: Connection, errors: list[PodllmError], defaults: JobDefaults
) -> None:
    """A trivial job shows whether the rows are at fault, or the endpoint or the command."""
    if not errors:
        return
    probe: dict[str, Any] = _PROBE
    fatal = PodllmError
    if defaults.embedding is not None:
        probe = {"route": "/v1/embeddings", "body": {**defaults.embedding, "input": "Hi"}}
    elif defaults.schema and any(error.param not in ("schema", "max_tokens") for error in errors):
        probe = defaults.schema.constrain(_PROBE)
    elif any(isinstance(error, ServerError) for error in errors):
        fatal = ServerError
    else:
        return
    if isinstance(output := await connection.run(probe), fatal):
        raise output


def _native_result(row: Row, job: dict[str, Any], answer: Answer) -> Result:
    asked = {**job, **job["sampling_params"]}
    decoded = FLAG.read("detokenize", asked.get("detokenize", True))
    with_token_ids = FLAG.read("return_token_ids", asked.get("return_token_ids", False))
    return native_result(row, answer, decoded=decoded, with_token_ids=with_token_ids)
