"""Has mypy follow engine/ into a release's source: imports, attributes and arguments."""

import ast
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from builder.tools import package_folder

# vLLM's classes get their fields from these. Every other library stays unread, the installed vLLM
# above all, which would stand in for a module that the release has lost.
_READ_TOO = ("msgspec", "pydantic", "pydantic_core")
_MYPY = """
    -m mypy --config-file= --no-site-packages --follow-imports=silent --check-untyped-defs
    --no-strict-optional --output=json
"""
_CODES = {"attr-defined", "union-attr", "call-arg", "call-overload", "name-defined"}


@dataclass(frozen=True)
class Misfit:
    file: str
    line: int
    message: str


def misfits(engine: Path, release: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        root, package = Path(scratch), engine.parent
        copy = shutil.copytree(package, root / package.name) / engine.name
        for library in (release, *map(package_folder, _READ_TOO)):
            (root / library.name).symlink_to(library)
        found = _run_mypy(root, copy)
        for file in copy.rglob("*.py"):
            _drop_imports_not_used(file, {at.line for at in found if root / at.file == file})
        found = _run_mypy(root, copy)
    return [f"{misfit.file}:{misfit.line}: {misfit.message}" for misfit in found]


def _run_mypy(root: Path, engine: Path) -> list[Misfit]:
    command = [sys.executable, "-P", *_MYPY.split(), str(engine.relative_to(root))]
    mypy = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if mypy.returncode not in (0, 1) or mypy.stderr:
        sys.exit(f"mypy could not read the sources:\n{mypy.stdout}{mypy.stderr}")
    return [
        Misfit(error["file"], error["line"], error["message"])
        for error in map(json.loads, filter(None, mypy.stdout.splitlines()))
        if error["code"] in _CODES or (error["code"] == "import-not-found" and _is_vllm(error))
    ]


def _is_vllm(error: dict[str, str]) -> bool:
    return error["message"].split('"')[1].partition(".")[0] == "vllm"


def _drop_imports_not_used(file: Path, failing: set[int]) -> None:
    """Where `except ImportError` offers other imports, keep only those that Python would use."""
    source = file.read_text()
    lines = source.splitlines()
    for first_choice, fallback in _import_choices(ast.parse(source)):
        first_fails = any(failing.intersection(_lines_of(node)) for node in first_choice)
        for node in first_choice if first_fails else fallback:
            for number in _lines_of(node):
                lines[number - 1] = " " * node.col_offset + "pass"
    file.write_text("\n".join(lines) + "\n")


def _import_choices(module: ast.Module) -> Iterator[tuple[list[ast.stmt], list[ast.stmt]]]:
    def imports(block: list[ast.stmt]) -> list[ast.stmt]:
        return [node for node in block if isinstance(node, ast.Import | ast.ImportFrom)]

    for node in ast.walk(module):
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                caught = ast.unparse(handler.type) if handler.type else ""
                if "ImportError" in caught or "ModuleNotFoundError" in caught:
                    yield imports(node.body), imports(handler.body)


def _lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
