"""Finds the names that types do not reach: options, variables, and attributes of untyped values."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_PYTHONS_OWN = {name for kind in (str, list, dict, set, OSError, Path, re) for name in dir(kind)}


def vanished_names(engine: Path, installed: Path, release: Path) -> list[str]:
    """What engine/ says, and the vLLM that the tests run on says too, but `release` nowhere."""
    gone = _words(installed) - _words(release) - _defined_in(engine.parent) - _PYTHONS_OWN
    problems = {
        f"{file.relative_to(engine.parents[1])}:{line}: vLLM no longer has the name {name}"
        for file in engine.rglob("*.py")
        for line, name in _used_in(file)
        if name in gone
    }
    return sorted(problems)


def _words(package: Path) -> set[str]:
    """Every word of a package's source, and the dotted name of each of its modules."""
    words = set()
    for file in package.rglob("*.py"):
        module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        words |= {module.removesuffix(".__init__"), *re.findall(r"\w+", file.read_text())}
    return words


def _used_in(file: Path) -> Iterator[tuple[int, str]]:
    nodes = list(ast.walk(ast.parse(file.read_text())))
    provided_for = {inner for node in nodes for inner in _with_a_fallback(node)}
    for node in nodes:
        match node:
            case ast.Attribute() if node in provided_for:
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield node.lineno, name
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=str(name)), *_],
            ):
                yield node.lineno, name
            case ast.Constant(value=str(name)) if name.startswith(("VLLM_", "vllm.")):
                yield node.lineno, name


def _with_a_fallback(node: ast.AST) -> Iterator[ast.AST]:
    """What a one-statement `try` with `except AttributeError` holds."""
    match node:
        case ast.Try(body=[only], handlers=[ast.ExceptHandler(type=ast.Name(id="AttributeError"))]):
            yield from ast.walk(only)


def _defined_in(package: Path) -> set[str]:
    """podllm's own functions, parameters and fields, which vLLM may share a name with by chance."""
    names = set()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.arg(arg=name)
                    | ast.AnnAssign(target=ast.Name(id=name))
                    | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
                ):
                    names.add(name)
                case ast.ClassDef(body=body):
                    members = (line for line in body if isinstance(line, ast.Assign))
                    names.update(ast.unparse(member.targets[0]) for member in members)
    return names
