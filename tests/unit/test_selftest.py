import json
import re
import textwrap

import pytest
import torch
from places import ROOT
from plain_vaes import CPU, EAGER, hardware

from rocm_ninodes.device import trials
from rocm_ninodes.device.flags import without_miopen
from rocm_ninodes.doctor import findings
from rocm_ninodes.doctor.findings import examine
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.kernels import trial
from rocm_ninodes.kernels.backends import INTERPRETED
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.selftest import machine, session, worker
from rocm_ninodes.selftest.markdown import as_markdown
from rocm_ninodes.selftest.origin import issue_form
from rocm_ninodes.selftest.rates import read_rates
from rocm_ninodes.selftest.rig import Rig
from rocm_ninodes.selftest.verdict import conclusion
from rocm_ninodes.store import cache_dir, store_for


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("selftest") / "report.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(file.parent)
        assert session.selftest("cpu", "auto", file) == 0
    assert file.with_name("ninodes-selftest.md").read_text(encoding="utf-8") == as_markdown(
        json.loads(file.read_bytes())
    )
    return json.loads(file.read_bytes())


def test_it_passes_on_a_cpu_and_says_first_that_no_gpu_was_tested(report):
    checks = report["checks"]
    assert report["format"] == 2
    assert {each["status"] for each in checks.values()} == {"passed", "skipped"}
    assert all(checks[name]["status"] == "passed" for name in ("convolution winograd", "reader", "attention of a VAE"))
    assert (
        checks["decode fp32"]["error"] < 1e-4 < checks["decode mixed"]["error"] < checks["decode plain bf16"]["error"]
    )
    assert checks["rate fp32"]["tflops"] > 0 < checks["bandwidth"]["gb_per_second"]
    assert checks["video decode fp32"]["error"] < 1e-4 < checks["video decode bf16"]["error"]
    assert {"pack", "torch", "rocm", "driver", "system"} <= report["versions"].keys()
    assert (report["precision"], report["rates"], examine(CPU)["selftest"]["rates"]) == (None, {}, {})
    for device, rocm, words in (
        ("auto", "", "Install AMD's build of torch"),
        ("cpu", "", "Install AMD's build of torch"),  # as from the menu of a ComfyUI that has such a torch
        ("auto", "7.1", "Check the driver"),
        ("cpu", "7.1", "the CPU was asked for"),
    ):
        found = report | {"asked for": device, "versions": {"rocm": rocm}}
        first = as_markdown(found | conclusion(found)).split("\n\n")[1]
        assert (first.startswith("No GPU was tested"), words in first) == (True, True)
        assert not re.search("All |Use precision", " ".join(conclusion(found)["verdict"]))


def on_a_gpu(report, arch="gfx1151", **seconds):
    timed = {f"decode {name.replace('_', ' ')}": time for name, time in seconds.items()}
    checks = {name: {**report["checks"][name], "seconds": time, "spread": 0.02} for name, time in timed.items()}
    return report | {"device": report["device"] | {"arch": arch, "kind": "cuda"}, "checks": report["checks"] | checks}


@pytest.mark.parametrize(
    ("arch", "mixed", "bf16", "stock", "precision", "words"),
    [
        ("gfx1151", 0.5, 0.5, 1.2, "mixed", "2.0x as fast as auto"),
        ("gfx1151", 0.9, 0.9, 1.2, "auto", "not clearly faster"),
        ("gfx1100", 0.9, 0.9, 1.2, "fp32", "Use precision fp32"),
        ("gfx1151", 0.3, 0.3, 0.3, "mixed", "Warning: the exact decode takes 3.33x"),
        ("gfx1151", 0.9, 0.4, 0.2, "bf16", "Warning: the exact decode takes 5.00x"),
    ],
)
def test_the_advice_is_the_fastest_precision_that_is_clearly_faster(report, arch, mixed, bf16, stock, precision, words):
    found = conclusion(on_a_gpu(report, arch, fp32=1.0, mixed=mixed, bf16=bf16, plain_bf16=stock))
    assert (found["precision"], words in found["verdict"][-1]) == (precision, True)


