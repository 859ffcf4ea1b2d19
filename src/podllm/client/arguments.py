"""Reads what a Generator is given into engine options and native job inputs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from podllm.client.generating import TOOL_OPTIONS, with_system
from podllm.client.packing import sampling_of
from podllm.client.sampling_params import not_overridden, read_config
from podllm.client.schema import Schema
from podllm.errors import InvalidRequest, StartupError
from podllm.fields.casts import TEXT, number, show
from podllm.fields.names import unknown_name
from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.sampling import SAMPLING_NAMES, Sampling

_OTHER_ENGINE_NAMES = {
    "model": "model_name",
    "model_path": "model_name",
    "llm": "model_name",
    "tensor_parallel": "tensor_parallel_size",
    "load_dtype": "dtype",
}
_SET_BY_THE_METHOD = {"prompt", "messages", "stream", "use_openai_format"}
CALL_OPTIONS = {
    *(*SAMPLING_NAMES, *NativeInput.model_fields, *TOOL_OPTIONS),
    *("batch_size", "system", "schema", "timeout"),
} - _SET_BY_THE_METHOD
_SECONDS = number(0, 1e9, above=True)


def engine_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Give each option the name of its setting. The engine judges the names that are left."""
    options: dict[str, Any] = {}
    spelt_as: dict[str, str] = {}
    for name, value in given.items():
        if value is None:
            continue
        setting = _OTHER_ENGINE_NAMES.get(name, name)
        if options.setdefault(setting, value) != value:
            raise StartupError(
                f"{spelt_as[setting]}={options[setting]!r} and {name}={value!r} are the same "
                "option. Give one of them.",
                name,
            )
        spelt_as[setting] = name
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
        prompts = sent = _as_list(field, prompts)
        if system := options.pop("system", None):
            system, field = TEXT.read("system", system), "messages"
            # What is no prompt stays as it is, to fail alone.
            sent = [
                with_system(p, system) if isinstance(p, str | list) and p else p for p in prompts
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

    items: list[Any]
    options: dict[str, Any]
    timeout: float | None
    single: bool
    """Whether one item was given, and not a list."""

    @classmethod
    def read(
        cls, name: str, items: Any, given: Mapping[str, Any], known: Collection[str], of: type = str
    ) -> Self:
        """An item is a text, or else a list `of` token ids or messages."""
        options = _known(given, {*known, "model", "timeout"})
        timeout = _take_timeout(options)
        _refuse_table(name, items)
        items = _plain(items)
        if isinstance(items, bytes | Mapping | set) or not isinstance(items, Iterable):
            raise InvalidRequest(f"{name} must be a list, got {type(items).__name__}.", name)
        listed = items if isinstance(items, str) else [_plain(item) for item in items]
        single = isinstance(listed, str) or (of is not str and _starts_with(listed, of))
        found = [listed] if single else list(listed)
        for position, item in enumerate(found):
            if not isinstance(item, {str: str, int: list}.get(of, (str, list))):
                wanted = "a list of token ids" if of is int else "a text"
                raise InvalidRequest(
                    f"{name}[{position}] must be {wanted}, got {show(item)}.", name
                )
        return cls(found, options, timeout, single)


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
    """A configuration object is full of defaults, so keywords win over it."""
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


def _as_list(field: str, prompts: Any) -> list[Any]:
    """A single prompt, list of token ids or conversation counts as a list of one."""
    _refuse_table(field, prompts)
    prompts = _plain(prompts)
    if isinstance(prompts, str) and field == "prompt":
        return [prompts]
    if isinstance(prompts, str | bytes | Mapping | set) or not isinstance(prompts, Iterable):
        wanted = "a text, a list of token ids" if field == "prompt" else "a list of messages"
        raise InvalidRequest(
            f"{field} must be {wanted}, or a list of those, got {type(prompts).__name__}.", field
        )
    items = [_plain(item) for item in prompts]
    return [items] if _starts_with(items, int if field == "prompt" else Mapping) else items


def _starts_with(items: list[Any], kind: type) -> bool:
    return bool(items) and isinstance(items[0], kind)


def _refuse_table(name: str, value: Any) -> None:
    """Going through a table gives its columns' names, or its rows."""
    if hasattr(value, "columns") or hasattr(value, "column_names"):
        raise InvalidRequest(
            f'{name} is a {type(value).__name__}. Give one of its columns, as table["title"], '
            "or build a list of texts from several.",
            name,
        )


def _plain(value: Any) -> Any:
    """Tuples, and the arrays and numbers of NumPy, pandas and torch, as JSON knows them."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
