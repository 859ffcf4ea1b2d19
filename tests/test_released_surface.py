"""What the user docs of release 6aa1a8b show must stay. tests/released/surface.json lists it.

Running this file prints all that exists today. To record a release, add what its user docs show.
"""

import inspect
import json
import sys
from pathlib import Path

import typer

import podllm
from podllm.cli import app
from podllm.config import Settings
from podllm.config.aliases import ALIASES, REMOVED, TRANSLATED
from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.routes import OFFERED
from podllm.jobs.sampling import SAMPLING_NAMES
from tests.support.jobs import call

RELEASED = Path(__file__).parent / "released"


def arguments(name, function):
    """Each way to pass each argument: by position and by keyword. `?` marks an optional one."""
    parameters = inspect.signature(function).parameters.values()
    for position, one in enumerate(one for one in parameters if one.name not in ("self", "cls")):
        optional = "" if one.default is one.empty else "?"
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            yield f"{name}({position}{optional})"
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            yield f"{name}({one.name}={optional})"
        if one.kind is one.VAR_KEYWORD:
            yield f"{name}(**)"


def python_names():
    for name in podllm.__all__:
        yield name
        value = getattr(podllm, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            yield from arguments(name, value)
        if inspect.isclass(value):
            for member in {*dir(value), *inspect.get_annotations(value)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    inner = getattr(value, member, None)
                    if inspect.isfunction(inner) or inspect.ismethod(inner):
                        yield from arguments(f"{name}.{member}", inner)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"{name} {flag}" for one in command.params for flag in one.opts if "-" in flag)


def surface(server):
    description = call(server, "/openapi.json")
    variables = {*Settings.model_fields, *REMOVED, *TRANSLATED, *sum(ALIASES.values(), ())}
    routes = [f"{verb} {path}" for path, verbs in description["paths"].items() for verb in verbs]
    return {
        "python": sorted(set(python_names())),
        "flags": sorted(flags()),
        "variables": sorted({name.upper() for name in variables}),
        "routes": sorted([*routes, *(f"{verb} {path}" for path, verb in OFFERED.items())]),
        "job fields": sorted({*NativeInput.model_fields, *SAMPLING_NAMES}),
    }


def test_every_documented_name_argument_flag_variable_and_route_is_still_there(fake_server):
    now = surface(fake_server)
    for kind, names in json.loads((RELEASED / "surface.json").read_text()).items():
        assert set(names) - set(now[kind]) == set(), kind


if __name__ == "__main__":
    from tests.support.servers import FAKE, serve

    with serve(FAKE) as server:
        json.dump(surface(server), sys.stdout, indent=0)
