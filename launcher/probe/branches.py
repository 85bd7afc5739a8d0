"""Reading from a program's text whether it is sure to run a line again."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence

from .debuglog import passed_over

_MAIN_TEST = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)


def is_import_statement(file: str, line: int) -> bool:
    return any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in _at((file, line)))


def is_certain(callers: Sequence[tuple[str, int]]) -> bool:
    """Whether the outermost of these lines always leads to the innermost, which comes first, short of an exception."""
    if not all(_is_unconditional(*location) for location in callers):
        return False
    return all(_names_its_callee(outer, inner) for inner, outer in zip(callers, callers[1:]))


def _is_unconditional(file: str, line: int) -> bool:
    tree = _parse(file)
    return bool(tree.body) and not any(_may_skip(node, line) for node in _around(tree, line))


def _names_its_callee(caller: tuple[str, int], callee: tuple[str, int]) -> bool:
    """A module or a function that is chosen at run time, by a config say, may be another one next time."""
    functions = [node.name for node in _at(callee) if isinstance(node, ast.FunctionDef)]
    if not functions:
        return is_import_statement(*caller)
    names = [getattr(node, "id", None) or getattr(node, "attr", None) for node in _at(caller)]
    return functions[-1] in names


def _at(location: tuple[str, int]) -> Iterator[ast.AST]:
    file, line = location
    return _around(_parse(file), line)


def _may_skip(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.If):
        return ast.dump(node.test) != _MAIN_TEST
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return _returns_before(node, line)
    return type(node).__name__ in ("For", "AsyncFor", "While", "ExceptHandler", "Match", "IfExp", "BoolOp")


def _returns_before(node: ast.AST, line: int) -> bool:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and (child.end_lineno or 0) < line:
            return True
        if not isinstance(child, ast.FunctionDef) and _returns_before(child, line):
            return True
    return False


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno") and child.lineno <= line <= getattr(child, "end_lineno", 0):
            yield child
            yield from _around(child, line)


@functools.lru_cache(maxsize=16)
def _parse(file: str) -> ast.Module:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        passed_over()
        return ast.Module([], [])
