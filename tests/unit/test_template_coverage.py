import json
import re

from tools.template_coverage import Template, coverage
from tools.template_values import running_nodes


def test_templates_count_by_their_use_and_an_unknown_model_gets_nothing(tmp_path):
    def template(vae, model, sampler, steps, decoder="VAEDecode"):
        nodes = {"VAELoader": [vae], "UNETLoader": [model], "KSampler": [0, "", steps, 1, sampler], decoder: []}
        listed = [{"type": kind, "widgets_values": values} for kind, values in nodes.items()]
        muted = {"type": "VAELoader", "widgets_values": ["unknown"], "mode": 4}
        return {"nodes": [muted, {"type": "inner"}], "definitions": {"subgraphs": [{"id": "inner", "nodes": listed}]}}

    templates = {
        50: template("qwen_image_2.1_vae_bf16", "qwen_image_2.1", "euler", 8),
        30: template("minimax_h3_video_vae_fp16", "minimax_h3", "res_multistep", 20),
        15: template("ltx-2.5-video-vae-bf16", "ltx-2.5", "res_multistep", 8),
        5: template("new", "new", "lcm", 20),
        900: template("ae.safetensors", "flux1", "euler", 20, "VAEDecodeAudio"),
    }
    for use, workflow in templates.items():
        (tmp_path / f"{use}.json").write_text(json.dumps(workflow))
    (tmp_path / "index.json").write_text(json.dumps([{"templates": [{"name": n, "usage": n} for n in templates]}]))
    shares = dict(re.findall(r"^(.+?) +\d+ +([\d.]+)%", coverage(tmp_path), re.MULTILINE))
    assert (shares["a decode of ours"], shares["a decode of ours: the engine, exact"]) == ("80.0", "50.0")
    assert (shares["fused attention"], shares["forecast steps in every stage, with its own sampler"]) == (
        "95.0",
        "80.0",
    )
    assert shares["stays with stock; another VAE"] == "5.0"


def test_the_values_that_would_run_count_and_so_does_every_stage():
    def steps(turbo, *others):
        def fed(key, kind, values, **links):
            inputs = [{"name": name, "link": link} for name, link in links.items()]
            return {"id": key, "type": kind, "widgets_values": values, "inputs": inputs}

        nodes = [
            fed(1, "BasicScheduler", ["simple", 4, 1], steps=1),
            fed(2, "ComfySwitchNode", [True], on_false=2, on_true=3, switch=4),
            fed(3, "PrimitiveInt", [20, "fixed"]),
            fed(4, "PrimitiveInt", [6, "fixed"], value=5),
        ]
        links = [[1, 2, 0], [2, 3, 0], [3, 4, 0], [4, -10, 1], [5, -10, 2]]
        ports = [{"name": kind, "type": kind} for kind in ("IMAGE", "BOOLEAN", "INT")]
        inner = {"id": "inner", "nodes": nodes, "links": links, "inputs": ports}
        top = [fed(1, "inner", [turbo, 8]), fed(2, "KSamplerSelect", ["euler"]), *(fed(3, *each) for each in others)]
        template = Template(1, running_nodes({"nodes": top, "definitions": {"subgraphs": [inner]}}))
        return list(template.stage_steps()), any("forecast" in row for row in template.rows())

    assert (steps(False), steps(True)) == (([20], True), ([8], True))
    assert steps(False, ("ManualSigmas", ["0.85, 0.725, 0.42, 0.0"])) == ([20, 3], False)
    assert steps(False, ("KSamplerAdvanced", ["enable", 0, "", 4, 1, "euler", "simple", 2, 10000])) == ([20, 2], False)
