import json
import pickle
import re

import interface
import pytest
from comfy_host import IS_OLDEST, NinodesError, call, error_between, latent, nodes, pack, prompt
from every_node import inputs_by_node
from places import CAPTURES, ROOT

from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.capture.replay import replay
from rocm_ninodes.workflows.building import node
from rocm_ninodes.workflows.twins import OWN_DEFAULTS, WIDGETS
from tools import help_pages

OURS = {name: node for name, node in nodes.NODE_CLASS_MAPPINGS.items() if name.startswith("Ninodes")}


def inputs_of(node, section):
    def plain(kind, options=None):
        options = options or {}
        choices = options.get("options") if kind == "COMBO" else kind if isinstance(kind, list) else None
        limits = {
            key: options[key]
            for key in ("default", "min", "max", "step", "round", "control_after_generate")
            if key in options
        }
        return kind if choices is None else list(choices), limits, bool(options.get("advanced"))

    return [(name, *plain(*spec)) for name, spec in node.INPUT_TYPES().get(section, {}).items()]


@pytest.mark.parametrize("name", WIDGETS)
def test_a_drop_in_has_stocks_inputs_and_outputs_and_its_own_come_last(name):
    ours, stock = OURS[f"Ninodes{name}"], nodes.NODE_CLASS_MAPPINGS[name]
    assert inputs_of(ours, "required") == inputs_of(stock, "required")
    assert list(ours.RETURN_TYPES) == list(stock.RETURN_TYPES)
    shared, optional = inputs_of(stock, "optional"), inputs_of(ours, "optional")
    assert optional[: len(shared)] == shared
    assert [(each[0], each[2]["default"]) for each in optional[len(shared) :]] == [
        (own, OWN_DEFAULTS[own]) for own in WIDGETS[name][1]
    ]
    widgets = [
        each[0]
        for each in inputs_of(stock, "required") + shared
        if isinstance(each[1], list) or each[1] in ("INT", "FLOAT", "BOOLEAN")
    ]
    assert widgets == [widget for widget in WIDGETS[name][0] if widget != "control_after_generate"]


@pytest.mark.parametrize("name", OURS)
def test_a_node_explains_itself(name):
    schema = OURS[name].define_schema()
    assert schema.display_name.startswith("ROCm ")
    assert schema.description
    assert all(each.tooltip for each in (*schema.inputs, *schema.outputs))
    page = (ROOT / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8")
    assert page == help_pages.page(page, OURS[name].INPUT_TYPES()), "run python -m tools.help_pages"
    assert page.startswith(f"# {schema.display_name}\n")
    assert not re.search(r"\bdtype|NaN|mmap|tensor|engine", page + schema.description)


@pytest.fixture
def captures(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "1")
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path))
    return lambda: sorted(tmp_path.glob("*.pkl"))


def test_every_node_logs_one_line_and_writes_one_capture_that_replays(captures, said, flux, gfx1151):
    sampling = {
        "model": flux,
        "positive": prompt(),
        "negative": prompt(),
        "latent_image": latent(1, 16, 4, 4),
        "steps": 1,
    }
    inputs = inputs_by_node(sampling, {"ckpt_name": "seeded_flux.safetensors"})
    assert inputs.keys() == OURS.keys()
    for count, name in enumerate(inputs, 1):
        call(name, **inputs[name])
        (line,) = said().splitlines()
        assert line.startswith(f"{name}: ")
        assert re.search(r" s( for trials and races)?; peak memory \+", line)
        assert len(captures()) == count
        capture = pickle.loads(captures()[-1].read_bytes())
        assert capture["node"] == name
        assert all(capture[key] for key in ("hardware", "policy", "versions", "output", "seconds"))
        assert replay(captures()[-1]).mismatch is None
    assert len(list(captures()[0].parent.glob("vae-*"))) == 2


def test_capturing_changes_no_result_and_off_writes_nothing(captures, monkeypatch, wan_vae):
    tuned, pixels = call("NinodesTuneVAE", vae=wan_vae), latent(5, 16, 24, 3)["samples"].sigmoid()
    captured = tuned.encode(pixels)
    assert replay(captures()[-1]).error < 1e-4
    monkeypatch.setenv("ROCM_NINODES_DEBUG", "0")
    assert error_between(tuned.encode(pixels), captured) == 0
    assert len(captures()) == 2


def test_a_failing_run_is_captured_and_replays_to_the_same_error(captures, vae):
    with pytest.raises(NinodesError):
        call("NinodesVAEDecode", samples=latent(1, 4, 2, 2), vae=vae)
    capture = load_capture(captures()[0])
    assert "4 channels" in capture["error"]["message"]
    assert error_between(capture["inputs"]["samples"], latent(1, 4, 2, 2)) == 0
    assert capture["decisions"][-1]["error"] == "NinodesError"
    assert replay(captures()[0]).mismatch is None


