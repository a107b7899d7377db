"""Tying a trace to the source that it measured."""

import ast
import hashlib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType

from ..layout import ENGINE

_MEASURING = ("bench", "ledger")


def sources_of(work: Callable[[], object]) -> dict[str, str]:
    """Run some work, and give the digest of each file of the engine in which it called a function."""
    files: set[str] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        files.add(frame.f_code.co_filename)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(before)
    paths = (Path(file).resolve() for file in sorted(files))
    names = (path.relative_to(ENGINE) for path in paths if path.is_relative_to(ENGINE))
    return {name.as_posix(): digest(ENGINE / name) for name in names if name.parts[0] not in _MEASURING}


def changed(sources: Mapping[str, str]) -> list[str]:
    """The files that are no longer as a trace has them."""
    now = {path.relative_to(ENGINE).as_posix(): path for path in ENGINE.rglob("*.py")}
    return [name for name, then in sources.items() if name not in now or digest(now[name]) != then]


def digest(path: Path) -> str:
    """Of a file's code, without its docstrings, comments and line endings."""
    text = path.read_text(encoding="utf-8")
    texts = (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Expr))
    prose = {
        number
        for each in texts
        if isinstance(each.value, ast.Constant)
        for number in range(each.lineno, (each.end_lineno or 0) + 1)
    }
    lines = (re.sub(r"(^|\s)# .*", "", line) for number, line in enumerate(text.split("\n"), 1) if number not in prose)
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]
