import copy
import io
import json
import os
import struct
import zlib

import pytest
from places import COMFYUI, ROOT

from rocm_ninodes.errors import NinodesError
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.convert import convert
from rocm_ninodes.workflows.files import document_of, read_workflow
from rocm_ninodes.workflows.graph import graphs_in
from rocm_ninodes.workflows.legacy import legacy_title
from rocm_ninodes.workflows.media import PNG
from rocm_ninodes.workflows.twins import WIDGETS

API = {
    "1": node("CheckpointLoaderSimple", ckpt_name="modèle.safetensors"),
    "2": {**node("VAEDecode", samples=["3", 0], vae=["1", 2]), "_meta": {"title": "mine"}},
    "3": node("SomeoneElses", model=["1", 0]),
}
EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))
SAMPLING = [7, "fixed", 20, 8.0, "euler", "simple", 1.0]


def ui(*nodes, links=()):
    """Nodes are (type, widget values, input names, number of outputs). Links are (from, slot, to, input name)."""
    built = [
        {"id": key, "type": kind, "widgets_values": values, "inputs": [{"name": name, "link": None} for name in inputs]}
        | {"outputs": [{"links": []} for _ in range(outputs)]}
        for key, (kind, values, inputs, outputs) in enumerate(nodes)
    ]
    rows = []
    for key, (origin, slot, target, name) in enumerate(links, 1):
        place = nodes[target][2].index(name)
        built[origin]["outputs"][slot]["links"].append(key)
        built[target]["inputs"][place]["link"] = key
        rows.append([key, origin, slot, target, place, "*"])
    return {"nodes": built, "links": rows}


def connections(workflow):
    """Each link by the name of its input, after checking that both its ends agree with it."""
    nodes = {each["id"]: each for each in workflow["nodes"]}
    for key, origin, slot, target, place, _ in workflow["links"]:
        assert key in nodes[origin]["outputs"][slot]["links"]
        assert nodes[target]["inputs"][place]["link"] == key
    assert sum(len(each["links"]) for found in nodes.values() for each in found["outputs"]) == len(workflow["links"])
    return {
        (origin, slot, target, nodes[target]["inputs"][place]["name"])
        for _, origin, slot, target, place, _ in workflow["links"]
    }


def comparable(workflow):
    workflow = copy.deepcopy(workflow)
    for each in (each for graph in graphs_in(workflow) for each in graph.nodes):
        each["widgets_values"] = each.get("widgets_values") or []
        each["properties"] = {
            key: value for key, value in each.get("properties", {}).items() if key not in ("cnr_id", "aux_id", "ver")
        }
    return workflow


def png(*chunks):
    parts = [(b"IHDR", bytes(13)), *chunks, (b"IDAT", b"pixels"), (b"IEND", b"")]
    return PNG + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in parts
    )


def test_an_api_workflow_goes_there_and_back():
    ours = convert(API)
    assert ours.changes == [
        "node 1: CheckpointLoaderSimple -> NinodesCheckpointLoaderSimple",
        "node 2: VAEDecode -> NinodesVAEDecode",
    ]
    assert convert(ours.workflow).changes == []
    assert convert(ours.workflow, to_stock=True).workflow == API


def test_to_stock_removes_our_own_nodes_and_says_what_is_lost():
    workflow = {
        **API,
        "2": node("NinodesVAEDecode", vae=["5", 0], precision="fp32", tile_size=0),
        "9": node("NinodesReport"),
    }
    workflow |= {"5": node("NinodesTuneVAE", vae=["4", 0]), "4": node("NinodesTuneVAE", vae=["1", 2])}
    result = convert(workflow, to_stock=True)
    assert result.workflow["2"] == node("VAEDecode", vae=["1", 2])
    assert "without precision = fp32" in result.changes[0]
    assert (result.workflow.keys(), result.left) == (API.keys(), [])


