"""The engine against the host's own code on a tiny input, before it is trusted with a structure."""

from collections.abc import Hashable
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.accuracy import STRUCTURE, error_of
from ...rocm_ninodes.device.flags import strict_math
from ...rocm_ninodes.device.tuning_time import as_tuning
from ...rocm_ninodes.errors import NinodesError, NonFiniteError, UnsupportedError, is_out_of_memory
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.vae.engine import run_plan
from ...rocm_ninodes.vae.networks import family_of
from ...rocm_ninodes.vae.plan import Job, best_plan
from ..host.vae_structure import fingerprint
from ..host.vae_weights import BorrowedWeights
from ..run.running import Run
from .clips import from_clip, to_clip
from .stock import REFUSAL

_PROBE_EDGES = (3, 4)
"""In latent pixels. Unequal, so that swapped axes show."""
_verdicts: dict[Hashable, str | None] = {}
"""By structure: why the engine must not run it, or None."""


def verify(run: Run, vae: Any, network: str) -> None:
    """Compare with the host on a tiny input, once for each structure."""
    key = (network, vae.device, fingerprint(vae, network))
    if key not in _verdicts:
        try:
            with as_tuning():
                _verdicts[key] = _difference(run, vae, network)
        except NonFiniteError:
            return  # says nothing about the structure; the real run reports it
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise NinodesError(f"The device has no memory left, even for a tiny trial. {REFUSAL}") from None
            _verdicts[key] = f"a trial on {vae.device} failed: {error}"
    if _verdicts[key] is not None:
        raise UnsupportedError(_verdicts[key])


def _difference(run: Run, vae: Any, network: str) -> str | None:
    decoding, scales = network.endswith("decode"), family_of(network).scales(vae.first_stage_model.state_dict())
    shape: tuple[int, ...] = (1, 2 if scales.frames else 1, *_PROBE_EDGES, vae.latent_channels)
    if not decoding:
        shape = (1, 1 + scales.frames, *(edge * scales.pixels for edge in _PROBE_EDGES), vae.output_channels)
    clip = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(vae.vae_dtype)

    weights = BorrowedWeights(vae, network, torch.float32)
    plan = best_plan(Job(network, weights.shapes, shape, torch.float32, torch.float32, vae.device.type), run.policy)
    ours = run_plan(
        plan, weights, clip, vae.device, on_progress=lambda _: management.throw_exception_if_processing_interrupted()
    )
    if unread := sorted(set(weights) - ours.names_read):
        return f"it has a weight that the engine does not use, {unread[0]}"

    model = vae.first_stage_model
    with torch.no_grad(), strict_math():
        theirs = (model.decode if decoding else model.encode)(from_clip(vae, clip).contiguous().to(vae.device))
    theirs = to_clip(theirs).float().cpu()
    if theirs.shape != ours.output.shape:
        return f"its result on a tiny input has shape {list(theirs.shape)}, not {list(ours.output.shape)}"
    if not is_finite(theirs):
        return None  # the host overflows in its own dtype, and the structure is known
    error = error_of(ours.output, theirs, 0)
    if STRUCTURE.get(vae.vae_dtype, STRUCTURE[torch.float32]).breach(error):
        return f"its result on a tiny input differs from the engine's by {error.largest:.2g} of its largest value"
    if not _only_scales(vae, clip, theirs, decoding):
        return "this ComfyUI does more to its result than to scale it, which the engine would leave out"
    return None


def _only_scales(vae: Any, clip: Tensor, raw: Tensor, decoding: bool) -> bool:
    """Whether the VAE's own method adds to its network's `raw` result only what we add: the scaling of pixels."""
    with torch.no_grad(), strict_math():
        if decoding:
            whole = vae.decode(from_clip(vae, clip))
            expected = vae.process_output(from_clip(vae, raw)).movedim(1, -1)
        else:
            whole = vae.encode((clip[0].float() + 1) / 2)
            reformat = getattr(vae, "format_encoded", None)
            expected = reformat(from_clip(vae, raw)) if reformat else from_clip(vae, raw)
    bound = STRUCTURE.get(vae.vae_dtype, STRUCTURE[torch.float32])
    return bool(whole.shape == expected.shape) and not bound.breach(error_of(whole.cpu(), expected, 0))
