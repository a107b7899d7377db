import json
import re

from tools.template_coverage import coverage


def test_templates_count_by_their_use_and_an_unknown_model_gets_nothing(tmp_path):
    def template(vae, model, sampler, steps, decoder="VAEDecode"):
        nodes = {"VAELoader": [vae], "UNETLoader": [model], "KSampler": [0, "", steps, 1, sampler], decoder: []}
        listed = [{"type": kind, "widgets_values": values} for kind, values in nodes.items()]
        muted = {"type": "VAELoader", "widgets_values": ["unknown"], "mode": 4}
        return {"nodes": [muted], "definitions": {"subgraphs": [{"nodes": listed}]}}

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
    assert (shares["fused attention"], shares["forecast steps, with its own sampler"]) == ("95.0", "80.0")
    assert shares["stays with stock; another VAE"] == "5.0"
