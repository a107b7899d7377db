"""Files that are too large, foreign, damaged or the user's own."""

import copy
import io
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from places import ROOT

from rocm_ninodes.bench.results import load_results, regressions
from rocm_ninodes.commands import install
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.ledger.gates import prove_all
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert, convert_file
from rocm_ninodes.workflows.files import document_of

API = {
    "1": node("CheckpointLoaderSimple", ckpt_name="маяк.safetensors"),
    "2": node("ROCMOptimizedKSampler", model=["1", 0], seed=1, precision_mode="fp32"),
    "3": node("NinodesTuneVAE", vae=["1", 2]),
    "4": node("VAEDecode", samples=["2", 0], vae=["3", 0]),
}
UI = json.loads((ROOT / "tests" / "released" / "stored" / "workflow.json").read_bytes())
STOCK_UI = convert(UI, to_stock=True).workflow
RESULTS = json.loads((ROOT / "benchmarks" / "results" / "cpu-encode.json").read_bytes())
LEDGER = yaml.safe_load((ROOT / "proven_optimizations.yaml").read_bytes())


@pytest.mark.parametrize("command", ["convert", "inspect", "replay", "prove", "bench", "bench-compare"])
def test_a_model_of_12_gb_is_refused_from_its_first_bytes(cli, tmp_path, command):
    with (model := tmp_path / "model.safetensors").open("wb") as file:
        file.write(b"\x80\x02\0\0\0\0\0\0{}")
        file.truncate(100 << 20 if os.name == "nt" else 12 << 30)
    (tmp_path / "comfy").mkdir(), (tmp_path / "main.py").touch()
    others = {"convert": ["-o", tmp_path / "out"], "bench": ["--comfyui", tmp_path], "bench-compare": [model]}
    cli(command, tmp_path / "none", *others.get(command, ()))  # imports are not part of the cap
    tracemalloc.start()
    status, output = cli(command, model, *others.get(command, ()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, "and the limit for" in output, peak < 8 << 20) == (2, True, True), output


def converted(cli, folder, document):
    (folder / "in").write_text(json.dumps(document))
    status, output = cli("convert", folder / "in", "-o", folder / "out")
    assert status == 0, output
    return json.loads((folder / "out").read_bytes())


@pytest.mark.parametrize(
    "around",
    [
        lambda api, ui: {"client_id": "me", "prompt": api, "extra_data": {"extra_pnginfo": {"workflow": ui}, "a": 1}},
        lambda api, ui: {"id": {"prompt": [0, "id", api, {"extra_pnginfo": {"workflow": ui}}, ["4"]], "outputs": {}}},
        lambda api, ui: {"queue_running": [], "queue_pending": [[0, "id", api, {}, []], [1, "id", api, {}, []]]},
        lambda api, ui: {"templates": [{"name": "mine", "data": json.dumps(ui)}]},
    ],
    ids=["request", "history", "queue", "node templates"],
)
def test_json_that_holds_workflows_keeps_everything_else(cli, tmp_path, around):
    assert converted(cli, tmp_path, around(API, STOCK_UI)) == around(convert(API).workflow, convert(STOCK_UI).workflow)


@pytest.mark.parametrize(("text", "encoding"), [("маяк", "cp1251"), ("灯塔", "gbk"), ("灯台、", "shift_jis")])
def test_text_that_is_not_unicode_is_never_garbled_in_silence(cli, tmp_path, caplog, text, encoding):
    (tmp_path / "in").write_bytes(json.dumps({"1": node("Note", text=text)}, ensure_ascii=False).encode(encoding))
    output = cli("convert", tmp_path / "in", "-o", tmp_path / "out")[1]
    assert "Save it as UTF-8" in output + caplog.text


def test_a_folder_is_no_output_and_a_link_is_written_through(cli, tmp_path, monkeypatch):
    expected = converted(cli, tmp_path, API)
    monkeypatch.chdir(tmp_path)
    assert "it is a folder" in cli("convert", "in", "-o", ".")[1]
    assert "Only JSON and PNG" in cli("convert", "in", "-o", "out.webp")[1]
    Path("target").write_text("old"), Path("link").symlink_to("target")
    assert cli("convert", "in", "-o", "link")[0] == 0
    assert (Path("link").is_symlink(), json.loads(Path("target").read_bytes())) == (True, expected)
    assert Path("link.1.old").read_text() == "old"


@pytest.mark.skipif(os.name == "nt", reason="Windows guesses any user's home")
@pytest.mark.parametrize("variable", ["ROCM_NINODES_CACHE_DIR", "ROCM_NINODES_CAPTURE_DIR"])
def test_the_home_of_no_user_is_named(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, "~no-such-user/x")
    assert f"1. {variable} is" in cli("doctor")[1]


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places_in(item) if isinstance(item, dict | list) else ()


JUNK = st.sampled_from([None, True, 0, -1, 1e400, 10**400, "", "x\0", [], [[]], [None], {}, {"a": {}}, ["1", 0], ...])
mutating = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def mutated(document, data):
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 3))):
        if found := list(places_in(document)):
            (holder, key), junk = found[data.draw(st.integers(0, 10**6)) % len(found)], data.draw(JUNK)
            holder.pop(key) if junk is ... else holder.__setitem__(key, copy.deepcopy(junk))
    return document


