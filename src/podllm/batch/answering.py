"""Sends rows to one endpoint, local or remote, through a bounded window."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from podllm.batch.fitting import ask_in_chat, run_request
from podllm.batch.job_defaults import JobDefaults
from podllm.batch.progress import SavedRows
from podllm.batch.reading.row import Row
from podllm.batch.results import Result, to_result
from podllm.client import Answer, Connection, routes
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.system.tasks import task_group

Save = Callable[[list[Result]], None]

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
    """Answer `at_once` groups at a time. Each is saved as it ends, so none delays another."""

    async def work() -> None:
        for group in groups:
            save(await answer_group(connection, group, defaults))

    async with task_group() as tasks:
        for _ in range(at_once):
            tasks.create_task(work())
            await asyncio.sleep(0)  # So the first jobs are sent while later groups are read.


async def answer_group(
    connection: Connection, rows: list[Row], defaults: JobDefaults
) -> list[Result]:
    """Answer some rows. An error that no row caused is raised, so that a later run redoes them."""
    answers: dict[int, Answer] = {}
    jobs: dict[int, dict[str, Any]] = {}
    for at, row in enumerate(rows):
        if row.media_bytes:
            await asyncio.to_thread(row.load_media)
        try:
            jobs[at] = defaults.job(row)
        except InvalidRequest as error:
            answers[at] = Answer(error=error)
    native = [at for at in jobs if not (rows[at].is_request or "audio" in rows[at].fields)]

    def report(number: int, answer: Answer) -> None:
        answers[native[number]] = answer

    async def finish(at: int) -> None:
        if rows[at].is_request:
            output = await run_request(connection, jobs[at], defaults)
            answers[at] = (
                Answer(error=output) if isinstance(output, PodllmError) else Answer(output)
            )
        elif "audio" in rows[at].fields:
            answers[at] = await _transcribe(connection, rows[at], jobs[at])
        else:
            answers[at] = await _follow_up(connection, rows[at], jobs[at], answers[at], defaults)

    if defaults.embedding is None:
        await ask_in_chat(connection, (jobs[at] for at in native if rows[at].is_question))
        await connection.answer([jobs[at] for at in native], len(rows), report, defaults.schema)
    else:
        texts = [rows[at].input for at in native]
        await connection.send(routes.EMBED.packs(texts, defaults.embedding), report)
    await asyncio.gather(*(finish(at) for at in jobs if at not in native or rows[at].follow_ups))
    errors = [answer.error for answer in answers.values() if answer.error]
    await _raise_if_all_jobs_fail(connection, errors, defaults)
    embeds = defaults.embedding is not None
    return [to_result(row, jobs.get(at, {}), answers[at], embeds) for at, row in enumerate(rows)]


async def served_models(connection: Connection) -> dict[str, str]:
    """Map the model's names and its adapters' to their paths. Empty where that route is closed."""
    output = await connection.run({"route": "/v1/models", "method": "GET"})
    if isinstance(output, InvalidRequest):
        return {}
    if isinstance(output, PodllmError):
        raise output
    try:
        return {model["id"]: model.get("root") or "" for model in output[0]["data"]}
    except (LookupError, TypeError):
        return {}


async def loads_adapter(connection: Connection, name: str) -> bool:
    """Try an adapter. One from LORA_SOURCES is not listed until a job has named it."""
    output = await connection.run({**_PROBE, "model": name})
    if isinstance(output, InvalidRequest) and output.param == "prompt":  # It does not generate.
        body = {"model": name, "input": "Hi"}
        output = await connection.run({"route": "/v1/embeddings", "body": body})
    if isinstance(output, PodllmError) and output.code != 404:
        raise output
    return not isinstance(output, PodllmError)


async def _transcribe(connection: Connection, row: Row, options: dict[str, Any]) -> Answer:
    answers: dict[int, Answer] = {}
    packs = routes.TRANSCRIBE.packs([row.fields["audio"]], options)
    await connection.send(packs, answers.__setitem__)
    # The route counts no tokens, and does not say why it stopped.
    choices = [{"text": text, "finish_reason": None} for text in answers[0].choices]
    return Answer(choices, error=answers[0].error)


async def _follow_up(
    connection: Connection, row: Row, job: dict[str, Any], first: Answer, defaults: JobDefaults
) -> Answer:
    """Send a row's further turns one by one. Return the last answer, with every turn's output."""
    answers = [first]
    for question in row.follow_ups:
        if answers[-1].error:
            break
        (choice,) = answers[-1].choices
        reply = {"role": "assistant", "content": choice.get("content", choice["text"])}
        job = {**job, "messages": [*job["messages"], reply, question]}
        answers += await connection.answer([job], schema=defaults.schema)
    last = answers[-1]
    usage = {side: sum(answer.usage[side] for answer in answers) for side in last.usage}
    if last.error:
        return Answer(usage=usage, error=last.error)
    outputs = [answer.choices[0]["text"] for answer in answers]
    return Answer([{**last.choices[0], "turn_outputs": outputs}], usage)


async def _raise_if_all_jobs_fail(
    connection: Connection, errors: list[PodllmError], defaults: JobDefaults
) -> None:
    """Send a trivial job, to see whether the rows are at fault, or else the endpoint."""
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
