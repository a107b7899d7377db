"""Small fixed matrices on a device. Uploading one waits for the device, so each is uploaded once: 20 KB in all."""

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def on_device(device: torch.device, make: Callable[..., np.ndarray], *arguments: Hashable) -> Tensor:
    """`make(*arguments)` in fp32. Nothing may write to it."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.ascontiguousarray(make(*arguments), np.float32)).to(device)
