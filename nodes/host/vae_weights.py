"""A host VAE's weights as the engine wants them: by name, patched, and on the device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.vae.networks import NETWORKS
from .checks import inside


def stored_precision(vae: Any) -> str:
    """What a VAE's loader has rounded its weights to."""
    return dtype_name(getattr(vae, "vae_dtype", torch.float32))


def stocks_dtype(vae: Any) -> torch.dtype:
    """What ComfyUI alone would compute in."""
    dtype: torch.dtype = getattr(vae, "ninodes_host_dtype", None) or getattr(vae, "vae_dtype", torch.float32)
    return dtype


class BorrowedWeights(Mapping[str, Tensor]):
    """Borrows one layer at a time, because `.weight` may be unpatched, offloaded or mapped from a file."""

    def __init__(self, vae: Any, network: str, dtype: torch.dtype) -> None:
        self._model, self._device, self._dtype = vae.first_stage_model, vae.device, dtype
        stored = self._model.state_dict()
        self.shapes = tuple((name, tuple(stored[name].shape)) for name in sorted(NETWORKS[network].select(stored)))
        self._names = dict(self.shapes)
        self._layer: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        path, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(path)
        if not hasattr(module, "comfy_cast_weights"):
            weight: Tensor = getattr(module, attribute).detach()
            return weight
        if name not in self._layer:
            self._layer = self._borrow(path, module)
        return self._layer[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _borrow(self, path: str, module: Any) -> dict[str, Tensor]:
        weight, bias, stream = inside("comfy.ops").cast_bias_weight(
            module, dtype=self._dtype, device=self._device, bias_dtype=self._dtype, offloadable=True
        )
        try:
            # A weight that was brought to the device may lie in a buffer that ComfyUI reuses once it is given back.
            return {
                f"{path}.{part}": (cast if getattr(module, part).device == cast.device else cast.clone()).detach()
                for part, cast in (("weight", weight), ("bias", bias))
                if cast is not None
            }
        finally:
            inside("comfy.ops").uncast_bias_weight(module, weight, bias, stream)
