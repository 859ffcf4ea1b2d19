"""Reads what a Generator is given into engine options and native job inputs."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from podllm.client import routes
from podllm.client.packing import TOOL_OPTIONS, sampling_of
from podllm.client.sampling_params import not_overridden, read_config
from podllm.client.schema import Schema
from podllm.config.aliases import GENERATOR_NAMES
from podllm.errors import InvalidRequest, StartupError
from podllm.fields.casts import TEXT, number, show
from podllm.fields.names import Fields, unknown_name
from podllm.fields.values import read_path
from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.prompts import with_system
from podllm.jobs.sampling import SAMPLING_NAMES, Sampling

_SET_BY_THE_METHOD = {"prompt", "messages", "stream", "use_openai_format"}
CALL_OPTIONS = {
    *(*SAMPLING_NAMES, *NativeInput.model_fields, *TOOL_OPTIONS),
    *("batch_size", "system", "schema", "timeout"),
} - _SET_BY_THE_METHOD
_SECONDS = number(0, 1e9, above=True)


def engine_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Give each option the name of its setting. The engine judges the names that are left."""
    fields = Fields()
    try:
        for name, value in given.items():
            if value is not None:
                fields.add(GENERATOR_NAMES.get(name, name), value, name)
    except InvalidRequest as error:
        raise StartupError(error.message, error.param) from None
    options = fields.values
    if "model_name" not in options and "vllm_config_file" not in options:
        raise StartupError("Name a model: a Hugging Face id or a folder.", "model")
    return options


@dataclass(frozen=True)
class GeneratorRequest:
    """One call's rows. Its options are checked here, so a bad one costs no job."""

    prompts: list[Any]
    rows: list[dict[str, Any]]
    samplings: list[Sampling]
    """One per row."""
    schema: Schema | None
    timeout: float | None

    @classmethod
    def read(cls, field: str, prompts: Any, given: Mapping[str, Any]) -> Self:
        if "stream" in given:
            raise InvalidRequest("stream is a method of Generator, not an option.", "stream")
        options = _known(given, {*CALL_OPTIONS, "generation_config"})
        timeout = _take_timeout(options)
        schema = Schema.read(options.pop("schema")) if "schema" in options else None
        prompts = sent = _as_list(field, prompts, int if field == "prompt" else Mapping)[0]
        if system := options.pop("system", None):
            system, field = TEXT.read("system", system), "messages"
            # What is no prompt stays as it is, to fail alone.
            sent = [
                with_system(p, system, default=True) if isinstance(p, str | list) and p else p
                for p in prompts
            ]
        _check_tools(field, options)

        parameters = _take_parameters(options)
        per_prompt = isinstance(parameters, list)
        if per_prompt and len(parameters) != len(prompts):
            raise InvalidRequest(
                f"A list of sampling_params needs one per prompt, {len(prompts)} here, "
                f"got {len(parameters)}.",
                "sampling_params",
            )
        jobs = [_with_parameters(options, p) for p in (parameters if per_prompt else [parameters])]
        samplings = [sampling_of(schema.constrain(job) if schema else job) for job in jobs]
        if not per_prompt:
            jobs, samplings = jobs * len(prompts), samplings * len(prompts)
        rows = [{**job, field: prompt} for job, prompt in zip(jobs, sent, strict=True)]
        return cls(prompts, rows, samplings, schema, timeout)

    def refuse_samples(self, caller: str) -> None:
        if (n := max((sampling.n for sampling in self.samplings), default=1)) > 1:
            raise InvalidRequest(
                f"{caller} gives one answer per prompt, so n must be 1, got {n}. "
                "Generator.generate gives several.",
                "n",
            )