def test_links_survive_the_removal_of_our_nodes_and_inputs():
    workflow = ui(
        ("NinodesVAELoader", ["a", "auto"], [], 1),
        ("NinodesTuneVAE", ["auto", 0], ["tile_size", "vae"], 1),
        ("NinodesVAEDecode", ["bf16", 0], ["tile_size", "samples", "vae"], 1),
        ("PrimitiveInt", [5], [], 1),
        ("VAEEncode", [], ["vae"], 1),
        links=[(0, 0, 1, "vae"), (1, 0, 2, "vae"), (3, 0, 2, "tile_size"), (3, 0, 1, "tile_size"), (1, 0, 4, "vae")],
    )
    result = convert(workflow, to_stock=True)
    assert connections(result.workflow) == {(0, 0, 2, "vae"), (0, 0, 4, "vae")}
    assert [each["widgets_values"] for each in result.workflow["nodes"]] == [["a"], [], [5], []]
    assert "precision = bf16, the link to tile_size" in result.changes[-1]


@pytest.mark.parametrize(
    ("kind", "saved", "new", "values"),
    [
        ("KSampler", [*SAMPLING, ""], "NinodesKSampler", [*SAMPLING, "auto"]),
        ("KSampler", [7, *SAMPLING[2:]], "NinodesKSampler", [*SAMPLING, "auto"]),
        ("VAEDecodeTiled", [512, 64], "NinodesVAEDecodeTiled", [512, 64]),
        ("VAEDecode", None, "NinodesVAEDecode", ["auto", 0]),
        ("VAELoader", {"vae_name": "a"}, "NinodesVAELoader", {"vae_name": "a", "precision": "auto"}),
        ("ROCMOptimizedKSampler", [*SAMPLING, True, "fp32", True], "NinodesKSampler", [*SAMPLING, "fp32"]),
        ("ROCmKSampler", SAMPLING, "NinodesKSampler", [*SAMPLING, "auto"]),
        ("ROCMOptimizedVAEDecodeV2", [768, 96, True, "fp32"], "NinodesVAEDecode", ["auto", 768]),
        ("ROCMOptimizedVAEDecodeV2Phase2", [], "NinodesVAEDecode", ["auto", 0]),
        ("ROCMOptimizedVAEDecodeV2Phase3", [768, 96, "bf16", 8], "NinodesVAEDecode", ["bf16", 768]),
        ("SamplerCustom", [True, 7, "fixed", 2.0], "NinodesSamplerCustom", [True, 7, "fixed", 2.0, "auto"]),
        ("VAEEncodeTiled", [512, 64, 64, 8], "NinodesVAEEncodeTiled", [512, 64, 64, 8, "auto"]),
        ("ROCMOptimizedCheckpointLoader", ["a", True, "fp32"], "NinodesCheckpointLoaderSimple", ["a", "auto"]),
        ("ROCMOptimizedVAEDecode", [768, 96, True, "bf16", True], "NinodesVAEDecode", ["bf16", 768]),
        ("ROCMOptimizedVAEDecode", [768, 96, True, False], "NinodesVAEDecode", ["auto", 768]),
        ("ROCMOptimizedVAEDecodeTiled", [768, 96, 64, 8, True], "NinodesVAEDecodeTiled", [768, 96, 64, 8, "auto"]),
        ("ROCmDiffusionLoader", ["a"], "NinodesUNETLoader", ["a", "default"]),
        ("ROCmDiffusionLoader", ["a", "fp8_e5m2"], "NinodesUNETLoader", ["a", "fp8_e5m2"]),
        ("ROCMSamplerCustomAdvanced", [False, "auto"], "NinodesSamplerCustomAdvanced", ["auto"]),
        ("ROCMLoRALoader", ["a", 0.5, 0.7], "LoraLoaderModelOnly", ["a", 0.5]),
    ],
)
def test_no_value_lands_in_the_wrong_widget(kind, saved, new, values):
    (converted,) = convert(ui((kind, saved, [], 1))).workflow["nodes"]
    assert (converted["type"], converted["widgets_values"]) == (new, values)


SAMPLER = dict(zip(WIDGETS["KSampler"][0], SAMPLING, strict=True))
OLD_SAMPLER = {**SAMPLER, "optimize_for_video": False, "precision_mode": "bf16", "compatibility_mode": False}


