"""One run of a batch, in order. Whatever can be found wrong is found before a model loads."""

import asyncio
import hashlib
import os
import stat
import sys
from pathlib import Path

from podllm.batch.answering import answer_groups, loads_adapter, served_models, unsaved_groups
from podllm.batch.counting import describe_tokens
from podllm.batch.display import Display, say, show
from podllm.batch.failures import Tally, Trial
from podllm.batch.identity import deciding_options, pinned, revisions_of
from podllm.batch.migration import migrate
from podllm.batch.options import BatchOptions
from podllm.batch.output import check_output, copy_access, is_table, write_output
from podllm.batch.preview import describe_example, describe_options
from podllm.batch.progress import Progress, new_header, progress_path
from podllm.batch.ray.pipeline import answer_on_ray
from podllm.batch.reading.data_set import DataSet, Survey
from podllm.batch.reading.published import HUB
from podllm.batch.results import Result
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
    key = f"data set {options.inputs[0]}"
    commit = None if _starts_again(options, progress) else progress.revisions.get(key)
    if not (data := _open_data(options, commit)):
        return ALL_ANSWERED
    survey, lines = _survey(options, data)
    say("\n".join(lines))
    options = options.for_media(-(-survey.media_bytes // survey.rows))

    served = asyncio.run(_check_endpoint(options)) if options.endpoint else {}
    tally = _resume(options, data, survey, progress, next(iter(served), None))
    progress.record({key: data.commit} if data.commit else {})
    progress.record(_served_revisions(options, served))
    with Display(survey.rows, len(progress.saved), tally, embeds=options.embed) as display:
        if len(progress.saved) < survey.rows:
            _answer(pinned(options, progress.revisions), data, survey.rows, progress, display)
    write_output(
        output, lambda: progress.in_order(survey.rows), options.layout, mending=options.retry_failed
    )
    progress.discard()
    _print_summary(_summary(options, survey, tally, display))
    return SOME_FAILED if tally.counts["failed"] else ALL_ANSWERED


def _starts_again(options: BatchOptions, progress: Progress) -> bool:
    """Whether `--overwrite` will replace progress that was made with other options."""
    then = progress.header.get("options", {})
    now = new_header("", 0, deciding_options(options, then.get("model")))["options"]
    return options.overwrite and now != then


def _resume(
    options: BatchOptions, data: DataSet, survey: Survey, progress: Progress, model: str | None
) -> Tally:
    """Take up the saved rows, and return their tally."""
    decided = deciding_options(options, model)
    if options.retry_failed and options.output:
        with options.output.open("rb") as file:
            decided["retry_failed"] = hashlib.file_digest(file, "sha256").hexdigest()
    header, tally, outdated = new_header(survey.digest, survey.rows, decided), Tally(), 0
    if progress.header.get("version") == 1:
        outdated = migrate(progress, header, options.inputs, _own_files(options), data.rows)
    progress.begin(header, overwrite=options.overwrite, on_saved=tally.add)
    if progress.saved:
        say(f"Resuming: {len(progress.saved):,} rows are saved in {progress.path}.")
    if outdated:
        say(
            f"Saved rows that failed or are read differently now, and are done again: {outdated:,}."
        )
    return tally


def _own_files(options: BatchOptions) -> set[Path]:
    output = options.output
    return {output.resolve(), progress_path(output).resolve()} if output else set()


def _open_data(options: BatchOptions, commit: str | None = None) -> DataSet | None:
    """Open the input. Return None where `--retry-failed` finds nothing to retry."""
    output = options.output
    if options.inputs[0].startswith(HUB):
        options.config.export()  # For the hub's client.
    data = DataSet(
        options.inputs,
        options.reader,
        _own_files(options),
        options.encoding,
        options.limit,
        split=options.split,
        subset=options.subset,
        commit=commit,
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
    options: BatchOptions, data: DataSet, rows: int, progress: Progress, display: Display
) -> None:
    trial = Trial(progress.saved, rows, keep_going=options.keep_going)

    def save(results: list[Result]) -> None:
        new = [result for result in results if result.index not in progress.saved]
        progress.save(trial.admit(new))
        display.advance(new)
        trial.check(display.describe_cost)

    async def through(connection: Connection) -> None:
        groups = unsaved_groups(data.rows(), progress.saved, options.batch_size)
        async with connection:
            display.start(0)
            await answer_groups(connection, groups, options.defaults, options.jobs_at_once, save)
            if options.endpoint:  # It may have been updated meanwhile.
                progress.record(_served_revisions(options, await served_models(connection)))

    if options.instances:
        answer_on_ray(options, data, progress.saved, display.start, progress.record, save)
    elif options.endpoint:
        asyncio.run(through(_connect(options)))
    else:
        say("Loading the model.")
        with LocalEngine(options.engine, options.environ, wrap=options.wrap) as engine:
            progress.record(revisions_of(engine.paths))
            asyncio.run(through(engine.connect()))


def _connect(options: BatchOptions) -> Connection:
    assert options.endpoint
    return connect(options.endpoint, options.api_key, options.environ)


async def _check_endpoint(options: BatchOptions) -> dict[str, str]:
    """Wait for a worker, and return what `served_models` does."""
    async with _connect(options) as connection:
        await connection.check()
        say("Waiting for a worker.")
        models = await served_models(connection)
        name = options.model
        if name and models and name not in models and not await loads_adapter(connection, name):
            raise InvalidRequest(f"The endpoint serves {', '.join(models)}, not {name}.")
    return models


def _served_revisions(options: BatchOptions, models: dict[str, str]) -> dict[str, str]:
    paths = {"model": next(iter(models.values()), "")}
    if (adapter := models.get(options.model or "")) != paths["model"]:
        paths[f"adapter {options.model}"] = adapter or ""
    return revisions_of({role: path for role, path in paths.items() if path}, here=False)


def _how_to_resume(progress: Progress) -> str:
    if not progress.saved:
        return ""
    return f"{len(progress.saved):,} rows are saved in {progress.path}. The same command resumes."


def _summary(options: BatchOptions, survey: Survey, tally: Tally, display: Display) -> str:
    failed = tally.counts["failed"]
    totals = (
        f"Wrote {survey.rows:,} {'retried ' * options.retry_failed}rows to {options.output}: "
        f"{survey.rows - failed:,} answered, {failed:,} failed. "
    )
    if flaws := tally.describe("cut off", "empty"):
        totals += f"Among the answers: {', '.join(flaws)}. "
    return "\n".join([*tally.commonest_causes(), totals + display.describe_cost()])