@dataclass(frozen=True)
class RouteRequest:
    """A call that generates nothing: its items, and the fields for the route's body."""

    route: routes.Route
    items: list[Any]
    options: dict[str, Any]
    timeout: float | None
    single: bool
    """Whether to return one value, and not a list of one."""

    @classmethod
    def read(cls, route: routes.Route, name: str, given: Any, options: Mapping[str, Any]) -> Self:
        options = _known(options, {*route.options, "model", "timeout"})
        part = {routes.TOKENIZE: Mapping, routes.DETOKENIZE: int}.get(route)
        items, single = _as_list(name, given, part)
        kind = list if part is int else (str, list) if part else str
        for position, item in enumerate(items):
            if not isinstance(item, kind):
                wanted = "a list of token ids" if part is int else "a text"
                message = f"{name}[{position}] must be {wanted}, got {show(item)}."
                raise InvalidRequest(message, name)
        return cls(route, items, options, _take_timeout(options), single and bool(part))

    @classmethod
    def of_audio(cls, given: Any, options: Mapping[str, Any]) -> Self:
        options = _known(options, {*routes.TRANSCRIBE.options, "model", "timeout"})
        single = isinstance(given, str | os.PathLike | bytes)
        items = [given] if single else _as_list("audio", given, None)[0]
        for position, item in enumerate(items):
            if not isinstance(item, str | os.PathLike | bytes):
                message = f"audio[{position}] must be a path or a file's bytes, got {show(item)}."
                raise InvalidRequest(message, "audio")
        items = [item if isinstance(item, bytes) else read_path(item) for item in items]
        return cls(routes.TRANSCRIBE, items, options, _take_timeout(options), single)


def _known(given: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    for name in given:
        if name not in names:
            raise unknown_name(name, names, "the call's options")
    return {name: _plain(value) for name, value in given.items() if value is not None}


def _take_timeout(options: dict[str, Any]) -> float | None:
    return _SECONDS.read("timeout", options.pop("timeout")) if "timeout" in options else None


def _check_tools(field: str, options: dict[str, Any]) -> None:
    if options.get("tools") and field == "prompt" and not options.get("apply_chat_template"):
        raise InvalidRequest("tools need a conversation. Use chat.", "tools")
    if not options.get("tools"):
        if options.get("tool_choice") not in (None, "auto", "none"):
            raise InvalidRequest("tool_choice needs tools.", "tool_choice")
        for name in TOOL_OPTIONS:
            options.pop(name, None)


def _take_parameters(options: dict[str, Any]) -> Any:
    names = [name for name in ("sampling_params", "generation_config") if name in options]
    if len(names) > 1:
        message = "sampling_params and generation_config are the same option. Give one of them."
        raise InvalidRequest(message, "generation_config")
    return options.pop(names[0]) if names else None


def _with_parameters(options: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """Add `sampling_params`. A configuration object is full of defaults, so keywords win."""
    if isinstance(parameters, Mapping):
        parameters = {name: _plain(value) for name, value in parameters.items()}
    elif not isinstance(parameters, str | None):
        parameters = not_overridden(read_config(parameters), options)
    return {**options, "sampling_params": parameters} if parameters else options


def field_for(prompt: Any) -> str:
    """Which field of a job takes this: `messages` for conversations, else `prompt`."""
    while isinstance(prompt, list | tuple) and prompt:
        prompt = prompt[0]
    return "messages" if isinstance(prompt, Mapping) else "prompt"


def _as_list(name: str, given: Any, part: type | None) -> tuple[list[Any], bool]:
    """Return a list of items, and whether just one was given: a text, or a list of `part`."""
    if hasattr(given, "columns") or hasattr(given, "column_names"):
        raise InvalidRequest(
            f'{name} is a {type(given).__name__}. Give one of its columns, as table["title"], '
            "or build a list of texts from several.",
            name,
        )
    given = _plain(given)
    if isinstance(given, str) and name != "messages":
        return [given], True
    if isinstance(given, str | bytes | Mapping | set) or not isinstance(given, Iterable):
        wanted = {
            "prompt": "a text, a list of token ids, or a list of those",
            "messages": "a list of messages, or a list of those",
        }.get(name, "a list")
        raise InvalidRequest(f"{name} must be {wanted}, got {type(given).__name__}.", name)
    items = [_plain(item) for item in given]
    return ([items], True) if part and items and isinstance(items[0], part) else (items, False)


def _plain(value: Any) -> Any:
    """Convert a tuple, or an array or number of NumPy, pandas or torch, to JSON's types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