@pytest.mark.parametrize(
    ("kind", "named", "to_stock", "expected"),
    [
        ("ROCMOptimizedKSampler", OLD_SAMPLER, False, {**SAMPLER, "precision": "bf16"}),
        ("ROCMOptimizedKSampler", {**SAMPLER, "precision_mode": "bf16"}, False, {**SAMPLER, "precision": "bf16"}),
        ("ROCMOptimizedKSampler", OLD_SAMPLER, True, SAMPLER),
        ("ROCmVAEDecode", {"tile_size": 768, "precision_mode": "fp16"}, False, {"precision": "fp16", "tile_size": 768}),
        ("KSampler", SAMPLER, False, {**SAMPLER, "precision": "auto"}),
        ("NinodesKSampler", {**SAMPLER, "precision": "fp32"}, True, SAMPLER),
        ("VAEDecode", {}, False, {"precision": "auto", "tile_size": 0}),
    ],
)
def test_values_saved_by_name_are_kept_in_both_fields(kind, named, to_stock, expected):
    for listed in (list(named.values()), [0] * len(named), None):
        workflow = ui((kind, listed, [], 1))
        workflow["nodes"][0]["widgets_values_named"] = named
        (converted,) = convert(workflow, to_stock=to_stock).workflow["nodes"]
        assert converted["widgets_values_named"] == expected
        assert converted["widgets_values"] == list(expected.values())


def test_an_earlier_sampler_that_now_runs_in_fp32_is_named_in_both_formats():
    listed = ui(("ROCMOptimizedKSampler", [*SAMPLING, False, "fp32"], [], 1))
    for workflow in (listed, {"1": node("ROCmKSampler", precision_mode="fp32")}):
        assert "now really samples in fp32" in convert(workflow).lost[0]
        assert "really" not in convert(workflow, to_stock=True).lost[0]
    kinds = ("ROCMOptimizedVAEDecodeV2Phase3", "ROCmKSamplerAdvanced", "ROCMLoRALoader", "ROCmGGUFLoader")
    titles = ["Optimized VAE Decode V2 Phase3", "KSampler Advanced", "LoRA Loader", "GGUF Loader"]
    assert [legacy_title(kind) for kind in kinds] == titles


def test_the_earlier_packs_links_carry_over_and_its_orphans_are_named():
    workflow = ui(
        ("ROCMOptimizedCheckpointLoader", ["a"], [], 3),
        ("ROCMLoRALoader", ["b", 1, 1], ["model", "clip"], 2),
        ("ROCMOptimizedVAEDecode", [768, 96, True, "auto"], ["overlap", "precision_mode", "vae"], 1),
        ("ROCmGGUFLoader", [], [], 1),
        links=[
            (0, 0, 1, "model"),
            (0, 1, 1, "clip"),
            (0, 2, 2, "vae"),
            (3, 0, 2, "overlap"),
            (3, 0, 2, "precision_mode"),
        ],
    )
    result, kept = convert(workflow), {(0, 0, 1, "model"), (0, 1, 1, "clip"), (0, 2, 2, "vae")}
    assert connections(result.workflow) == {*kept, (3, 0, 2, "precision")}
    assert result.left == ["node 3: ROCmGGUFLoader has no counterpart"]
    stock = convert(workflow, to_stock=True).workflow
    assert [each["type"] for each in stock["nodes"][:3]] == ["CheckpointLoaderSimple", "LoraLoader", "VAEDecode"]
    assert connections(stock) == kept


