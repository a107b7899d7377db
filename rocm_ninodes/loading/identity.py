"""What a file really is, from its first bytes and from its tensor names."""

import re
from collections.abc import Collection

from ..errors import NinodesError
from ..records.journal import decision
from ..text import printable

HEAD_BYTES = 32
_AGAIN = "Download it again."
_LINK = "Download it again with the site's download button or a direct link, signed in if the model is gated."
_SIGNATURES = (
    (b"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` in its repository, or download the file."),
    (b"GGUF", "a GGUF model", "Load it with a GGUF loader, such as those of ComfyUI-GGUF."),
    (b"\x89PNG", "a PNG picture", _LINK),
    (b"\xff\xd8\xff", "a JPEG picture", _LINK),
    (b"\x1f\x8b\x08", "a gzip archive", "Unpack it first."),
    (b"7z\xbc\xaf", "a 7-Zip archive", "Unpack it first."),
    (b"Rar!", "a RAR archive", "Unpack it first."),
)
_LORA_PARTS = ("lora_up", "lora_down", "lora_A", "lora_B", "lora.up", "lora.down", "lokr_", "hada_", "_lora.")
_DENOISER_PARTS = ("double_blocks.", "input_blocks.", "joint_blocks.", "transformer_blocks.", "head.modulation")
_TEXT_PARTS = ("text_model.", "encoder.block.", "model.layers.", "resblocks.")

LOADERS = {
    "a LoRA": "Load LoRA",
    "a VAE": "Load VAE",
    "a ControlNet": "Load ControlNet Model",
    "a checkpoint": "Load Checkpoint",
    "a diffusion model": "Load Diffusion Model",
    "a text encoder": "Load CLIP",
    "a CLIP vision model": "Load CLIP Vision",
    "a style model": "Load Style Model",
    "an upscale model": "Load Upscale Model",
    "a latent upscale model": "Load Latent Upscale Model",
    "an audio encoder": "Load Audio Encoder",
    "an embedding": "its name in a prompt, as embedding:NAME",
}
"""Each kind of model, and the stock node that loads it."""
_BESIDE_MODELS = {
    "a CLIP vision model": r"vision_model\.|visual_projection\.",
    "a style model": r"redux_(up|down)\.",
    "an upscale model": r"body\.\d+\.rdb\d|model\.1\.sub\.|RRDB_trunk\.",
    "a latent upscale model": r"(post_upsample_)?res_blocks\.|initial_(conv|norm)\.",
    "an audio encoder": r"wav2vec2\.",
    "an embedding": r"(emb_params|clip_l|clip_g)$",
}
"""What templates download beside a model, by how most of a file's tensor names start."""


@decision("file type")
def container_of(name: str, head: bytes) -> str:
    """ "safetensors", "zip" or "pickle", from a file's first HEAD_BYTES. Raises if it is no model file at all."""
    if head[8:9] == b"{" and b"\0" in head[:8]:
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a", b"\x80\x04\x95")) and head[8:].lstrip()[:1] != b"{":
        if name.lower().endswith((".safetensors", ".sft")):
            raise bad_file(name, "is a zip archive or a PyTorch checkpoint", "Unpack it, or rename it to .ckpt.")
        return "zip" if head.startswith(b"PK") else "pickle"
    if not head:
        raise bad_file(name, "is empty", "The download never started, or the disk was full. " + _AGAIN)
    if not any(head):
        raise bad_file(name, "starts with zeros, as an unfinished download does", "Let it finish. " + _AGAIN)
    for signature, what, advice in _SIGNATURES:
        if head.startswith(signature):
            raise bad_file(name, f"is {what}, not a safetensors file", advice)

    text = head.lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b"").lstrip()
    if b"\0\0\0" not in head and all(byte >= 32 or byte in b"\t\r\n" for byte in text):
        if text.startswith(b"<"):
            raise bad_file(name, "is an HTML or XML page, not a model", _LINK)
        if text.isascii():
            raise bad_file(name, "is text, probably a server's error message, not a model", _LINK)
    return "safetensors" if name.lower().endswith((".safetensors", ".sft")) else "pickle"


def model_kind(names: Collection[str]) -> str | None:
    """A key of LOADERS, where the tensor names leave little doubt."""

    def share(*parts: str) -> float:
        return sum(map(bool, map(re.compile("|".join(map(re.escape, parts))).search, names))) / max(len(names), 1)

    if share(*_LORA_PARTS) > 0.3:
        return "a LoRA"
    if share("control_model.", "controlnet_", "zero_convs."):
        return "a ControlNet"
    for kind, start in _BESIDE_MODELS.items():
        if sum(map(bool, map(re.compile(start).match, names))) > 0.8 * len(names):
            return kind
    if "string_to_param" in names:
        return "an embedding"
    decoder, text, denoiser = share("decoder."), share(*_TEXT_PARTS), share(*_DENOISER_PARTS, "diffusion_model.")
    bare = sum(name.startswith(("decoder.", "encoder.")) for name in names) / max(len(names), 1)
    if bare > 0.9 and not text and any(name.startswith(("decoder.conv", "encoder.conv")) for name in names):
        return "a VAE"
    if denoiser:
        return "a checkpoint" if decoder or text else "a diffusion model"
    return "a text encoder" if text > 0.5 else None


def bad_file(name: str, problem: str, advice: str) -> NinodesError:
    """The error for a file that cannot be loaded."""
    return NinodesError(printable(f"{name} {problem}. {advice}"))


def wrong_kind(name: str, kind: str | None, wanted: str) -> NinodesError:
    """The error for a sound file in which ComfyUI does not find the kind of model that a loader wants."""
    if kind is None or kind == wanted or {kind, wanted} == {"a checkpoint", "a diffusion model"}:
        advice = "Update ComfyUI if the model is new. Otherwise check that it is whole, and not one shard of several."
        return bad_file(name, f"is not {wanted} that this ComfyUI recognises", advice)
    return bad_file(name, f"is {kind}, not {wanted}", f"Move it to the right models folder and use {LOADERS[kind]}.")
