"""`Config`: everything that was set, resolved once at an entry point and passed down.

No vLLM is needed for this, so the model can be looked for while vLLM is being imported.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from podllm.config import baked, layers
from podllm.config.aliases import FITNESS_LIMITS, main_name, variables
from podllm.config.findings import Findings
from podllm.config.known import read_number
from podllm.config.near_misses import refuse_near_misses
from podllm.config.raw import RawSetting
from podllm.config.settings import RUNPOD_VOLUME, Settings, read_setting
from podllm.config.translate import translate
from podllm.fields.values import as_text, clean, json_or_text, means_unset, read_object

T = TypeVar("T")

_CALLER_OPTIONS = "_PODLLM_OPTIONS"
LIBRARY_PREFIXES = ("HF_", "HUGGING", "VLLM_")


class Config:
    """podllm's typed `settings`, every option as it was written, and the `findings` about them.

    Reading never raises. A bad value keeps its default, so that a worker can still report it.
    """

    def __init__(self, environ: Mapping[str, str], findings: Findings | None = None) -> None:
        self.environ = environ
        self.findings = findings = findings or Findings()
        from_caller = layers.from_caller(json.loads(environ.get(_CALLER_OPTIONS, "{}")))
        from_variables = layers.from_variables(environ)
        self.entries = [*from_variables, *from_caller]
        """From all places, under today's names. Later ones win."""
        written = (
            layers.from_config_file(self.text("vllm_config_file") or "", findings),
            from_variables,
            layers.from_extra_arguments(environ.get("VLLM_EXTRA_ARGS", ""), findings),
            from_caller,
        )
        self.entries = [given for layer in written for given in translate(layer, findings)]
        refuse_near_misses(environ, self.entries, findings)
        self.entries[:0] = baked.defaults(
            self.text("baked_model_path"), self.text("model"), findings
        )
        self.settings = self._read_settings()
        self._fitness_limits = {
            name.upper(): self.read(name, partial(read_number, rule={"type": kind}))
            for name, kind in FITNESS_LIMITS.items()
        }

    def get(self, name: str) -> RawSetting | None:
        return combine(given for given in self.entries if given.name == name and not given.unset)

    def text(self, name: str) -> str | None:
        given = self.get(name)
        return given.text if given else None

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        """Parse a setting. None if it is unset, or if it is bad, which goes to `findings`."""
        if given := self.get(name):
            try:
                return reader(given.text)
            except ValueError as wanted:
                self.findings.error(given.refusal(wanted))
        return None

    def source(self, name: str) -> str:
        """What to call a setting in a message, whether or not it was set."""
        given = self.get(name)
        return given.source if given else variables(name)[0]

    def export(self) -> None:
        """Copy the variables to `os.environ`, cleaned for the libraries, which read it strictly."""
        for name, value in self.environ.items():
            with suppress(ValueError):  # The locale cannot spell it.
                os.environ.setdefault(name, value)
        if token := self.text("hf_token"):
            os.environ["HF_TOKEN"] = token
        for name in [name for name in os.environ if name.startswith(LIBRARY_PREFIXES)]:
            os.environ[name] = clean(os.environ[name])
            if means_unset(os.environ[name]):
                del os.environ[name]
        for name, limit in self._fitness_limits.items():
            if limit is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = str(limit)

    def _read_settings(self) -> Settings:
        values = {"model_base_path": RUNPOD_VOLUME} if Path(RUNPOD_VOLUME).is_dir() else {}
        for name in Settings.model_fields:
            if (value := self.read(main_name(name), partial(read_setting, name))) is not None:
                values[name] = value
        settings = Settings.model_validate(values)
        if settings.default_min_batch_size > settings.default_batch_size:
            self.findings.error(
                f"{self.source('default_min_batch_size')} ({settings.default_min_batch_size}) "
                f"must be at most DEFAULT_BATCH_SIZE ({settings.default_batch_size})."
            )
        return settings


def with_options(environ: Mapping[str, str], options: Mapping[str, object]) -> dict[str, str]:
    """Put a caller's options on top of `environ`. Unknown names among them are errors.

    They travel as one more variable, so that every child process can redact their secrets.
    """
    texts = {name: as_text(value) for name, value in options.items()}
    return {**environ, _CALLER_OPTIONS: json.dumps(texts)}


def combine(entries: Iterable[RawSetting]) -> RawSetting | None:
    """The last whole value of one setting, with the keys that follow it merged in."""
    whole = None
    for given in entries:
        whole = _with_key(whole, given) if given.keys else given
    return whole


def _with_key(whole: RawSetting | None, piece: RawSetting) -> RawSetting:
    try:
        value = read_object(whole.text) if whole else {}
    except ValueError:
        return whole or piece  # Its own reader reports it.
    inner = value
    for key in piece.keys[:-1]:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    inner[piece.keys[-1]] = json_or_text(piece.text)
    source = f"{whole.source}, {piece.source}" if whole else piece.source
    return replace(piece, text=json.dumps(value), source=source, keys=(), bare=False)