@pytest.mark.skipif(not (COMFYUI / "blueprints").is_dir(), reason="needs a ComfyUI")
def test_comfyuis_blueprints_go_there_and_back():
    swapped = 0
    for path in (COMFYUI / "blueprints").glob("*.json"):
        original = json.loads(path.read_bytes())
        ours = convert(original)
        swapped += len(ours.changes)
        assert not [each for graph in graphs_in(ours.workflow) for each in graph.nodes if each["type"] in WIDGETS]
        assert comparable(convert(ours.workflow, to_stock=True).workflow) == comparable(original), path.name
    assert swapped > 20


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_converts_to_stock_with_its_links(path):
    workflow = json.loads(path.read_bytes())
    assert convert(workflow).changes == []
    expected = set(connections(workflow))
    for bypassed in (each["id"] for each in workflow["nodes"] if each["type"] == "NinodesForecastSteps"):
        (source,) = (link[:2] for link in expected if link[2] == bypassed)
        expected = {(*source, *link[2:]) if link[0] == bypassed else link for link in expected if link[2] != bypassed}
    reports = [each["id"] for each in workflow["nodes"] if each["type"] == "NinodesReport"]
    stock = convert(workflow, to_stock=True).workflow
    assert set(connections(stock)) == {link for link in expected if link[2] not in reports}
    assert not [each for each in stock["nodes"] if each["type"].startswith("Ninodes")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_people_save_them_convert_alike(cli, tmp_path, encoding):
    (tmp_path / "in.json").write_bytes(
        json.dumps(API, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    status, output = cli("convert", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert (status, json.loads((tmp_path / "out.json").read_bytes())) == (0, convert(API).workflow)
    assert "2 changed" in output


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "маяк"), ("gbk", "灯塔"), ("cp1252", "café")])
def test_text_that_is_not_unicode_is_refused_and_never_garbled(cli, tmp_path, encoding, text):
    workflow = {"99": {"class_type": "CLIPTextEncode", "inputs": {"text": text}}}
    (tmp_path / "in.json").write_bytes(json.dumps(workflow, ensure_ascii=False).encode(encoding))
    status, output = cli("convert", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert (status, "Save it as UTF-8" in output, (tmp_path / "out.json").exists()) == (2, True, False)


def test_a_png_keeps_its_picture_and_gets_both_workflows_converted(cli, tmp_path):
    graph, other = ui(("VAEDecode", [], [], 1)), (b"tEXt", b"author\0me")
    compressed = (b"iTXt", b"workflow\0\1\0\0\0" + zlib.compress(json.dumps(graph).encode()))
    (tmp_path / "in.png").write_bytes(png((b"tEXt", b"prompt\0" + json.dumps(API).encode()), compressed, other))
    for name in ("out.png", "out.json"):
        assert cli("convert", tmp_path / "in.png", "-o", tmp_path / name)[0] == 0
    data = (tmp_path / "out.png").read_bytes()
    held, _ = document_of(io.BytesIO(data), "")
    assert held == {"prompt": convert(API).workflow, "workflow": convert(graph).workflow}
    assert data.endswith(png(other)[33:])
    assert json.loads((tmp_path / "out.json").read_bytes()) == convert(graph).workflow


@pytest.mark.parametrize(
    ("data", "out", "words"),
    [
        (json.dumps(API).encode(), "in", "is the input itself"),
        (json.dumps(API).encode(), "out.png", "is not a PNG"),
        (json.dumps(API).encode(), "in/out", "cannot be written"),
        (b"{", "out", "is not JSON"),
        (b"[1]", "out", "not a ComfyUI workflow"),
        (b'{"nodes": [3]}', "out", "malformed"),
        (png(), "out", "holds no workflow"),
        (png()[:-5], "out", "cut short"),
        (png((b"zTXt", b"workflow\0\0junk")), "out", "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_explained_and_nothing_is_written(cli, tmp_path, data, out, words):
    (tmp_path / "in").write_bytes(data)
    status, output = cli("convert", tmp_path / "in", "-o", tmp_path / out)
    assert (status, [path.read_bytes() for path in tmp_path.iterdir()]) == (2, [data])
    assert words in output


@pytest.mark.parametrize(("kind", "to_stock"), [("NinodesReport", True), ("ROCMVAEPerformanceMonitor", False)])
def test_a_node_that_only_gives_text_goes_with_what_only_shows_it(kind, to_stock):
    saver = node("SaveImage", images=["3", 0], filename_prefix=["8", 0])
    api = {**API, "8": node(kind, after=["2", 0]), "9": node("PreviewAny", source=["8", 0]), "10": saver}
    result = convert(api, to_stock=to_stock)
    assert result.workflow.keys() == {*API, "10"}
    assert result.workflow["10"]["inputs"]["filename_prefix"] == ""
    assert "node 9, which showed its text; filename_prefix of node 10 is now empty" in result.changes[-1]
    graph = ui(
        ("LoadImage", [], [], 1),
        (kind, [], ["after"], 1),
        ("PreviewAny", [], ["source"], 0),
        ("SaveImage", [], ["images", "filename_prefix"], 0),
        links=[(0, 0, 1, "after"), (1, 0, 2, "source"), (0, 0, 3, "images"), (1, 0, 3, "filename_prefix")],
    )
    converted = convert(graph, to_stock=to_stock).workflow
    assert ([each["id"] for each in converted["nodes"]], connections(converted)) == ([0, 3], {(0, 0, 3, "images")})


def test_for_the_editor_nodes_are_named_as_on_its_canvas_and_each_is_accounted_for():
    graph = ui(("NinodesVAEDecode", ["fp32", 0], [], 1), ("ROCmGGUFLoader", [], [], 1), ("NinodesReport", [], [], 1))
    graph["nodes"][0]["title"] = "Mine"
    result = convert(graph, to_stock=True, title_of=str.upper)
    assert result.changes == ['"Mine" is now VAEDECODE, without precision = fp32', '"NINODESREPORT" is removed']
    assert result.left == ['"ROCMGGUFLOADER" has no counterpart']


def test_an_export_with_a_missing_pack_is_converted_and_names_that_node(cli, tmp_path):
    missing = {"inputs": {"UNKNOWN": 1, "model": ["1", 0], "positive": ["1", 1], "seed": 1}, "_meta": {"title": "Gone"}}
    (tmp_path / "in.json").write_text(json.dumps({**API, "4": missing}))
    status, output = cli("convert", tmp_path / "in.json", "-o", tmp_path / "out.json")
    assert (status, 'node 4: "Gone" has no type' in output) == (0, True)
    assert json.loads((tmp_path / "out.json").read_bytes()) == {**convert(API).workflow, "4": missing}
    with pytest.raises(NinodesError, match=r"Node 4 of in\.json has no type"):
        read_workflow(tmp_path / "in.json")


def test_several_files_and_a_folder_are_converted_and_each_says_what_it_gains(cli, tmp_path):
    folder, out = tmp_path / "mine", tmp_path / "mine" / "faster"
    (folder / "old").mkdir(parents=True)
    for path in (folder / "a.json", folder / "old" / "a.json", tmp_path / "A.json"):
        path.write_text(json.dumps(API))
    (folder / "plain.json").write_text(json.dumps({"1": node("LoadImage")}))
    (folder / "photo.png").write_bytes(png()), (folder / "notes.txt").touch()
    for _ in range(2):  # the second time, its own output is not taken for input
        status, output = cli("convert", folder, tmp_path / "A.json", "-o", out)
        assert (status, output.count("Gain: loading"), output.count("Gain: none"), output.count("Skipped")) == (
            0,
            3,
            1,
            1,
        )
    written = {path.relative_to(out).as_posix() for path in out.rglob("*.*")}
    assert written == {"a.json", "old/a.json", "A (2).json", "plain.json"}
    (folder / "broken\u200e.json").write_text("{")
    status, output = cli("convert", folder, "-o", out)
    assert (status, "3 converted, 1 failed" in output, "\u200e" in output) == (1, True, False)
    assert "is one of the inputs" in cli("convert", folder, "-o", folder)[1]
    assert "name a folder" in cli("convert", folder, "-o", tmp_path / "A.json")[1]


@pytest.mark.parametrize("kind", ["Python", "GPU", "CPU"])
def test_running_out_of_memory_ends_in_a_sentence(cli, monkeypatch, kind):
    import torch

    def exhaust(*arguments):
        if kind == "CPU":
            torch.empty(1 << 60, dtype=torch.uint8)
        raise MemoryError if kind == "Python" else torch.cuda.OutOfMemoryError("HIP could not allocate")

    monkeypatch.setattr("rocm_ninodes.workflows.batch.convert_all", exhaust)
    status, output = cli("convert", "in", "-o", "out")
    assert (status, output.startswith("rocm-ninodes: there is not enough memory")) == (2, True)


def test_an_error_prints_no_control_character(cli):
    status, output = cli("convert", "a\x1b[2Jb.json", "-o", "out.json")
    assert (status, "\x1b" in output, "[2Jb.json" in output) == (2, False, True)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_linked_subfolder_is_converted_and_an_unreadable_one_is_named(cli, tmp_path, monkeypatch):
    for name in ("mine/locked", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "elsewhere" / "a.json").write_text(json.dumps(API))
    (tmp_path / "mine" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "mine")

    def scandir(path, real=os.scandir):  # root may read any folder
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    status, output = cli("convert", tmp_path / "mine", "-o", tmp_path / "out")
    assert (status, "locked" in output, "cannot be read" in output, "1 converted, 1 failed" in output) == (
        1,
        *[True] * 3,
    )
    assert (tmp_path / "out" / "linked" / "a.json").is_file()
