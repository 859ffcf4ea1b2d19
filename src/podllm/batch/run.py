"""One run of a batch, in order. Whatever can be found wrong is found before a model loads."""

import asyncio
import hashlib
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from podllm.batch.answering import Save, answer_groups, loads_adapter, served_models, unsaved_groups
from podllm.batch.counting import describe_tokens
from podllm.batch.display import Display, say, show
from podllm.batch.options import BatchOptions, deciding_options
from podllm.batch.output import check_output, copy_access, is_table, write_output
from podllm.batch.preview import describe_example, describe_options
from podllm.batch.progress import Progress, SavedRows, progress_path
from podllm.batch.ray.pipeline import answer_on_ray
from podllm.batch.reading.data_set import DataSet, Survey
from podllm.batch.reading.published import HUB
from podllm.batch.results import OutdatedResults
from podllm.batch.retry import failed_rows
from podllm.client import Connection, LocalEngine, connect
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.system.logs import hide_secrets
from podllm.system.signals import stop_as_ctrl_c

ALL_ANSWERED, SOME_FAILED, NO_OUTPUT, INTERRUPTED = 0, 1, 2, 130


def run_batch(options: BatchOptions) -> int:
    """Return the exit code. Raises `PodllmError` when the batch cannot start or go on."""
    stop_as_ctrl_c()
    hide_secrets(options.environ | {name: str(value) for name, (value, _) in options.given.items()})
    if output := options.output:
        if output.exists() and str(output.resolve()) in map(os.path.realpath, options.inputs):
            raise InvalidRequest(f"{output} is the input. Name another file as the output.")
        check_output(output)
    if options.dry_run or not output:
        return _dry_run(options)
    if output.exists() and not (options.overwrite or options.retry_failed):
        raise InvalidRequest(
            f"{output} exists already. Pass --overwrite to replace it, "
            "or --retry-failed to redo its failed rows."
        )
    with Progress(progress_path(output)) as progress:
        copy_access(output, progress.path, also=stat.S_IRUSR | stat.S_IWUSR)
        try:
            return _run(options, output, progress)
        except KeyboardInterrupt:
            say(f"Interrupted. {_how_to_resume(progress)}".strip())
            return INTERRUPTED
        except PodllmError as error:
            raise type(error)(f"{error.message}\n{_how_to_resume(progress)}".strip()) from None


def _dry_run(options: BatchOptions) -> int:
    if not (data := _open_data(options)):
        return ALL_ANSWERED
    survey, lines = _survey(options, data)
    lines.append(
        f"Dry run: {survey.rows:,} rows, {describe_tokens(options, data.rows(), survey.rows)}"
    )
    if not show("\n".join(lines).removesuffix(".") + ".\n", sys.stdout):
        raise ServerError("Cannot write to standard output.")
    return ALL_ANSWERED


