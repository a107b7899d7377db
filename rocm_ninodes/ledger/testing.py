"""Running the tests that the ledger names, where this Python can."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

PASSED, FAILED = "passed", "failed"
_SECONDS = 900
_LACKS = re.compile(rb"No module named '(?!rocm_ninodes)|is not a ComfyUI folder")


def run_tests(root: Path, tests: Collection[str]) -> dict[str, str]:
    """By test, given as `path::name`: PASSED, FAILED, or why it did not run."""
    if importlib.util.find_spec("pytest") is None:
        return dict.fromkeys(tests, "pytest is not installed")
    results: dict[str, str] = {}
    for _, group in groupby(sorted(set(tests)), lambda test: Path(test.partition("::")[0]).parent):
        results |= _run_folder(root, list(group))  # those that import ComfyUI need a process of their own
    return results


def _run_folder(root: Path, tests: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        log, lacks = Path(folder) / "log.xml", None
        command = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={log}"]
        try:
            paths = [str(root.resolve() / test) for test in tests]
            done = subprocess.run([*command, *paths], cwd=root, capture_output=True, timeout=_SECONDS, check=False)
            lacks = _LACKS.search(done.stdout + done.stderr)
            cases = list(ElementTree.parse(log).iter("testcase"))
        except subprocess.TimeoutExpired:
            return dict.fromkeys(tests, FAILED)
        except (OSError, ElementTree.ParseError):
            cases = []

    def result(test: str) -> str:
        own = [case for case in cases if case.get("name", "").partition("[")[0] == test.partition("::")[2]]
        marks = [{part.tag for part in case} for case in own]
        broken = not marks or any("error" in mark for mark in marks)
        if any("failure" in mark for mark in marks) or (broken and not lacks):
            return FAILED
        ran = any(not mark & {"skipped", "error"} for mark in marks)
        return PASSED if ran else "it needs what is not here, such as a ComfyUI in COMFYUI_PATH"

    return {test: result(test) for test in tests}
