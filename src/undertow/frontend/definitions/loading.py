"""Finds the syntax tree of a function, and makes sure that it is that of the loaded code.

Python keeps only bytecode, so the source comes from the function's file. If that file may have
changed since Python loaded it, it is compiled again, and must give the same bytecode.
"""

import __future__

import ast
import functools
import inspect
import linecache
import os
import sys
import time
import traceback
import types
import warnings
from collections.abc import Hashable, Iterator, Sequence
from importlib.machinery import SourceFileLoader

from undertow.frontend.definitions.source import Definition
from undertow.frontend.unsupported import Unsupported
from undertow.system import change_time

# The times of files come from a coarser clock, which may be a little behind this one.
_IMPORT_TIME = time.time() - 0.05
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def read_lines(function: types.FunctionType) -> list[str]:
    """Returns the lines that the function's file holds now."""
    code = function.__code__
    if code.co_filename == "<timed exec>":
        texts = (text for text in _timed_cells() if _compiles_to(text, code))
        return next(texts, "").splitlines(keepends=True)
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    # Since 3.13, Python keeps what was typed at the prompt in a cache of its own.
    return lines or getattr(linecache, "_getlines_from_code", lambda code: [])(code)


def _timed_cells() -> Iterator[str]:
    """Yields the text of IPython's `%%time` cells, newest first. `linecache` does not have them."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "IPython.core.magics.execution":
            if isinstance(running := frame.f_locals.get("expr"), str):
                yield running
    if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        for cell in reversed(shell.history_manager.input_hist_raw):
            first, _, body = cell.lstrip().partition("\n")
            if first.startswith("%%time"):
                yield shell.transform_cell(body)


def may_have_changed(function: types.FunctionType) -> bool:
    """Returns whether the function's file may differ from what Python loaded.

    Other files are not compared with their bytecode, because it may differ for a harmless reason:
    an import hook such as pytest's has rewritten it, or another release of Python compiled it.
    """
    path, module = function.__code__.co_filename, function.__globals__
    try:
        status, changed = os.stat(path), change_time(path)
    except (OSError, ValueError):  # it is a notebook cell, or a member of an archive
        return False
    if max(status.st_mtime, changed) >= _IMPORT_TIME:
        return True
    if type(module.get("__loader__")) is not SourceFileLoader or module.get("__file__") != path:
        return False
    # The file may have changed before undertow was imported, unless its cached bytecode is newer.
    try:
        return os.stat(module.get("__cached__") or "").st_mtime < status.st_mtime
    except OSError:
        return True


def find_definition(code: types.CodeType, lines: Sequence[str], verify: bool) -> Definition:
    """Returns the definition of `code` among `lines`. With `verify`, they must compile to it."""
    if code.co_flags & _SUSPENDS:
        raise Unsupported(f"`{code.co_name}` is a coroutine", "leave out `async`")
    text = "".join(lines)
    if text and verify and not _compiles_to(text, code):
        raise Unsupported(
            f"the file that defines `{code.co_name}` has changed since Python loaded it",
            "restart Python, or reload the module",
        )
    candidates = [
        node
        for node in (ast.walk if code.co_name == "<lambda>" else _walk_statements)(_parse(text))
        if isinstance(node, Definition)
        and _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
        and _encloses(node, code)
    ]
    if not candidates:
        raise Unsupported(
            f"the source of `{code.co_name}` is not available",
            "define it with `def` in a file or a notebook cell, not by `exec` or at the prompt",
        )
    return max(candidates, key=lambda node: node.col_offset)


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # importing the file gave them already
        try:
            return ast.parse(text)
        except SyntaxError:
            return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _compile_all(text: str, flags: int) -> list[types.CodeType]:
    """Returns the code of a module and of everything that it defines, at any depth."""
    with warnings.catch_warnings(action="ignore"):
        try:
            found = [compile(text, "<source>", "exec", flags, dont_inherit=True)]
        except SyntaxError:
            return []
    for outer in found:
        found += [inner for inner in outer.co_consts if isinstance(inner, types.CodeType)]
    return found


def _compiles_to(text: str, code: types.CodeType) -> bool:
    inherited = code.co_flags & __future__.annotations.compiler_flag
    return any(
        other.co_firstlineno == code.co_firstlineno and _fingerprint(other) == _fingerprint(code)
        for other in _compile_all(text, inherited)
    )


def _fingerprint(value: object) -> Hashable:
    """Returns a key that is equal for equal code, or for equal constants in code."""
    if isinstance(value, frozenset):
        return frozenset(map(repr, value))
    if not isinstance(value, types.CodeType):
        return repr(value)
    return (
        (value.co_name, value.co_flags, value.co_code, value.co_exceptiontable),
        (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount),
        (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars),
        tuple(map(_fingerprint, value.co_consts)),
        tuple(value.co_positions()),  # these tell apart lambdas that share a line
    )


def _walk_statements(root: ast.AST) -> Iterator[ast.AST]:
    """Works as `ast.walk` does, but skips the expressions, which are most of the nodes."""
    nodes = [root]
    for node in nodes:
        yield node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            nodes += getattr(node, field, ())


def _first_line(node: Definition) -> int:
    return (*getattr(node, "decorator_list", ()), node)[0].lineno


def _encloses(node: Definition, code: types.CodeType) -> bool:
    """Returns whether `code` lies within `node`, which tells apart lambdas that share a line."""
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column or 0) and (end_line or 0, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_column
    )


def with_private_names(node: Definition, code: types.CodeType) -> Definition:
    """Renames each attribute `__x` in a method to `_Class__x`, as Python has in its code."""
    private = [
        part
        for part in ast.walk(node)
        if isinstance(part, ast.Attribute) and part.attr[:2] == "__" != part.attr[-2:]
    ]
    codes = [code] if private else []
    for each in codes:
        codes += [x for x in each.co_consts if isinstance(x, types.CodeType)]
    names = [name for each in codes for name in each.co_names if name.startswith("_")]
    for part in private:
        part.attr = next((name for name in names if name.endswith(part.attr)), part.attr)
    return node