@pytest.mark.parametrize(
    "text",
    [
        r"cannot open C:\Users\ana\ComfyUI\a.dll",
        r"No such file: 'D:\My Art\ana\a.hsaco'",
        "ld.lld: /opt/ana/lib/a.so failed",
        "user ana may not open ~/ComfyUI/a.py",
    ],
)
def test_no_path_and_no_user_name_is_sent(text, monkeypatch):
    monkeypatch.setattr(machine.getpass, "getuser", lambda: "ana")
    assert not re.search(r"ana\b|ComfyUI|Art|[\\/]", machine.anonymous(text))
    assert machine.anonymous("212 GB/s, and/or 3 of 4") == "212 GB/s, and/or 3 of 4"


RATES = {"bandwidth": 190e9, "fp32": 1.1e12, "stock_attention": 14e12, "fused_attention": 28e12}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_rates_are_read_from_the_page_as_people_save_it(report, tmp_path, encoding):
    pasted = f"Here is mine, from my café:\n\n{as_markdown(report | {'rates': RATES})}Thanks".replace("\n", "\r\n")
    (tmp_path / "mine.md").write_bytes(pasted.encode(encoding))
    assert read_rates(tmp_path / "mine.md") == RATES


PASTED = {
    "in a quote reply": lambda page: textwrap.indent(page, "> "),
    "quoted twice, below itself": lambda page: page + textwrap.indent(page.replace("_", r"\_"), "> > "),
    "in backticks": lambda page: "".join(f"`{line}` " for line in page.splitlines()),
    "wrapped at spaces": lambda page: "\n".join(textwrap.fill(line, 80) for line in page.splitlines()),
    "wrapped anywhere, in a quote": lambda page: textwrap.indent(re.sub("(.{80})", "\\1\n", page), "> "),
    "with curly quotes": lambda page: re.sub(r'"(\w+)"', "\u201c\\1\u201d", page),
}


@pytest.mark.parametrize("how", PASTED)
def test_the_rates_are_read_from_the_page_as_people_paste_it(report, tmp_path, how):
    (tmp_path / "mine.md").write_text(PASTED[how](as_markdown(report | {"rates": RATES})), encoding="utf-8")
    assert read_rates(tmp_path / "mine.md") == RATES


def test_a_self_test_that_is_stopped_says_so_and_stores_nothing(tmp_path, monkeypatch):
    def checkpoint():
        if done:
            raise NinodesError("It was cancelled.")

    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path))
    done = []
    with pytest.raises(NinodesError, match="It was cancelled"):
        session.run_checks("cpu", "auto", lambda *progress: done.append(progress), checkpoint)
    assert len(done) < len(worker.all_checks())
    assert examine(CPU)["selftest"] is None


@pytest.mark.parametrize(
    ("url", "found"),
    [
        ("https://ana:secret@github.com/owner/pack.git", True),
        ("git@github.com:owner/pack", True),
        ("https://notgithub.com/owner/pack", False),
        ("/home/ana/pack", False),
    ],
)
def test_a_clone_from_github_knows_where_to_send_it(tmp_path, url, found):
    assert issue_form(tmp_path) is None
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "config").write_text(f'[core]\n\tbare = false\n[remote "origin"]\n\turl = {url}\n')
    assert issue_form(tmp_path) == (
        "https://github.com/owner/pack/issues/new?template=self-test.yml" if found else None
    )


