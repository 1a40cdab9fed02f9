"""Compiles and runs a cell, and describes what it raised."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import linecache
import os
import re
import shlex
import site
import sys
import traceback
import warnings
from types import CodeType
from typing import Any

from kernel_channel import encode, shorten
from kernel_display import Display
from kernel_ipython import Magics

KERNEL_FILE = "<kernel>"
MAGIC_LINE = re.compile(r"(\s*)([!%].*)")
MAX_ERROR_TEXT = 64 << 10
MAX_ERROR_VALUE = 15 << 20  # some agents return their answer in an exception


class CellError(Exception):
    """What a cell of another language has raised. Its arguments are a name, a value and a traceback."""


class Cells:
    """Runs cells in one namespace, and in one event loop if they await."""

    def __init__(self, namespace: dict[str, Any], display: Display) -> None:
        self._namespace = namespace
        self._loop: Any = None
        self._magics = Magics(display, _run_command)
        namespace["__magic__"] = _magic

    def evaluate(self, code: str, filename: str) -> object:
        """Returns the value of the last statement, if that is an expression."""
        _find_new_packages()
        lines = _unindented(re.split(r"\r\n|\r|\n", code[1:] if code.startswith("\ufeff") else code))
        if ("get_ipython" in code or not _is_python(lines)) and self._magics.is_available():
            lines = self._with_ipython(lines)
        linecache.cache[filename] = (len(code), None, [line + "\n" for line in lines], filename)
        tree = _parse(lines, filename)
        parts: list[tuple[Any, str]] = [(tree, "exec")]
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr) and not _is_silenced(last, lines):
            tree.body.pop()
            parts.append((ast.Expression(last.value), "eval"))
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        compiled = [compile(part, filename, mode, flags, dont_inherit=True) for part, mode in parts]
        if any(part.co_flags & inspect.CO_COROUTINE for part in compiled):
            return self._run_in_loop(compiled)
        return [eval(part, self._namespace) for part in compiled][-1]

    def _with_ipython(self, lines: list[str]) -> list[str]:
        """Returns a cell as Python. IPython drops blank lines at the start, which would change the others' numbers."""
        blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
        return [""] * blank + self._magics.to_python("\n".join(lines)).split("\n")

    def _run_in_loop(self, parts: list[CodeType]) -> object:
        """Runs the parts of a cell that has a top-level await, and returns the value of the last part."""
        import asyncio  # imported here because it is slow to load, and few cells need it

        raised: list[BaseException] = []

        async def run() -> object:
            value = None
            try:
                for part in parts:
                    value = eval(part, self._namespace)
                    if part.co_flags & inspect.CO_COROUTINE:
                        value = await value
            except BaseException as error:
                raised.append(error)
            return value

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(run())
        try:
            value = self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
            self._loop.run_until_complete(asyncio.wait([task]))
            # The cancellation knows where the cell was waiting.
            raise KeyboardInterrupt().with_traceback(raised[0].__traceback__ if raised else None) from None
        if raised:
            raise raised[0]
        return value


def _find_new_packages() -> None:
    """Lets a cell import what has been installed since the last one, even as the first package of the user's own."""
    importlib.invalidate_caches()
    if site.ENABLE_USER_SITE and site.USER_SITE and site.USER_SITE not in sys.path and os.path.isdir(site.USER_SITE):
        system = [number for number, entry in enumerate(sys.path) if entry in site.getsitepackages()]
        sys.path.insert(min(system, default=len(sys.path)), site.USER_SITE)
        site.addsitedir(site.USER_SITE)


def _unindented(lines: list[str]) -> list[str]:
    """Takes the indentation of the first statement off each line that has it."""
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    return [line[len(indent) :] if line.startswith(indent) else line for line in lines]


def _is_python(lines: list[str]) -> bool:
    try:
        with warnings.catch_warnings():  # the cell is parsed again to be run
            warnings.simplefilter("ignore")
            ast.parse("\n".join(lines))
    except SyntaxError:
        return False
    return True


