"""Imports run one way. docs/architecture.md draws the floors."""

import ast

import pytest
from places import ROOT

GROUND, ENGINE, COMMANDS = range(3)
FLOORS = {
    **dict.fromkeys(("device", "tuning", "records"), GROUND),
    **dict.fromkeys(("vae", "convolutions", "sampling", "loading", "kernels"), ENGINE),
    **dict.fromkeys(("bench", "capture", "ledger", "doctor", "report", "workflows", "selftest"), COMMANDS),
    **dict.fromkeys(("cli", "host", "__main__"), COMMANDS),
}
"""Any other file of `rocm_ninodes` is on the ground floor."""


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


@pytest.mark.parametrize(
    ("source", "target", "but"),
    [
        ("rocm_ninodes.capture", "rocm_ninodes.bench", ()),
        ("rocm_ninodes.kernels", "rocm_ninodes.vae", ()),
        ("rocm_ninodes.sampling", "rocm_ninodes.vae", ()),
        ("rocm_ninodes.vae.conv", "rocm_ninodes.vae.stream", ()),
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


def test_only_the_workspace_knows_of_planning():
    files = [path.name for path in (ROOT / "rocm_ninodes").rglob("*.py") if ".dry" in path.read_text(encoding="utf-8")]
    assert files == ["workspace.py"]
