"""Imports run one way. docs/architecture.md draws the floors."""

import ast
import re

import pytest
from places import ROOT

GROUND, OPERATIONS, ENGINE, SHARED, COMMANDS = range(5)
FLOORS = {
    **dict.fromkeys(("device", "tuning", "records"), GROUND),
    **dict.fromkeys(("operations", "kernels"), OPERATIONS),
    **dict.fromkeys(("vae", "sampling", "loading"), ENGINE),
    **dict.fromkeys(("capture", "comparison", "report", "workflows", "selftest", "resume"), SHARED),
    **dict.fromkeys(("bench", "commands", "doctor", "ledger", "cli", "__main__"), COMMANDS),
}
"""Any other file of `rocm_ninodes` is on the ground floor."""
PUBLIC = {"nodes", "folder_paths", "comfy_api.latest", "comfy.sd", "comfy.utils", "comfy.samplers", "comfy.model_base"}
PUBLIC |= {"comfy.model_management", "comfy.model_patcher", "comfy.model_sampling", "comfy.patcher_extension"}
"""The modules of ComfyUI that most packs use."""


def imports(folder):
    """Pairs of dotted paths: a file, and a thing that it takes from the pack."""
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = [*parts[: -node.level], *filter(None, [node.module])]
                yield from ((".".join(parts), ".".join([*base, each.name])) for each in node.names)


EDGES = [*imports("rocm_ninodes"), *imports("nodes")]


def test_no_floor_imports_from_above():
    folders = {path.parent.name for path in (ROOT / "rocm_ninodes").glob("*/__init__.py")}
    assert folders <= FLOORS.keys()
    for edge in (each for each in EDGES if each[0].startswith("rocm_ninodes")):
        source, target = (FLOORS.get(each.split(".")[1], GROUND) for each in edge)
        assert source >= target, edge


def test_the_nodes_import_no_command():
    shipped = (edge for edge in EDGES if edge[0].startswith("nodes") and not edge[0].startswith("nodes.probe"))
    engine = [edge for edge in shipped if edge[1].startswith("rocm_ninodes")]
    assert engine
    assert [edge for edge in engine if FLOORS.get(edge[1].split(".")[1]) == COMMANDS] == []


def test_one_folder_knows_the_insides_of_comfyui_and_of_torch():
    found = []
    for path in (path for path in (ROOT / "nodes").rglob("*.py") if path.parent.name not in ("host", "probe")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                theirs = [name for name in modules if name.startswith(("comfy", "server", "execution"))]
                found += [(path.name, name) for name in theirs if name not in PUBLIC]
                names = [*modules, *(alias.name for alias in node.names)]
                found += [(path.name, name) for name in names if re.search(r"(^|\.)_[^_]|^inside$", name)]
            elif isinstance(node, ast.Attribute) and re.match(r"_(?!_|replace|asdict)", node.attr):
                found += [(path.name, node.attr)] * (getattr(node.value, "id", "") != "self")
    assert found == []


def test_the_host_folder_knows_no_node():
    assert [edge for edge in EDGES if edge[0].startswith("nodes.host") and re.match(r"nodes\.(?!host)", edge[1])] == []


@pytest.mark.parametrize(
    ("source", "target", "but"),
    [
        ("rocm_ninodes.kernels", "rocm_ninodes.operations", ()),
        ("rocm_ninodes.sampling", "rocm_ninodes.vae", ()),
        ("", "rocm_ninodes.vae.families", ("rocm_ninodes.vae.networks", "rocm_ninodes.vae.families")),
        ("nodes.vae", "nodes.sampling", ()),
        ("nodes.vae", "nodes.loading", ()),
        ("nodes.sampling", "nodes.vae", ()),
        ("nodes.sampling", "nodes.loading", ()),
    ],
)
def test_a_room_keeps_out_of_another(source, target, but):
    assert any(edge[1].startswith(target) for edge in EDGES)
    assert not [a for a, b in EDGES if a.startswith(source) and b.startswith(target) and not a.startswith(but)]


def test_the_ground_floor_has_few_loose_files():
    assert len(list((ROOT / "rocm_ninodes").glob("*.py"))) <= 12


def test_only_the_context_knows_of_planning():
    files = [path.name for path in (ROOT / "rocm_ninodes").rglob("*.py") if ".dry" in path.read_text(encoding="utf-8")]
    assert files == ["context.py"]
