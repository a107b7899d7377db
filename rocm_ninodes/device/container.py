"""The memory limit of a Linux container or service. The system's own figures know nothing of it."""

from collections.abc import Iterator
from pathlib import Path

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
"""By controller, for cgroups 2 and 1: the limit, the use, and the file cache within that, which can be had back."""


def limited(total: int, available: int) -> tuple[int, int]:
    """The system's total and available bytes, within the limits of this process's control group and its parents."""
    for folder, (limit_file, use_file, caches) in _groups():
        try:
            limit = int((folder / limit_file).read_bytes())
            if limit < total:
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text("ascii").splitlines())
                used = int((folder / use_file).read_bytes()) - sum(int(statistics.get(name, 0)) for name in caches)
                total, available = limit, min(available, max(0, limit - used))
        except (OSError, ValueError):  # no such group, or its limit is "max"
            continue
    return total, available


def _groups() -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """From the outermost, which is all that a container sees of its own."""
    try:
        lines = MEMBERSHIP.read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller in _FILES:
            own = Path(path.lstrip("/"))
            yield from ((GROUPS / controller / part, _FILES[controller]) for part in (*reversed(own.parents), own))
