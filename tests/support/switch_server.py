"""A real server that also has the nodes of `other_pack`, and a stock workflow that runs on it in under a second."""

import asyncio
import itertools
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
from places import COMFYUI, MODELS
from safetensors import safe_open
from safetensors.numpy import save_file

from rocm_ninodes.commands.server import Host, serve
from rocm_ninodes.layout import copy_pack
from rocm_ninodes.workflows.building import node

SAMPLING = {"seed": 7, "steps": 2, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
CLIP = {
    "1": node("UNETLoader", unet_name="seeded_wan.safetensors", weight_dtype="default"),
    "2": node("VAELoader", vae_name="seeded_wan_vae_tiny.safetensors"),
    "3": node("TheirPrompt", text="a secret prompt"),
    "4": node("EmptyHunyuanLatentVideo", width=48, height=32, length=5, batch_size=1),
    "5": node("KSampler", model=["1", 0], positive=["3", 0], negative=["3", 0], latent_image=["4", 0], **SAMPLING),
    "6": node("VAEDecode", samples=["5", 0], vae=["2", 0]),
    "7": node("SaveImage", images=["6", 0], filename_prefix="clip"),
}
SAVER = {"8": node("TheirSaver", images=["6", 0])}
SWITCH, OFF = "/rocm-ninodes/switch", {"on": False, "precision": "auto", "forecast": False, "speed": 2.0, "awake": True}
OFF |= {"resume": True, "resume_after": 60}


def changed(workflow, key, **inputs):
    return {**workflow, key: workflow[key] | {"inputs": workflow[key]["inputs"] | inputs}}


_seeds = itertools.count(1000)


def fresh(workflow):
    """With a new seed, so that its sampler is not served from the cache."""
    return changed(workflow, "5", seed=next(_seeds))


def with_lora(server, workflow, name, fits=(), misfits=(), strangers=(), key="lora"):
    """With a new LoRA before the sampler. It has layers of WAN's in the right size and in a wrong one, and of SD's."""
    with safe_open(MODELS / "diffusion_models" / "seeded_wan.safetensors", "np") as model:
        width = model.get_slice(next(each for each in model.keys() if each.endswith("attn.q.weight"))).get_shape()[0]  # noqa: SIM118
    sizes = {f"diffusion_model.blocks.0.self_attn.{layer}": width for layer in fits}
    sizes |= {f"diffusion_model.blocks.0.self_attn.{layer}": width + 8 for layer in misfits}
    sizes |= {f"lora_unet_mid_block_attentions_0_{layer}": 8 for layer in strangers}
    weights = {}
    for layer, size in sizes.items():
        weights[f"{layer}.lora_up.weight"] = np.full((size, 2), 0.1, np.float32)
        weights[f"{layer}.lora_down.weight"] = np.full((2, size), 0.1, np.float32)
    (folder := server.folder / "models" / "loras").mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / f"{name}.safetensors")
    inputs = {"model": workflow["5"]["inputs"]["model"], "lora_name": f"{name}.safetensors", "strength_model": 1.0}
    return changed(workflow, "5", model=[key, 0]) | {key: node("LoraLoaderModelOnly", **inputs)}


@contextmanager
def serve_with_another_pack(*flags, comfyui=COMFYUI, **variables):
    """The server's list of allowed packs goes by name, so the other pack takes the probe's, in a second folder."""
    with tempfile.TemporaryDirectory() as name:
        copy_pack(Path(name, "rocm-ninodes"))
        Path(name, "rocm-ninodes-probe").mkdir()
        shutil.copy(Path(__file__).with_name("other_pack.py"), Path(name, "rocm-ninodes-probe", "__init__.py"))
        host = Host(comfyui, flags=["--cpu", *flags], environment={"ROCM_NINODES_PROFILE": "gfx1151", **variables})
        with serve(host, [MODELS], pack=Path(name)) as server:
            yield server


def run(server, workflow, **request):
    """Its history entry, with its report and what the server logged meanwhile."""
    start, job = len(server.log()), server.call("/prompt", {"prompt": workflow, **request})["prompt_id"]
    return server.wait(job) | server.call(f"/rocm-ninodes/report/{job}") | {"log": server.log()[start:]}


def pixels(entry):
    """Those that `SAVER` has seen."""
    return np.array(entry["outputs"]["8"]["pixels"])


def meddle(server, action="look"):
    entry = server.run({"0": node("TheirMeddle", action=f"{action} {time.monotonic_ns()}")})
    return entry["outputs"]["0"]["changed"]


def messages(server, workflow, cancel_in=None, client="api"):
    """What an API client hears on its websocket. It presses Cancel at the first progress of the node `cancel_in`."""

    async def listen():
        waiting = cancel_in is not None
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{server.url}/ws?clientId={client}") as socket,
        ):
            heard = [await socket.receive_json()]
            await session.post(f"{server.url}/prompt", json={"prompt": workflow, "client_id": client})
            while heard[-1]["type"] not in ("execution_success", "execution_error", "execution_interrupted"):
                heard.append(await socket.receive_json(timeout=60))
                if waiting and heard[-1]["type"] == "progress" and heard[-1]["data"]["node"] == cancel_in:
                    waiting = not await session.post(f"{server.url}/interrupt", json={})
        return [message for message in heard if message["type"] != "status"]

    return asyncio.run(listen())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
