"""Everything that one run of `podllm batch` was asked to do."""

import codecs
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from podllm.batch import sources
from podllm.batch.job_defaults import JobDefaults
from podllm.batch.output.table import Layout
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import JOB_OPTIONS
from podllm.batch.reading.template import Template
from podllm.client.routes import EMBED
from podllm.client.sampling_params import not_overridden
from podllm.client.schema import Schema
from podllm.config import Config, with_options
from podllm.config.aliases import BATCH_IGNORED
from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, OBJECT, TEXT, Cast, whole
from podllm.fields.names import one_edit_away
from podllm.fields.values import read_path
from podllm.jobs.sampling import SAMPLING_NAMES, read_sampling
from podllm.jobs.wrap.loading import RUNS_IN_WORKER, WrapFile
from podllm.system.text import read_text


def _to_encoding(name: Any) -> str:
    try:
        "a".encode(name)
    except (LookupError, TypeError):
        raise ValueError from None
    encoding = codecs.lookup(name).name
    return "utf-8-sig" if encoding == "utf-8" else encoding


_OWN = {
    **dict.fromkeys(("output", "model", "endpoint", "api_key"), TEXT),
    **dict.fromkeys(("column", "template", "system", "wrap", "language"), TEXT),
    **dict.fromkeys(("split", "subset"), TEXT),
    **dict.fromkeys(("batch_size", "window", "instances", "limit", "dimensions"), whole(1)),
    **dict.fromkeys(("overwrite", "embed", "dry_run", "retry_failed", "row_options"), FLAG),
    "keep_going": FLAG,
    "encoding": Cast("the name of a text encoding, such as cp1250", _to_encoding),
}
_FOR_GENERATING = {*SAMPLING_NAMES, *JOB_OPTIONS, "system", "schema", "language"} - {*EMBED.options}
_MEDIA_BYTES, _MEDIA_ROWS = 32_000_000, (32, 256)
_USAGE = "podllm batch INPUT --output FILE, or podllm batch CONFIG.json"