def _run(options: BatchOptions, output: Path, progress: Progress) -> int:
    if not (data := _open_data(options)):
        return ALL_ANSWERED
    survey, lines = _survey(options, data)
    say("\n".join(lines))
    options = options.for_media(-(-survey.media_bytes // survey.rows))

    served_model = asyncio.run(_check_endpoint(options)) if options.endpoint else None
    decided = deciding_options(options, served_model)
    if options.retry_failed:
        with output.open("rb") as file:
            decided["retry_failed"] = hashlib.file_digest(file, "sha256").hexdigest()
    outdated = OutdatedResults(data.rows())
    progress.begin(
        survey.digest, survey.rows, decided, overwrite=options.overwrite, outdated=outdated
    )
    if resumed := len(progress.saved):
        say(f"Resuming: {resumed:,} rows are saved in {progress.path}.")
    if progress.outdated:
        say(f"Saved rows that are read differently now, and are done again: {progress.outdated:,}.")

    with Display(survey.rows, resumed) as display:
        if resumed < survey.rows:
            _answer(
                options,
                data,
                progress.saved,
                on_ready=display.start,
                save=lambda results: display.advance(progress.save(results)),
            )
    write_output(
        output, lambda: progress.in_order(survey.rows), options.layout, mending=options.retry_failed
    )
    progress.discard()
    _print_summary(_summary(options, survey, progress, display))
    return SOME_FAILED if progress.failed else ALL_ANSWERED


def _open_data(options: BatchOptions) -> DataSet | None:
    """Open the input. Return None where `--retry-failed` finds nothing to retry."""
    output = options.output
    own_files = {output.resolve(), progress_path(output).resolve()} if output else set()
    if options.inputs[0].startswith(HUB):
        options.config.export()  # For the hub's client.
    data = DataSet(
        options.inputs,
        options.reader,
        own_files,
        options.encoding,
        options.limit,
        split=options.split,
        subset=options.subset,
    )
    if output and options.retry_failed:
        data.only = failed_rows(output, data.rows(), options.layout)
        if not data.only:
            _print_summary(f"{output} has no failed rows.")
            return None
    return data


def _survey(options: BatchOptions, data: DataSet) -> tuple[Survey, list[str]]:
    """Scan the data set. Return its statistics and the preview's lines."""
    survey = data.survey()
    if survey.has_requests:
        if options.output and is_table(options.output):
            raise InvalidRequest(
                "OpenAI's batch results have no CSV form, nor a Parquet one. Name a .jsonl output."
            )
        if options.embed or options.defaults.schema or options.reader.system:
            raise InvalidRequest(
                "--embed, --schema and --system cannot go with OpenAI's batch lines, "
                "whose url and body say what is wanted."
            )
    return survey, [
        f"Read {survey.rows:,} {'failed ' * options.retry_failed}rows.",
        *(describe_example(options, survey.example) if survey.example else ()),
        *describe_options(options),
        *(f"Warning: {note}" for note in (*options.notes, *survey.notes)),
    ]


def _print_summary(summary: str) -> None:
    if not show(summary + "\n", sys.stdout):
        say(summary)


def _answer(
    options: BatchOptions,
    data: DataSet,
    saved: SavedRows,
    on_ready: Callable[[float], None],
    save: Save,
) -> None:
    async def through(connection: Connection) -> None:
        groups = unsaved_groups(data.rows(), saved, options.batch_size)
        async with connection:
            on_ready(0)
            await answer_groups(connection, groups, options.defaults, options.jobs_at_once, save)

    if options.instances:
        answer_on_ray(options, data, saved, on_ready, save)
    elif options.endpoint:
        asyncio.run(through(_connect(options)))
    else:
        say("Loading the model.")
        with LocalEngine(options.engine, options.environ, wrap=options.wrap) as engine:
            asyncio.run(through(engine.connect()))


def _connect(options: BatchOptions) -> Connection:
    assert options.endpoint
    return connect(options.endpoint, options.api_key, options.environ)


async def _check_endpoint(options: BatchOptions) -> str | None:
    """Wait for a worker, and return the name of the model that it serves."""
    async with _connect(options) as connection:
        await connection.check()
        say("Waiting for a worker.")
        models = await served_models(connection)
        name = options.model
        if name and models and name not in models and not await loads_adapter(connection, name):
            raise InvalidRequest(f"The endpoint serves {', '.join(models)}, not {name}.")
    return models[0] if models else None


def _how_to_resume(progress: Progress) -> str:
    if not progress.saved:
        return ""
    return f"{len(progress.saved):,} rows are saved in {progress.path}. The same command resumes."


def _summary(options: BatchOptions, survey: Survey, progress: Progress, display: Display) -> str:
    verb = "Embedded" if options.embed else "Generated"
    return (
        f"Wrote {survey.rows:,} {'retried ' * options.retry_failed}rows to {options.output}: "
        f"{survey.rows - progress.failed:,} answered, {progress.failed:,} failed. "
        f"{verb} {display.tokens:,} tokens in {display.seconds:.2f} s "
        f"({display.tokens_per_second:,.0f} tokens/s)."
    )