def test_the_rates_are_read_from_the_json_of_this_release_and_the_last(report, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(report | {"rates": RATES}, indent=1))
    assert read_rates(tmp_path / "new.json") == RATES
    old = read_rates(ROOT / "tests" / "released" / "stored" / "selftest.json")
    assert old.keys() == {"bandwidth", "fp32", "linear", "product", "stock_attention", "fused_attention"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# Half a page", "lacks the line"),
        ('{"format": 2, "rates": {}}', "ran on a CPU"),
        ('{"format": 3}', "later release"),
        ('{"format": 2, "rates": {"fp32": -1}}', "has been changed"),
        ('{"format": 2, "rates": {"luck": 1}}', "has been changed"),
        ('{"format": 1}', "has been changed"),
        ('{"format": 2, "rates": {"fp32": 1}}\n{"format": 2, "rates": {"fp32": 2}}', "more than one self-test"),
        ('Mine:\n> {"format": 2, "rates": {"fp32": 1', "is cut off"),
        ('> {"format": 3, "more": []}', "later release"),
    ],
)
def test_a_file_without_rates_gets_a_sentence(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(NinodesError, match=words):
        read_rates(tmp_path / "file")


def test_the_page_is_saved_elsewhere_if_its_folder_cannot_be_written(report, tmp_path):
    (tmp_path / "file").touch()
    assert session.save(report, tmp_path / "file" / "inside") == cache_dir() / "ninodes-selftest.md"


@pytest.mark.parametrize("fp32", [None, 1.1e12, 3.2e12])
def test_the_doctor_uses_what_was_measured(fp32, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(findings, "describe", lambda device: hardware("gfx1151", "cuda"))
    if fp32:
        with without_miopen(strix := hardware("gfx1151", "cuda")):
            store_for(strix).put(
                "selftest", {"date": "2026-01-02", "precision": "mixed", "rates": RATES | {"fp32": fp32}}
            )
    found = examine(CPU)
    text, advice = findings.as_text(found), " ".join(entry["text"] for entry in found["advice"] if entry["step"])
    assert ("selftest` measures" in advice, "found fp32 products much slower" in advice) == (not fp32, fp32 == 1.1e12)
    assert ("our attention runs at 2.00x stock's speed" in text) == bool(fp32)


def test_it_survives_a_fault_and_exits_1_on_a_wrong_result(cli, tmp_path, monkeypatch):
    sabotage = """
        import os, sys, time
        sys.path.insert(0, {root!r})
        from rocm_ninodes.selftest import paths, stopwatch, timings
        from rocm_ninodes.operations.convolution import winograd

        winograd._POINTS = (1.0, -1.0, 0.0, 40.0, -40.0, 0.01, -0.01)
        paths._reader = lambda rig: os.abort()
        paths._vae_attention = lambda rig: 1 / (os.environ["TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"] == "1") and None
        paths._rewrite = lambda *arguments: 1 / 0
        stopwatch.RUNS = 1
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sabotage.format(root=str(ROOT))))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path)), monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    status, output = cli("selftest", "--device", "cpu", "--json", tmp_path / "report.json")
    assert status == 1
    for line in ("WRONG: convolution winograd:", "CRASHED: reader:"):
        assert line in output
    assert "UNAVAILABLE: attention contiguous heads: ZeroDivisionError" in output
    checks = json.loads((tmp_path / "report.json").read_bytes())["checks"]
    assert checks["decode fp32"]["status"] == checks["attention of a VAE"]["status"] == "passed"


def test_a_device_that_does_not_exist_is_named(cli):
    status, output = cli("selftest", "--device", "abacus")
    assert (status, "cannot be used" in output and "abacus" in output) == (2, True)


def test_a_wrong_kernel_is_told_to_the_nodes_and_the_owner_and_a_mended_one_too(report, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path)), monkeypatch.setenv("TRITON_INTERPRET", "1")
    rig, names = Rig(torch.device("cuda"), "small"), [name for name in VARIANTS if "moments" in name]
    rig.hardware = hardware("gfx1151", "cuda")
    monkeypatch.setattr(trials, "synchronize", lambda device: None)
    monkeypatch.setattr(trial, "check", lambda variant, run, device, check=trial.check: check(variant, run, CPU))
    for broken in (names[0], None):
        loads = {each: print if each.name == broken else run for each, run in EAGER.items()}
        monkeypatch.setattr(INTERPRETED, "load", lambda each, *where, loads=loads: loads[each])
        judge, verdicts = worker.Judge(rig), {}
        for name in (*(f"kernel {each}" for each in names), worker.KERNELS):
            verdicts[name] = judge(name, verdicts)
        usable = [store_for(rig.hardware).get(trial.trial_key(VARIANTS[name], INTERPRETED)) is True for name in names]
        assert usable == [not broken, True, True]
        said = " ".join(conclusion(on_a_gpu(report | {"checks": report["checks"] | verdicts}))["verdict"])
        assert (f"are off, so this GPU is slower than it could be: {broken}" in said) == bool(broken)


def test_with_the_kernels_turned_off_it_does_not_say_that_all_passed(report, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "off"), monkeypatch.setattr(trials, "synchronize", lambda device: None)
    rig = Rig(torch.device("cuda"), "small")
    rig.hardware = hardware("gfx1151", "cuda")
    checks = report["checks"] | {worker.KERNELS: worker.Judge(rig)(worker.KERNELS, {})}
    said = " ".join(conclusion(on_a_gpu(report | {"checks": checks}))["verdict"])
    assert ("All" in said, "ROCM_NINODES_KERNELS is off" in said) == (False, True)
