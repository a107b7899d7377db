import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from places import ROOT

from rocm_ninodes import __version__
from rocm_ninodes.commands import install
from rocm_ninodes.doctor.findings import examine

PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
HOST = {"comfy", "comfy_api", "comfy_execution", "comfyui_version", "folder_paths", "nodes", "server"}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                if node.level > len(path.relative_to(ROOT / folder).parts):
                    yield ".." + node.module.partition(".")[0]
                elif not node.level:
                    yield node.module.partition(".")[0]


def test_imports_run_one_way_and_need_only_comfyuis_requirements():
    engine, adapters = (set(imports_of(folder)) - sys.stdlib_module_names for folder in ("rocm_ninodes", "nodes"))
    assert engine == set("PIL av filelock numpy psutil pydantic requests safetensors torch triton yaml".split())
    assert adapters - HOST <= set("..rocm_ninodes PIL aiohttp diffusers numpy safetensors spandrel torch".split())
    shipped = (path for path in (ROOT / "nodes").rglob("*.py") if "probe" not in path.parts)
    assert not [path for path in shipped if re.search(r"(import|from) (diffusers|spandrel)", path.read_text("utf-8"))]
    assert not [node for node in ast.parse((ROOT / "__init__.py").read_bytes()).body if "Import" in type(node).__name__]


def test_triton_is_imported_only_when_kernels_are_wanted():
    code = "import sys; sys.modules['triton'] = None; import rocm_ninodes.vae.engine, rocm_ninodes.doctor.findings"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_command_runs_as_a_file_in_a_python_that_ignores_the_current_folder(tmp_path):
    command = [sys.executable, "-I", "-B", ROOT / "rocm_ninodes" / "__main__.py", "--version"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == __version__


def test_installing_never_pulls_torch():
    assert json.loads(re.search(r"^dependencies = (.*)", PROJECT, re.MULTILINE)[1]) == [
        "filelock",
        "numpy",
        "psutil",
        "pydantic",
        "pyyaml",
        "requests",
        "safetensors",
    ]
    assert not (ROOT / "requirements.txt").exists()
    assert f'\nversion = "{__version__}"' in PROJECT


def test_the_docs_link_to_files_that_exist():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.fixture
def comfyui(tmp_path, cli):
    (tmp_path / "custom_nodes").mkdir()
    assert cli("install", tmp_path)[0] == 0
    return tmp_path


def test_an_upgrade_replaces_the_code_and_keeps_the_captures(comfyui, cli):
    pack = comfyui / "custom_nodes" / "rocm-ninodes"
    (pack / "data" / "captured").mkdir(parents=True)
    (pack / "data" / "captured" / "mine.pkl").touch(), (pack / "nodes" / "stale.py").touch()
    (pack / "rocm_ninodes" / "__init__.py").write_text('__version__ = "0.0.1"')
    assert any("holds 0.0.1" in each["text"] for each in examine(comfyui=comfyui)["advice"])
    assert f"Replaced 0.0.1 with {__version__}" in cli("install", comfyui)[1]
    assert (pack / "data" / "captured" / "mine.pkl").exists()
    assert not (pack / "nodes" / "stale.py").exists()
    assert list(pack.parent.iterdir()) == [pack]


@pytest.mark.parametrize("step", range(3))
def test_a_failed_upgrade_changes_nothing(comfyui, cli, monkeypatch, step):
    (comfyui / "custom_nodes" / "rocm-ninodes" / "data" / "captured").mkdir(parents=True)
    before, calls = set(comfyui.rglob("*")), iter(range(99))

    def rename(source, target, real=Path.rename):
        if next(calls) == step:
            raise PermissionError("in use")
        return real(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    assert "Close ComfyUI" in cli("install", comfyui)[1]
    assert set(comfyui.rglob("*")) == before


def test_a_clone_or_a_strangers_folder_is_never_overwritten(comfyui, cli):
    pack = comfyui / "custom_nodes" / "rocm-ninodes"
    (pack / install._RECEIPT).unlink()
    assert "left alone" in cli("install", comfyui)[1]
    (pack.rename(pack.with_name("my-clone")) / ".git").mkdir()
    assert "git clone" in cli("install", comfyui)[1]
    assert "has no custom_nodes" in cli("install", comfyui / "custom_nodes")[1]
    assert not pack.exists()


def test_the_doctor_notices_a_second_copy_or_none(comfyui, cli):
    install.copy_pack(comfyui / "custom_nodes" / "again")
    assert "second copy of the pack: again and rocm-ninodes" in cli("doctor", "--comfyui", comfyui)[1]
    assert "The pack is not in" in cli("doctor", "--comfyui", comfyui / "elsewhere")[1]
