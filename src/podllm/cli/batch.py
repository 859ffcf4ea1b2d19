"""`podllm batch`."""

import sys
import traceback
from typing import Annotated, Any

import typer

from podllm.errors import PodllmError

# Every engine and sampling option is a flag too, and only vLLM knows all of the engine's.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def _option(meaning: str, value: str) -> Any:
    return typer.Option(help=meaning, metavar=value, show_default=False)


def _switch(flag: str, meaning: str) -> Any:
    return typer.Option(flag, help=meaning)


def batch(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Data files, images or audio, a folder of them, hf://datasets/OWNER/NAME, "
            "or a JSON file of options.",
        ),
    ],
    output: Annotated[
        str | None, _option("A .jsonl, .json, .csv or .parquet file.", "FILE")
    ] = None,
    model: Annotated[str | None, _option("Hub id or folder.", "NAME")] = None,
    split: Annotated[str | None, _option("A data set's split, such as test.", "NAME")] = None,
    subset: Annotated[str | None, _option("A data set's subset, or a sheet.", "NAME")] = None,
    # Lists, so that a repeat is seen and refused.
    column: Annotated[
        list[str] | None, _option("The column that holds the prompt.", "NAME")
    ] = None,
    template: Annotated[
        list[str] | None, _option('A prompt such as "Sum up {title}: {body}".', "TEXT|@FILE")
    ] = None,
    system: Annotated[list[str] | None, _option("A system prompt.", "TEXT|@FILE")] = None,
    schema: Annotated[list[str] | None, _option("A JSON schema for the answers.", "FILE")] = None,
    wrap: Annotated[
        list[str] | None, _option("Your own logic around every job.", "MODULE:FUNCTION")
    ] = None,
    row_options: Annotated[
        bool, _switch("--row-options", "Apply columns such as temperature; or --no-row-options.")
    ] = False,
    embed: Annotated[bool, _switch("--embed", "Write an embedding per row.")] = False,
    language: Annotated[str | None, _option("The language of audio, such as en.", "CODE")] = None,
    limit: Annotated[int | None, _option("Use only the first rows.", "N")] = None,
    dry_run: Annotated[
        bool, _switch("--dry-run", "Show an example, the options and the counts.")
    ] = False,
    retry_failed: Annotated[
        bool, _switch("--retry-failed", "Redo a finished output's failed rows.")
    ] = False,
    keep_going: Annotated[
        bool, _switch("--keep-going", "Go on even if nearly all of the first rows fail.")
    ] = False,
    encoding: Annotated[
        str | None, _option("The input's encoding, such as cp1252.", "NAME")
    ] = None,
    batch_size: Annotated[int | None, _option("Rows per job; 16 by default.", "N")] = None,
    window: Annotated[int | None, _option("Rows under way; 2048 by default.", "N")] = None,
    endpoint: Annotated[str | None, _option("A deployed endpoint.", "NAME|ID|URL")] = None,
    api_key: Annotated[str | None, _option("The endpoint's key.", "KEY")] = None,
    instances: Annotated[int | None, _option("Use this many engines, on Ray.", "N")] = None,
    overwrite: Annotated[
        bool, _switch("--overwrite", "Replace an output, or progress that does not fit.")
    ] = False,
) -> None:
    """Answer a data set. After an interruption, the same command resumes.

    --apply-chat-template sends each text as a user's turn, and not as text to continue.

    Every sampling and engine option is a flag too: --max-tokens 64 --n 2 --dtype float32.

    Example: podllm batch rows.jsonl --output answers.jsonl --endpoint chat --apply-chat-template
    """
    from podllm.batch.display import say, show
    from podllm.batch.options import read_options
    from podllm.batch.run import NO_OUTPUT, run_batch
    from podllm.config import read_environment
    from podllm.system.logs import redact

    declared = {k: v for k, v in context.params.items() if k != "arguments" and v is not False}
    # Any exception that got out would exit with 1, which says that the output is whole.
    code = NO_OUTPUT
    try:
        code = run_batch(read_options(arguments, declared, read_environment()))
    except PodllmError as error:
        say(redact(error.message))
    except OSError as error:
        say(f"{error.filename or 'The batch stopped'}: {error.strerror}.")
    except Exception:
        say(redact(traceback.format_exc()))
    show("", sys.stderr)  # A library's log may have left text that cannot be written.
    raise typer.Exit(code)
