"""Finds a `wrap` by its name, and carries one to the process that will run it."""

import base64
import hashlib
import importlib.util
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from podllm.errors import PodllmError, StartupError
from podllm.fields.values import read_path
from podllm.jobs.wrap import Wrap

RUNS_IN_WORKER = "It runs in the worker: pass it to podllm.run in that endpoint's handler.py."
_FORMS = "wrap must be module:function or FILE.py:function"


@dataclass(frozen=True)
class WrapFile:
    """A wrap with the text of its file, so that every engine of a run has the same one."""

    module: str
    function: str
    path: str
    source: bytes = field(repr=False)
    folder: str
    """Where its own imports are looked for, after the installed packages."""

    @classmethod
    def find(cls, name: str) -> Self:
        """Find a wrap's file without running it, in the working folder before the packages."""
        module, _, function = name.rpartition(":")
        if not (module and all(map(str.isidentifier, function.split(".")))):
            raise StartupError(f"{_FORMS}, got {name!r}.", "wrap")
        if module.endswith(".py"):
            path = read_path(module).absolute()
            module, folder = path.stem, str(path.parent)
        elif (spec := _find_module(module)) and spec.origin and spec.origin.endswith(".py"):
            path, folder = Path(spec.origin), os.getcwd()
        else:
            where = "in the working folder or among the installed packages"
            raise StartupError(f"{_FORMS}, and there is no module {module} {where}.", "wrap")
        try:
            return cls(module, function, str(path), path.read_bytes(), folder)
        except OSError as error:
            raise StartupError(f"The wrap in {path} cannot be read: {error.strerror}.") from None

    @property
    def fingerprint(self) -> str:
        return f"{self.function} of the file {hashlib.sha256(self.source).hexdigest()[:16]}"

    def load(self) -> Wrap:
        sys.path.append(self.folder)
        spec = importlib.util.spec_from_file_location(self.module, self.path)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(self.module, module)
        with _loading(f"in {self.path}"):
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        try:
            return checked(attrgetter(self.function)(module))
        except AttributeError:
            raise StartupError(f"{self.path} has no {self.function} to wrap with.") from None


def _find_module(name: str) -> ModuleSpec | None:
    """Find a module part by part, since importlib would run each package on the way."""
    if not all(map(str.isidentifier, parts := name.split("."))):
        return None
    spec = PathFinder.find_spec(parts[0], [os.getcwd()])
    with suppress(ValueError):
        spec = spec or importlib.util.find_spec(parts[0])
    for part in parts[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def checked(wrap: Any) -> Wrap:
    """Refuse at the start what would fail every job."""
    wanted = "wrap must be an async generator: `async def wrap(job, call_next)` with a `yield`"
    if not callable(wrap) or inspect.iscoroutinefunction(wrap) or inspect.isgeneratorfunction(wrap):
        raise StartupError(f"{wanted}, got {wrap!r:.200}.", "wrap")
    try:
        inspect.signature(wrap).bind("job", "call_next")
    except TypeError:
        raise StartupError(f"{wanted}, got one of {inspect.signature(wrap)}.", "wrap") from None
    return wrap  # type: ignore[no-any-return]


def pack(wrap: Wrap | WrapFile | str) -> str:
    """Serialize a wrap as text, for a child process."""
    if isinstance(wrap, str):
        wrap = WrapFile.find(wrap)
    if isinstance(wrap, WrapFile):
        paths, pickled = [], pickle.dumps(wrap)
    else:
        paths, pickled = [os.path.abspath(path) for path in sys.path], _pickled(checked(wrap))
    return base64.b64encode(pickle.dumps((paths, pickled))).decode()


def _pickled(wrap: Wrap) -> bytes:
    """Pickle a module's function by name, and a script's or a notebook's with all it uses."""
    try:
        import cloudpickle

        return bytes(cloudpickle.dumps(wrap))
    except Exception as error:
        raise StartupError(
            f"The wrap runs in the engine's process, and cannot be sent there: {error}. "
            'Put it in a module of its own, and pass "module:function".',
            "wrap",
        ) from None


def unpack(packed: str) -> Wrap:
    paths, pickled = pickle.loads(base64.b64decode(packed))
    sys.path += [path for path in paths if path not in sys.path]
    with _loading("that was passed"):
        wrap: Wrap | WrapFile = pickle.loads(pickled)
    return wrap.load() if isinstance(wrap, WrapFile) else wrap


@contextmanager
def _loading(which: str) -> Iterator[None]:
    try:
        yield
    except PodllmError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename != __file__]
        place = f", in line {theirs[-1].lineno} of {theirs[-1].filename}" if theirs else ""
        raise StartupError(
            f"The wrap {which} failed to load: {type(error).__name__}: {error}{place}.", "wrap"
        ) from None
