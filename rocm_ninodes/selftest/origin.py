"""Where this copy of the pack came from, so that its owner knows where to write."""

import re
from pathlib import Path

from ..layout import PACK

_ON_GITHUB = re.compile(r'\[remote "origin"\][^[]*?url *= *\S*?[/@]github\.com[:/]([\w-]+/[\w.-]+)')


def issue_form(pack: Path = PACK) -> str | None:
    """The address of the form for a self-test, if the pack is a clone from GitHub. It holds no name or password."""
    try:
        found = _ON_GITHUB.search((pack / ".git" / "config").read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return None
    return f"https://github.com/{found[1].removesuffix('.git')}/issues/new?template=self-test.yml" if found else None