@dataclass(frozen=True)
class BatchOptions:
    inputs: list[str]
    """Files and folders, or one address on the hub."""
    output: Path | None
    """Only a dry run needs none."""
    reader: RowReader
    defaults: JobDefaults
    given: dict[str, tuple[Any, str]] = field(repr=False)
    """Each option that was set, with where: a place in words, or a variable's name."""
    notes: list[str]
    engine: dict[str, Any] = field(repr=False)
    """The engine's options that were given by flag or file. They win over `environ`."""
    environ: dict[str, str] = field(repr=False)
    model: str | None = None
    encoding: str | None = None
    split: str | None = None
    subset: str | None = None
    endpoint: str | None = None
    api_key: str | None = field(default=None, repr=False)
    wrap: WrapFile | None = None
    batch_size: int = 16
    window: int = 2048
    """Twice what vLLM runs at once on a large GPU, since a job waits for its longest answer."""
    instances: int | None = None
    limit: int | None = None
    overwrite: bool = False
    embed: bool = False
    dry_run: bool = False
    retry_failed: bool = False
    keep_going: bool = False

    @property
    def layout(self) -> Layout:
        return Layout(self.embed, self.defaults.schema.definition if self.defaults.schema else None)

    @property
    def jobs_at_once(self) -> int:
        # With a single job the engine would run dry as each one ends.
        return max(self.window // self.batch_size, min(self.window, 2))

    def for_media(self, bytes_a_row: int) -> "BatchOptions":
        """Narrow the default window, since each row in it holds its media in memory."""
        if not bytes_a_row or "window" in self.given:
            return self
        fewest, most = _MEDIA_ROWS
        return replace(self, window=min(max(_MEDIA_BYTES // bytes_a_row, fewest), most))

    @cached_property
    def config(self) -> Config:
        """The engine's configuration. Errors are ignored here; the engine reports them."""
        return Config(with_options(self.environ, self.engine))


def read_options(
    arguments: Sequence[str], declared: Mapping[str, Any], environ: Mapping[str, str]
) -> BatchOptions:
    """Resolve flags, a file and variables. `declared` are the flags that Typer has parsed."""
    paths, flags = sources.split_arguments(arguments)
    for name, value in declared.items():
        flags += [(name, one) for one in (value if isinstance(value, list | tuple) else [value])]
    if len(columns := {str(value) for name, value in flags if name == "column"}) > 1:
        template = " ".join(f"{{{value}}}" for name, value in flags if name == "column")
        raise InvalidRequest(
            f'--column is given {len(columns)} times. To join columns, use --template "{template}".'
        )
    given = {name: (value, "a flag") for name, value in sources.from_flags(flags).items()}

    def add(layer: Mapping[str, Any], source: str | None) -> None:
        for name, value in not_overridden(layer, given).items():
            given[name] = value, source or name.upper()

    in_file = None
    if len(paths) == 1:
        is_data = "output" in given or "dry_run" in given
        encoding = _OWN["encoding"].read("encoding", given.get("encoding", [None])[0] or "utf-8")
        in_file = sources.from_file(Path(paths[0]), encoding, output_given=is_data)
    flagged = [str(given["input"][0])] if "input" in given else []
    inputs = list(dict.fromkeys([*paths, *flagged]))
    if in_file is not None:
        add(in_file, paths[0])
    elif len(inputs) == 1 or (inputs and not flagged and all(map(os.path.exists, inputs))):
        given["input"] = inputs if len(inputs) > 1 else inputs[0], "the command line"
    else:
        found = ", ".join(inputs) or "none"
        raise InvalidRequest(f"Name files that exist, before the options (got {found}): {_USAGE}")
    variables = sources.from_environment(environ)
    if FLAG.read("embed", given.get("embed", [False])[0]):
        # A .env may serve other batches too.
        variables = {
            name: value for name, value in variables.items() if name not in _FOR_GENERATING
        }
    add(variables, None)
    return _build_options({k: pair for k, pair in given.items() if pair[0] is not None}, environ)


def _build_options(sourced: dict[str, tuple[Any, str]], environ: Mapping[str, str]) -> BatchOptions:
    notes = [
        f"{name} is not applied: {instead}."
        for name, instead in BATCH_IGNORED.items()
        if sourced.pop(name, None) and instead
    ]
    given = {name: value for name, (value, _) in sourced.items()}
    own = {name: _OWN[name].read(name, given.pop(name)) for name in _OWN if name in given}
    _refuse_conflicts(own, given)
    if not (inputs := given.pop("input", None)) or not (own.get("output") or own.get("dry_run")):
        name = "output" if inputs else "input"
        raise InvalidRequest(f"No {name} is named. Use {_USAGE} with input and output in it.")
    inputs = inputs if isinstance(inputs, list) else [inputs]
    own["inputs"] = [os.path.expanduser(TEXT.read("input", one)) for one in inputs]
    own["output"] = read_path(own["output"]) if "output" in own else None
    if "wrap" in own:
        own["wrap"] = WrapFile.find(own["wrap"])
    template, system = (_text_or_file(name, own.pop(name, None)) for name in ("template", "system"))
    if any("\\n" in text and "\n" not in text for text in (template, system) if text):
        notes.append("\\n is sent as those two characters. For a new line, type one or use @FILE.")
    reader = RowReader(
        own.pop("column", None),
        Template.read(template) if template else None,
        system,
        own.get("embed", False),
        own.pop("row_options", None),
    )
    schema = _read_schema(given.pop("schema")) if "schema" in given else None

    read = read_sampling({name: given.pop(name) for name in sorted(SAMPLING_NAMES & {*given})})
    sampling = read.model_dump(mode="json", exclude_unset=True)
    fields = {
        name: (OBJECT if name == "chat_template_kwargs" else FLAG).read(name, given.pop(name))
        for name in JOB_OPTIONS
        if name in given
    }
    fields |= {"language": own.pop("language")} if "language" in own else {}
    for name in given:
        if meant := one_edit_away(name, sorted({*_OWN, "schema", *JOB_OPTIONS, *SAMPLING_NAMES})):
            raise InvalidRequest(f"There is no option {name}. Did you mean {meant}?")
    if schema:
        schema.constrain(sampling)

    if "endpoint" in own:
        _refuse_beside_endpoint([*given, *({"instances"} & own.keys())])
        fields |= {"model": own["model"]} if "model" in own else {}
    elif "api_key" in own:
        raise InvalidRequest("api_key applies only with --endpoint.")
    elif "model" in own:
        given["model_name"] = own["model"]
    size = {"dimensions": own.pop("dimensions")} if "dimensions" in own else {}
    embedding = sampling | fields | size if own.get("embed") else None
    defaults = JobDefaults(sampling, fields, schema, embedding, "model" in own)
    return BatchOptions(
        **own,
        reader=reader,
        defaults=defaults,
        given=sourced,
        notes=notes,
        engine=given,
        environ=dict(environ),
    )


def _refuse_conflicts(own: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    if "column" in own and "template" in own:
        raise InvalidRequest("--column and --template both say what the prompt is. Give one.")
    if own.get("embed") and (names := sorted(_FOR_GENERATING & {*own, *others})):
        raise InvalidRequest(f"{', '.join(names)} cannot go with --embed, which generates nothing.")
    if "wrap" in own and "endpoint" in own:
        raise InvalidRequest(f"--wrap cannot go with --endpoint. {RUNS_IN_WORKER}")
    if "dimensions" in own and not own.get("embed"):
        raise InvalidRequest("dimensions applies only with --embed.")
    if own.get("retry_failed") and "output" not in own:
        raise InvalidRequest("--retry-failed needs the --output whose failed rows it redoes.")


def _text_or_file(name: str, value: str | None) -> str | None:
    if value is None or not value.startswith("@"):
        return value
    # An editor ends a file with a line end, which is no part of the prompt.
    return str(
        TEXT.read(f"The {name} in {value[1:]}", _read_file(name, value[1:]).removesuffix("\n"))
    )


def _read_schema(value: Any) -> Schema:
    """Read `--schema`, which is a file's name or the schema itself."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        path = value.removeprefix("@")
        try:
            value = json.loads(_read_file("schema", path))
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"The schema in {path} is not valid JSON: {error}.") from None
    return Schema.read(value)


def _read_file(name: str, path: str) -> str:
    try:
        return read_text(read_path(path))
    except OSError as error:
        raise InvalidRequest(f"The {name} cannot be read from {path}: {error.strerror}.") from None


def _refuse_beside_endpoint(names: list[str]) -> None:
    if names:
        raise InvalidRequest(
            f"{', '.join(names)} cannot go with --endpoint, which takes only sampling options: "
            "the engine's are set where the endpoint is deployed."
        )
