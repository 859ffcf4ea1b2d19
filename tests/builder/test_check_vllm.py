from textwrap import dedent

import pytest

from builder.check_vllm.signatures import misfits
from builder.check_vllm.vocabulary import vanished_names

ENGINE = """
    from vllm.core import Engine
    from vllm.sampling_params import Params

    try:
        from vllm.old_home import make_parser
    except ImportError:
        from vllm.new_home import make_parser

    def start(app):
        make_parser("name")
        Engine().generate("hi", request_id="1")
        Engine().errored
        Params(max_tokens=1)
        return app.state.online_renderer, "VLLM_CACHE_ROOT", __import__("vllm.cpu")

    def is_new(config):
        try:
            return config.new_runner
        except AttributeError:
            return True
"""
TESTED = {
    "core": """
        class Engine:
            errored = False
            def generate(self, prompt, request_id): ...
    """,
    "sampling_params": """
        import msgspec
        class Params(msgspec.Struct):
            max_tokens: int = 16
    """,
    "old_home": "def make_parser(name): ...",
    "cpu": "",
    "envs": "VLLM_CACHE_ROOT = online_renderer = new_runner = None",
}


def write_package(folder, modules):
    folder.mkdir(parents=True)
    for name, source in {"__init__": "", **modules}.items():
        if source is not None:
            (folder / f"{name}.py").write_text(dedent(source))
    return folder


@pytest.fixture
def check(tmp_path):
    write_package(tmp_path / "podllm", {})
    engine = write_package(tmp_path / "podllm/engine", {"load": ENGINE})
    installed = write_package(tmp_path / "installed/vllm", TESTED)

    def check(**changes):
        release = write_package(tmp_path / "release/vllm", TESTED | changes)
        return misfits(engine, release) + vanished_names(engine, installed, release)

    return check


def test_a_release_that_fits_passes(check):
    assert check() == []


def test_every_kind_of_change_is_found_with_its_line(check):
    problems = check(
        core="class Engine:\n  def generate(self, prompt, request_id, priority): ...",
        sampling_params=TESTED["sampling_params"].replace("max_tokens", "length"),
        old_home=None,
        new_home="def make_parser(): ...",
        envs="",
        cpu=None,
    )
    for line, name in [
        (11, "make_parser"),
        (12, "priority"),
        (13, "errored"),
        (14, "max_tokens"),
        (15, "online_renderer"),
        (15, "VLLM_CACHE_ROOT"),
        (15, "vllm.cpu"),
    ]:
        assert any(f"load.py:{line}:" in text and name in text for text in problems), problems
    assert not any("old_home" in text or "new_runner" in text for text in problems)


def test_a_lost_module_is_not_taken_from_the_installed_vllm(check):
    problems = "\n".join(check(sampling_params=None, old_home=None))
    assert '"vllm.sampling_params"' in problems
    assert '"vllm.new_home"' in problems
