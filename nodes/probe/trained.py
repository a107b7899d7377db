"""A small trained diffusion model as a ComfyUI MODEL: google/ddpm-cifar10-32 (Ho, Jain and Abbeel 2020, Apache-2.0).

Its latents are the pictures themselves, `[B, 3, 32, 32]` in -1 to 1, and it takes no prompt. It needs diffusers, which
is for development only.
"""

from typing import Any, cast

import comfy.latent_formats
import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy.supported_models_base
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor

REPOSITORY = "google/ddpm-cifar10-32"
FLUX_SHIFT = 3.16
_REACH = 0.98
"""The network never saw pure noise, so a flow's time 1 stands for this."""
LOG_SIGMAS = (1 / torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0) - 1).sqrt().log()


class _Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3
    spacial_downscale_ratio = 1


class Denoiser(torch.nn.Module):
    """`predict` gives the noise in a picture of unit variance at a timestep. With `flow` this gives a velocity."""

    dtype = torch.float32

    def __init__(self, predict: torch.nn.Module, flow: bool) -> None:
        super().__init__()
        self.predict, self.flow, self.calls = predict, flow, 0

    def forward(self, x: Tensor, timestep: Tensor, transformer_options: dict[str, Any], **others: Any) -> Tensor:
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)  # EasyCache is one of them
        run = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        result: Tensor = run.execute(x.clone(), timestep, transformer_options)  # and it writes into its input
        return result

    def _forward(self, x: Tensor, timestep: Tensor, transformer_options: dict[str, Any]) -> Tensor:
        self.calls += 1
        if not self.flow:
            return cast(Tensor, self.predict(x, timestep).sample)
        time, levels = (_REACH * timestep / 1000).view(-1, 1, 1, 1), LOG_SIGMAS.to(x.device)
        level = time.logit().flatten()
        above = torch.searchsorted(levels, level).clamp(1, len(levels) - 1)
        between = (level - levels[above - 1]) / (levels[above] - levels[above - 1])
        noise = self.predict(x / torch.hypot(time, 1 - time), (above - 1 + between).clamp(min=0)).sample
        return cast(Tensor, _REACH * (noise - x) / (1 - time))


def trained_model(flow: bool = True, network: torch.nn.Module | None = None) -> Any:
    """A flow with Flux's schedule at 1024 px, or a noise-predicting model. `network` stands in for the trained one."""
    if network is None:
        from diffusers import UNet2DModel

        network = UNet2DModel.from_pretrained(REPOSITORY).eval().to(memory_format=torch.channels_last)
    config = comfy.supported_models_base.BASE({"disable_unet_model_creation": True})
    config.latent_format, config.sampling_settings = _Pixels(), {"shift": FLUX_SHIFT} if flow else {}
    model = comfy.model_base.BaseModel(config, comfy.model_base.ModelType["FLOW" if flow else "EPS"])
    model.diffusion_model = Denoiser(network, flow)
    if not flow:
        model.model_sampling.set_sigmas(LOG_SIGMAS.exp())
    return comfy.model_patcher.ModelPatcher(model, management.get_torch_device(), torch.device("cpu"))