def _is_silenced(statement: ast.Expr, lines: list[str]) -> bool:
    """Reports whether the expression ends in a semicolon, which hides its value as in IPython."""
    rest = lines[(statement.end_lineno or 1) - 1].encode()[statement.end_col_offset :]
    return rest.lstrip().startswith(b";")


def _parse(lines: list[str], filename: str) -> ast.Module:
    """Takes a line for a magic only where Python rejects it, so that strings are left alone."""
    lines = list(lines)
    if lines[0].strip() in ("%%bash", "%%sh"):
        command = shlex.join([lines[0].strip()[2:], "-c", "\n".join(lines[1:])])
        lines = [f"__magic__({'!' + command!r})"]
    while True:
        try:
            return ast.parse("\n".join(lines), filename)
        except SyntaxError as error:
            # A quote or a bracket in a magic can be blamed on a later line.
            for number in reversed(range(min(error.lineno or 0, len(lines)))):
                magic = MAGIC_LINE.fullmatch(lines[number])
                if magic and _starts_statement(lines[:number], magic[1]):
                    lines[number] = f"{magic[1]}__magic__({magic[2].rstrip()!r})"
                    break
            else:
                raise


def _starts_statement(before: list[str], indent: str) -> bool:
    """Reports whether a line after those in before would start a statement, and not go on in a string or brackets."""
    try:
        ast.parse("\n".join([*before, indent + "pass"]))
    except SyntaxError as error:
        return not re.search("triple-quoted|never closed|unexpected EOF", error.msg)
    return True


def _run_command(command: str) -> int:
    import subprocess

    status = subprocess.call(command, shell=True, executable="/bin/bash" if os.path.exists("/bin/bash") else None)
    _find_new_packages()
    if status != 0:
        print(f"[exit status {status}]", file=sys.stderr)
    return status


def _magic(line: str) -> None:
    """Runs a line that starts with ! or %, in an image without IPython."""
    name, _, rest = line.partition(" ")
    if line.startswith("!") or name == "%pip":
        _run_command(f"{shlex.quote(sys.executable)} -m pip {rest}" if name == "%pip" else line[1:])
    elif name == "%cd":
        os.chdir(os.path.expanduser(" ".join(shlex.split(rest)) or "~"))
    elif name != "%matplotlib":  # figures are always inline
        raise SyntaxError(f"{name} needs IPython; without it there are !COMMAND, %pip, %cd, %matplotlib, %%bash and %%sh")


def describe(error: BaseException) -> dict[str, str]:
    """Returns the error as the host expects it, with a traceback that starts at the cell."""
    if isinstance(error, CellError):
        return _described(*error.args)
    report = traceback.TracebackException.from_exception(error)
    _hide_kernel(report)
    cell_frames = [i for i, frame in enumerate(report.stack) if frame.filename.startswith("<cell-")]
    if cell_frames:
        del report.stack[: cell_frames[0]]
    elif isinstance(error, SyntaxError):
        report.stack.clear()
    value = "<unprintable>"
    with contextlib.suppress(Exception):
        value = str(error)
    return _described(type(error).__name__, value, "".join(report.format()))


def _described(name: str, value: str, trace: str) -> dict[str, str]:
    if len(value) > MAX_ERROR_VALUE or len(encode(value)) > MAX_ERROR_VALUE:
        value = shorten(value, MAX_ERROR_TEXT)
    return {"name": name[:256], "value": value, "traceback": shorten(trace, MAX_ERROR_TEXT)}


def _hide_kernel(outermost: traceback.TracebackException) -> None:
    """Removes the kernel's own frames from a traceback, and from those of its causes."""
    reports = [outermost]
    for report in reports:
        report.stack[:] = [frame for frame in report.stack if frame.filename != KERNEL_FILE]
        reports += filter(None, [report.__cause__, report.__context__, *(getattr(report, "exceptions", None) or [])])
