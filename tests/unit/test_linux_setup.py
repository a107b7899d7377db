"""What `doctor` and the self-test say of a machine, from stand-ins for its files."""

import pytest
import torch

from rocm_ninodes.device import linux_setup
from rocm_ninodes.device.linux_setup import linux_findings
from rocm_ninodes.doctor.findings import as_text, examine
from rocm_ninodes.log import GB
from rocm_ninodes.selftest.verdict import conclusion

CARD = "sys/class/drm/card1/device"
KERNEL = "proc/sys/kernel/osrelease"
PAGES = "sys/module/ttm/parameters/pages_limit"
SHARED = f"{CARD}/mem_info_gtt_total"
RESERVED = f"{CARD}/mem_info_vram_total"
FIRMWARE = f"{CARD}/fw_version/mes_fw_version"
SOUND = {
    "sys/class/drm/card0/device/vendor": "0x10de",
    f"{CARD}/vendor": "0x1002",
    f"{CARD}/device": "0x1586",
    SHARED: 110 * GB,
    RESERVED: GB // 4,
    FIRMWARE: "0x00000080",
    PAGES: 110 * GB // 4096,
    KERNEL: "6.18.4-200.fc43.x86_64",
    "proc/meminfo": f"MemTotal:       {125 * GB // 1024} kB",
    "proc/7/cmdline": "python\0main.py\0--disable-mmap\0",
    "proc/8/cmdline": "grep\0--cache-none\0",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(changes):
        for name, value in (SOUND | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    monkeypatch.setattr(linux_setup, "ROOT", tmp_path)
    return write


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({SHARED: 62 * GB}, "62 GB of this machine's 125 GB. For larger models and clips, run `amd-ttm --set 106`"),
        ({PAGES: 62 * GB // 4096}, "may use 62 GB"),
        ({SHARED: 62 * GB, "proc/cmdline": "ro amdgpu.gttsize=63488"}, "take amdgpu.gttsize out"),
        ({RESERVED: 64 * GB, SHARED: 31 * GB, "proc/meminfo": f"MemTotal: {62 * GB // 1024} kB"}, "in the BIOS"),
        ({RESERVED: 96 * GB, SHARED: 15 * GB, "proc/meminfo": f"MemTotal: {31 * GB // 1024} kB"}, None),
        *(({KERNEL: old}, "unstable") for old in ("6.18.3-arch1", "6.9.12", "6.14.0-1017-oem", "6.17.0-14-generic")),
        *(({KERNEL: new}, None) for new in ("6.18.10", "7.0.0-3-generic", "6.14.0-1018-oem", "6.17.0-19-generic")),
        ({FIRMWARE: "0x00000083"}, "linux-firmware 20251125"),
        ({"proc/7/cmdline": "python\0/opt/ComfyUI/main.py\0--cache-none\0"}, "runs with --cache-none"),
        ({"proc/7/cmdline": "python\0main.py\0--disable-smart-memory\0"}, "off the GPU after every run"),
        (dict.fromkeys((SHARED, RESERVED, FIRMWARE, KERNEL, "proc/meminfo"), "?"), None),
        ({f"{CARD}/device": "0x744c", KERNEL: "6.1.0"}, None),
    ],
)
def test_each_fault_is_named_and_a_sound_machine_has_none(machine, changes, words):
    machine(changes)
    assert [words in each.text for each in linux_findings() if each.step] == ([True] if words else [])


def test_doctor_and_the_verdict_say_it_and_change_nothing(machine, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    machine({FIRMWARE: "0x00000083"})
    before = files()
    report = {"device": {"kind": "cpu"}, "versions": {"rocm": ""}, "checks": {}}
    for text in (as_text(examine(torch.device("cpu"))), " ".join(conclusion(report)["verdict"])):
        assert text.count("The GPU may use 110 GB of this machine's 125 GB.") == text.count("MES 0x83") == 1
    assert files() == before
