"""The README, the guides and the help. The deploy guide is run in tests/deploy/test_guide.py."""

import csv
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from podllm.cli import app
from tests.support.fake_engine import counted
from tests.support.manual import code_blocks
from tests.support.process import ROOT, Process
from tests.support.servers import FAKE, serve

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def shell(script, folder):
    """Run the commands as a user with .venv activated would, and return what they print."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Process("-ec", script, program="sh", cwd=folder, PATH=path) as commands:
        assert commands.wait() == 0, commands.log
    return commands.log


@pytest.mark.engine
@pytest.mark.parametrize("page", ["README.md", "docs/clients.md"])
def test_the_first_chat_on_a_page_is_answered(smol_server, capsys, page):
    exec(code_blocks(page, "python", smol_server.url)[0], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.engine
def test_the_calling_guide_streams_parses_and_is_refused(smol_server, capsys):
    chat, parse, _, _, error = code_blocks("docs/guides/call.md", "python", smol_server.url)
    exec(chat, names := {})
    assert "Paris" in capsys.readouterr().out
    exec(parse, names)
    assert capsys.readouterr().out == "Paris\n"
    exec(error, names)
    assert capsys.readouterr().out.startswith("temperature temperature must be")


def test_the_calling_guide_calls_a_tool_and_sends_an_image(
    fake_server, capsys, monkeypatch, tmp_path
):
    """The shared real model can do neither."""
    chat, _, tool, image, _ = code_blocks("docs/guides/call.md", "python", fake_server.url)
    monkeypatch.chdir(tmp_path)
    Path("photo.png").write_bytes(b"\x89PNG")
    exec(chat + tool + image, names := {})
    assert names["messages"][-1]["content"].endswith("+00:00")
    assert capsys.readouterr().out.endswith(f"{counted(16)}\n{counted(50)}\n")


@pytest.mark.engine
def test_the_labelling_guide_labels_every_ticket(smol_server, tmp_path):
    page = "docs/guides/label.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "batch.json").write_text(*code_blocks(page, "json", smol_server.url))
    shell("".join(code_blocks(page, "sh")), tmp_path)

    assert (ROOT / "examples/tickets.csv").read_text().startswith(*code_blocks(page, "csv"))
    for name, count in ("trial.csv", 2), ("labels.csv", 6):
        rows = list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        assert [row["id"] for row in rows] == [f"T-{number + 1}" for number in range(count)]
        assert {row["team"] for row in rows} <= {"billing", "technical", "sales"}
        assert {row["urgent"].lower() for row in rows} <= {"true", "false"}


def test_the_guides_wrap_answers_one_chat_and_refuses_the_other(tmp_path):
    page = "docs/guides/logic.md"
    (tmp_path / "mine.py").write_text("\n".join(code_blocks(page, "python")))
    flags = shlex.split(code_blocks(page, "sh")[0].partition("podllm serve")[2])
    with serve(FAKE, flags=flags, cwd=tmp_path) as server:
        printed = shell(code_blocks(page, "sh", server.url)[1], tmp_path)
        server.wait_for(r" support \{'input': 3, 'output': 20\}")
    assert counted(20) in printed
    assert "That is not allowed here." in printed


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_a_command_is_in_the_readme_and_its_help_has_an_example(command):
    assert f"`{command}`" in (ROOT / "README.md").read_text()
    shown = CliRunner().invoke(app, [command, "--help"], env={"COLUMNS": "200"}).output
    assert re.search(rf"Example: .*podllm {command}", shown)
    assert command != "batch" or "--apply-chat-template" in shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