def test_an_unwritable_folder_never_fails_the_job(captures, monkeypatch, tmp_path, said, wan_vae):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROCM_NINODES_CAPTURE_DIR", str(tmp_path / "file" / "inside"))
    assert call("NinodesVAEDecode", samples=latent(1, 16, 1, 2, 2), vae=wan_vae).shape == (1, 16, 16, 3)
    assert "wrote no capture" in said()


def test_the_report_shows_the_latest_runs(wan_vae, gfx1151):
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 2, 3), vae=wan_vae)
    text = call("NinodesReport")
    assert "Decoded 1 picture at 24x16 pixels with precision fp32" in text
    assert not re.search("policy|fast path", text, re.IGNORECASE)


def test_old_prompts_are_left_to_the_earlier_pack_where_it_is_installed(monkeypatch):
    upgrade = pack("nodes.editor.replacements").upgrade_prompt
    request = {"prompt": {"1": {"class_type": "ROCmDiffusionLoader", "inputs": {"unet_name": "a"}}, "2": None}}
    assert upgrade(json.loads(json.dumps(request)))["prompt"]["1"]["class_type"] == "NinodesUNETLoader"
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "ROCmDiffusionLoader", object)
    assert upgrade(json.loads(json.dumps(request))) == request


def test_the_released_nodes_keep_their_inputs_in_order():
    now = interface.node_inputs(OURS)
    for name, old in json.loads((ROOT / "tests" / "released" / "0.1.0.json").read_bytes())["nodes"].items():
        assert now[name]["outputs"][: len(old["outputs"])] == old["outputs"]
        for (*before, choices), (*after, offered) in zip(old["inputs"], now[name]["inputs"], strict=False):
            assert (after, offered[: len(choices)]) == (before, choices)
        assert len(now[name]["inputs"]) >= len(old["inputs"])
        assert all(each[1] for each in now[name]["inputs"][len(old["inputs"]) :]), "a new input is optional"


@pytest.mark.parametrize("path", sorted((CAPTURES / "seeded").glob("*KSampler.pkl")), ids=lambda path: path.stem)
def test_a_sampler_capture_samples_to_its_recorded_latent(path, gfx1151):
    if IS_OLDEST and path.stem.startswith("flux"):
        pytest.skip("this ComfyUI cannot load the narrow VAE in that checkpoint")
    capture = load_capture(path)
    (source,) = capture["sources"]["nodes"].values()
    model = call(
        source["class_type"], **{key: name.replace("sd15_narrow", "sd15") for key, name in source["inputs"].items()}
    )
    model = model[0] if isinstance(model, tuple) else model
    assert error_between(call("NinodesKSampler", **{**capture["inputs"], "model": model}), capture["output"]) < 1e-4


def test_an_outcome_is_data_and_a_capture_holds_it(captures, wan_vae, monkeypatch):
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 2, 2), vae=wan_vae, precision="bf16")
    monkeypatch.setitem(wan_vae.first_stage_model.decoder._forward_hooks, 99, lambda *arguments: None)
    call("NinodesVAEDecodeTiled", samples=latent(1, 16, 1, 2, 2), vae=wan_vae)
    ours, blended = (load_capture(path)["outcome"] for path in captures())
    assert (ours["route"], ours["precision"], ours["reason"], ours["warnings"]) == ("ours", "bf16", None, [])
    assert ours["choices"]["direct"] > 0 < ours["seconds"]
    assert ours["candidates"]["conv 96x96x1 scale 1"]["winograd"] == "it needs fp32"
    assert (blended["route"], blended["choices"]) == ("blended", {})
    assert blended["reason"] == "decoder has a hook"


def test_the_report_waits_for_a_slow_node_but_not_for_one_that_needs_it(monkeypatch):
    from comfy_execution import progress
    from comfy_execution.graph import DynamicPrompt
    from comfy_execution.utils import CurrentNodeContext

    graph = {"report": node("NinodesReport"), "slow": node("Slow"), "reader": node("Reader", text=["report", 0])}
    registry = progress.ProgressRegistry("id", DynamicPrompt(graph))
    monkeypatch.setattr(progress, "global_progress_registry", registry)
    with CurrentNodeContext("id", "report"):
        for key, waits in (("report", False), ("reader", False), ("slow", True)):
            registry.start_progress(key)
            assert pack("nodes.run.history").others_are_running("NinodesReport") == waits