def result_or_message(work):
    try:
        return work() or True
    except NinodesError as error:
        return str(error)


@pytest.mark.parametrize("original", [API, UI, {"prompt": API}], ids=["API", "UI", "request"])
@mutating
@given(st.data(), st.booleans())
def test_a_mutated_workflow_gives_a_result_or_a_message(tmp_path, original, data, to_stock):
    (tmp_path / "in").write_text(json.dumps(mutated(original, data)))
    assert result_or_message(lambda: convert_file(tmp_path / "in", tmp_path / "out", to_stock=to_stock))


@mutating
@given(st.data())
def test_mutated_results_give_a_result_or_a_message(tmp_path, data):
    (tmp_path / "in").write_text(json.dumps(mutated({**RESULTS, "targets": []}, data)))
    assert result_or_message(lambda: regressions(RESULTS, load_results(tmp_path / "in")))
    assert result_or_message(lambda: regressions(load_results(tmp_path / "in"), RESULTS))


@mutating
@given(st.data())
def test_a_mutated_ledger_gives_a_result_or_a_message(tmp_path, data):
    entry = {**LEDGER["optimizations"][3], "captures": ["none"]}
    entry["fixture_pair"] = {name: str(ROOT / path) for name, path in entry["fixture_pair"].items()}
    (tmp_path / "in").write_text(yaml.safe_dump(mutated({**LEDGER, "optimizations": [entry]}, data)))
    assert result_or_message(lambda: prove_all(tmp_path / "in", False))


def webp():
    image, file = pytest.importorskip("PIL.Image").new("RGB", (2, 2)), io.BytesIO()
    exif = image.getexif()
    exif[0x0110] = f"prompt:{json.dumps(API)}"
    image.save(file, "WEBP", exif=exif)
    return file.getvalue()


@mutating
@given(
    st.sampled_from([b"\x89PNG\r\n\x1a\n", b"v/1\x01", b"<svg><metadata>", b"\x1aE\xdf\xa3", b"\0\0\0 ftyp", 0]),
    st.data(),
)
def test_a_mutated_picture_gives_a_result_or_a_message(start, data):
    pytest.importorskip("av")
    file = bytearray(start + data.draw(st.binary(max_size=40)) if start else webp())
    at = data.draw(st.integers(min(12, len(file)), len(file)))
    file[at : at + 2] = data.draw(st.binary(max_size=3))
    assert result_or_message(lambda: document_of(io.BytesIO(file), "file"))


MINE = ["ninodes-bench/results.json", "example_workflows/mine.json", "data/captured/local/a.pkl", "nodes/notes.txt"]


@pytest.fixture
def used(tmp_path, cli):
    """An installed pack in which its user has saved files, and changed one of ours."""
    (tmp_path / "custom_nodes").mkdir()
    cli("install", tmp_path)
    pack = tmp_path / "custom_nodes" / "rocm-ninodes"
    for name in (*MINE, "example_workflows/SDXL.json", "web/mine.js"):
        (pack / name).parent.mkdir(parents=True, exist_ok=True)
        (pack / name).write_text(f"my {name}")
    return pack


def assert_nothing_is_lost(pack):
    assert [(pack / name).read_text() for name in MINE] == [f"my {name}" for name in MINE]
    kept = {path.read_text() for path in (pack / "kept").rglob("*") if path.is_file()}
    assert kept == {"my example_workflows/SDXL.json", "my web/mine.js"}
    assert (pack / "example_workflows" / "SDXL.json").read_bytes().startswith(b"{")
    assert list(pack.parent.iterdir()) == [pack]


@pytest.mark.parametrize("released", [False, True])
def test_an_upgrade_keeps_all_that_the_user_has_made(used, cli, released):
    if released:
        (used / install._RECEIPT).write_text("0.1.0\n")
    assert "2 older or changed files are in" in cli("install", used.parents[1])[1]
    assert "changed files" not in cli("install", used.parents[1])[1]
    assert_nothing_is_lost(used)


@pytest.mark.parametrize("step", range(8))
def test_an_install_that_is_killed_at_any_rename_is_recovered(used, cli, tmp_path_factory, step):
    killed, calls = tmp_path_factory.mktemp("killed"), iter(range(99))

    def rename(source, target, real=Path.rename):
        if next(calls) == step:
            shutil.copytree(used.parent, killed / "custom_nodes")
        return real(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        cli("install", used.parents[1])
    assert cli("install", killed)[0] == 0
    assert_nothing_is_lost(killed / "custom_nodes" / used.name)


def test_captures_that_the_released_install_has_stranded_are_recovered(used, cli):
    stage = used.with_name("rocm-ninodes-abcd1234.disabled")
    install.copy_pack(stage / "new")
    (used.rename(stage / "old") / "data").rename(stage / "new" / "data")
    assert "from an interrupted install are back" in cli("install", used.parents[1])[1]
    assert_nothing_is_lost(used)
