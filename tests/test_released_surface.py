"""What release f492ee4 published must stay. tests/released/ holds its surface and its quickstart.

tests/e2e/test_batch_resume.py opens its progress file. To record a later release, run this file
there and commit what it prints.
"""

import inspect
import json
import sys
from pathlib import Path

import typer

import podllm
import podllm.client
from podllm.cli import app
from podllm.config import Settings
from podllm.config.aliases import ALIASES, REMOVED, TRANSLATED
from podllm.deploy.smoke import smoke
from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.routes import OFFERED
from podllm.jobs.sampling import SAMPLING_NAMES
from tests.support.jobs import call

RELEASED = Path(__file__).parent / "released"


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
        optional = "" if parameter.default is parameter.empty else "?"
        yield f"{name}({place}: {parameter.name}{optional})"


def python_names():
    for module in (podllm, podllm.client):
        for name in module.__all__:
            yield name
            yield from arguments(name, value := getattr(module, name))
            for member, inner in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(function := getattr(inner, "__func__", inner)):
                        yield from arguments(f"{name}.{member}", function)


def flags():
    smoke_app = typer.Typer()
    smoke_app.command()(smoke)
    commands = {**typer.main.get_command(app).commands, "smoke": typer.main.get_command(smoke_app)}
    for name, command in commands.items():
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


def test_every_released_name_argument_flag_variable_and_route_is_still_there(fake_server):
    now = surface(fake_server)
    for kind, names in json.loads((RELEASED / "surface.json").read_text()).items():
        assert set(names) - set(now[kind]) == set(), kind


if __name__ == "__main__":
    from tests.support.servers import FAKE, serve

    with serve(FAKE) as server:
        json.dump(surface(server), sys.stdout, indent=0)
