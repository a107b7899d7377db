"""How a Strix Halo is set up under Linux, and what is known to make it crash or crawl. This only reads files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..log import GB

ROOT = Path("/")
_STRIX_HALO = ("0x1002", "0x1586")
"""Its PCI vendor and device."""
_ABOUT_HALF = 0.6
_BROKEN_MES = 0x83
_COLD_FLAGS = {
    "--cache-none": "loads its models and encodes its prompt again for every run",
    "--disable-smart-memory": "takes its models off the GPU after every run",
}
_AMD = "AMD's page on RDNA3.5 system optimization"


class Finding(NamedTuple):
    """A sentence for the owner."""

    text: str
    source: str
    step: bool = True
    """Whether it is something to change, and not only to know."""


def linux_findings() -> list[Finding]:
    """There are none on another system or chip. What cannot be read is left out."""
    for card in sorted(ROOT.glob("sys/class/drm/card*/device")):
        if (_text(card / "vendor"), _text(card / "device")) == _STRIX_HALO:
            return [*_memory(card), *_kernel(), *_firmware(card), *_launch_flags()]
    return []


def _memory(card: Path) -> Iterator[Finding]:
    system = re.search(r"MemTotal:\s*(\d+) kB", _text(ROOT / "proc/meminfo"))
    shared = _number(card / "mem_info_gtt_total")
    if not (system and shared):
        return
    if pages := _number(ROOT / "sys/module/ttm/parameters/pages_limit"):
        shared = min(shared, 4096 * pages)
    reserved = _number(card / "mem_info_vram_total")
    ram = 1024 * int(system[1])
    usable = max(reserved, min(shared, ram))  # ROCm allocates from the larger of the two
    said = f"The GPU may use {usable / GB:.0f} GB of this machine's {(ram + reserved) / GB:.0f} GB."
    if usable > _ABOUT_HALF * (ram + reserved):
        yield Finding(said, _AMD, step=False)
        return
    target = int(0.85 * (ram + reserved) / GB)
    steps = [f"run `amd-ttm --set {target}` from AMD's amd-debug-tools, and reboot"]
    if reserved > GB:
        steps.insert(0, "set the GPU's memory in the BIOS to its minimum")
    if "amdgpu.gttsize=" in _text(ROOT / "proc/cmdline"):
        steps.insert(0, "take amdgpu.gttsize out of the boot options")
    yield Finding(f"{said} For larger models and clips, {', '.join(steps)}.", _AMD)


def _kernel() -> Iterator[Finding]:
    release = _text(ROOT / "proc/sys/kernel/osrelease")
    if not (found := re.match(r"(\d+)\.(\d+)\.(\d+)(?:-(\d+)-(oem|generic)$)?", release)):
        return
    version = tuple(int(part or 0) for part in found.groups()[:4])
    fixed = {"oem": (6, 14, 0, 1018), "generic": (6, 17, 0, 19)}.get(found[5], (6, 18, 4))  # Ubuntu's have it earlier
    if version < fixed:
        yield Finding(
            f"Linux {found[0]} is known to be unstable with ROCm on this chip, unless your distribution has added the "
            "fix. Update to 6.18.4 or later, or on Ubuntu 24.04 to 6.17.0-19 or the OEM kernel 6.14.0-1018.",
            _AMD,
        )


def _firmware(card: Path) -> Iterator[Finding]:
    if _number(card / "fw_version/mes_fw_version") == _BROKEN_MES:
        yield Finding(
            "The GPU's firmware (MES 0x83, as in linux-firmware 20251125) is known to hang and crash ROCm. Update "
            "linux-firmware, or go back to 20251111, and reboot.",
            "github.com/ROCm/legacy-rocm-build issues 5616 and 5724",
        )


def _launch_flags() -> Iterator[Finding]:
    """Of any ComfyUI that runs now."""
    commands = [_text(ROOT / "proc" / name / "cmdline").split("\0") for name in _processes()]
    flags = {word for words in commands if any(word.endswith("main.py") for word in words) for word in words}
    for flag, effect in _COLD_FLAGS.items():
        if flag in flags:
            yield Finding(f"ComfyUI runs with {flag}, so it {effect}. Start it without that flag.", "ComfyUI's --help")


def _processes() -> list[str]:
    with suppress(OSError):
        return [path.name for path in (ROOT / "proc").iterdir() if path.name.isdigit()]
    return []


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""


def _number(path: Path) -> int:
    with suppress(ValueError):
        return int(_text(path), 0)
    return 0
