"""Small VAEs computed the obvious way, whole and channels first. Weights are drawn as a layer first asks for them."""

import math
import zlib

import torch
from torch.nn import functional as F

from rocm_ninodes.hardware import Hardware, describe
from rocm_ninodes.kernels.launch import Kernels, kernels_for
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.policy import policy_for
from rocm_ninodes.vae.engine import run_plan
from rocm_ninodes.vae.plan import Job, make_plan, weight_shapes

CPU = torch.device("cpu")
GB = 1 << 30
EAGER = {each: lambda grid, *arguments, each=each: each.reference(*arguments) for each in VARIANTS.values()}


def kernels_on(device, dtype, mixed=False):
    """The real ones on a GPU, and their references on a CPU."""
    if device.type == "cpu":
        return Kernels(dict(EAGER), "references")
    kernels = kernels_for(describe(device), device, dtype, mixed=mixed)
    assert kernels, "the log says why there are no kernels"
    return kernels


def hardware(arch="AVX2", kind="cpu", shared=True, device=(64, 64), host=(64, 64)):
    return Hardware(kind, "test device", arch, shared, *(int(size * GB) for size in (*device, *host)))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def job_for(network, weights, shape, dtype=torch.float32, kind="cpu", mixed=False):
    return Job(network, weight_shapes(weights), tuple(shape), dtype, torch.float32, kind, mixed)


def run_engine(network, weights, clip, tile=0, dtype=torch.float32, device=CPU, mixed=False, **options):
    plan = make_plan(job_for(network, weights, clip.shape, dtype, device.type, mixed), policy_for(hardware(), {}), tile)
    return run_plan(plan, weights, clip, device, **options)


class Plain:
    def __init__(self):
        self.weights = {}

    def weight(self, name, *shape, mean=0.0, deviation=0.02):
        if name not in self.weights:
            self.weights[name] = mean + deviation * noise(*shape, seed=zlib.crc32(name.encode()))
        return self.weights[name]

    def conv(self, name, x, outputs, *size, padding=None, stride=1):
        shape = (outputs, x.shape[1], *size)
        weight = self.weight(f"{name}.weight", *shape, deviation=math.prod(shape[1:]) ** -0.5)
        if padding is None:  # centred in space, causal in time
            padding = [size[-1] // 2] * 4 + [size[0] - 1, 0] * (len(size) == 3)
        convolve = F.conv3d if len(size) == 3 else F.conv2d
        return convolve(F.pad(x, padding), weight, self.weight(f"{name}.bias", outputs), stride)

    @staticmethod
    def attend(q, k, v):
        scores = torch.einsum("bcn,bcm->bnm", q.flatten(2), k.flatten(2)) / math.sqrt(q.shape[1])
        return torch.einsum("bnm,bcm->bcn", scores.softmax(2), v.flatten(2)).view(q.shape)


class PlainKL(Plain):
    """Two levels, of 32 and 64 channels. Clips are [B, 1, H, W, C]."""

    def decode(self, clip):
        x = self.conv("post_quant_conv", clip[:, 0].movedim(3, 1), clip.shape[4], 1, 1)
        x = self.middle("decoder.mid", self.conv("decoder.conv_in", x, 64, 3, 3))
        x = F.interpolate(self.block("decoder.up.1.block.0", x, 64), scale_factor=2)
        x = self.block("decoder.up.0.block.0", self.conv("decoder.up.1.upsample.conv", x, 64, 3, 3), 32)
        return self.conv("decoder.conv_out", F.silu(self.norm("decoder.norm_out", x)), 3, 3, 3).movedim(1, 3)[:, None]

    def encode(self, clip):
        x = self.block("encoder.down.0.block.0", self.conv("encoder.conv_in", clip[:, 0].movedim(3, 1), 32, 3, 3), 32)
        x = self.conv("encoder.down.0.downsample.conv", x, 32, 3, 3, padding=[0, 1, 0, 1], stride=2)
        x = self.middle("encoder.mid", self.block("encoder.down.1.block.0", x, 64))
        x = self.conv("encoder.conv_out", F.silu(self.norm("encoder.norm_out", x)), 8, 3, 3)
        return self.conv("quant_conv", x, 8, 1, 1)[:, :4].movedim(1, 3)[:, None]

    def norm(self, name, x):
        gain, bias = self.weight(f"{name}.weight", x.shape[1], mean=1), self.weight(f"{name}.bias", x.shape[1])
        return F.group_norm(x, 32, gain, bias, 1e-6)

    def block(self, name, x, width):
        h = self.conv(f"{name}.conv1", F.silu(self.norm(f"{name}.norm1", x)), width, 3, 3)
        h = self.conv(f"{name}.conv2", F.silu(self.norm(f"{name}.norm2", h)), width, 3, 3)
        return h + (x if x.shape[1] == width else self.conv(f"{name}.nin_shortcut", x, width, 1, 1))

    def middle(self, name, x):
        x = self.block(f"{name}.block_1", x, 64)
        h = self.norm(f"{name}.attn_1.norm", x)
        h = self.attend(*(self.conv(f"{name}.attn_1.{part}", h, 64, 1, 1) for part in "qkv"))
        return self.block(f"{name}.block_2", x + self.conv(f"{name}.attn_1.proj_out", h, 64, 1, 1), 64)


class PlainWan(Plain):
    """WAN 2.1's decoder with three levels of one block each. It sees the whole clip, and carries nothing."""

    def decode(self, clip):
        x = self.conv("conv2", clip.movedim(4, 1), clip.shape[4], 1, 1, 1)
        x = self.block("decoder.middle.0", self.conv("decoder.conv1", x, 64, 3, 3, 3), 64)
        x = self.block("decoder.middle.2", x + self.by_frame(self.attention, x), 64)
        for index in (0, 2):
            x = self.upsample(f"decoder.upsamples.{index + 1}", self.block(f"decoder.upsamples.{index}", x, 64))
        x = self.block("decoder.upsamples.4", x, 32)
        return self.conv("decoder.head.2", F.silu(self.norm("decoder.head.0", x)), 3, 3, 3, 3).movedim(1, 4)

    def norm(self, name, x):
        gamma = self.weight(f"{name}.gamma", x.shape[1], *[1] * (x.ndim - 2), mean=1)
        return x * x.square().mean(1, keepdim=True).rsqrt() * gamma

    def block(self, name, x, width):
        h = self.conv(f"{name}.residual.2", F.silu(self.norm(f"{name}.residual.0", x)), width, 3, 3, 3)
        h = self.conv(f"{name}.residual.6", F.silu(self.norm(f"{name}.residual.3", h)), width, 3, 3, 3)
        return h + (x if x.shape[1] == width else self.conv(f"{name}.shortcut", x, width, 1, 1, 1))

    def attention(self, x):
        qkv = self.conv("decoder.middle.1.to_qkv", self.norm("decoder.middle.1.norm", x), 192, 1, 1)
        return self.conv("decoder.middle.1.proj", self.attend(*qkv.chunk(3, 1)), 64, 1, 1)

    def upsample(self, name, x):
        later = self.conv(f"{name}.time_conv", torch.cat([x[:, :, 1:], x[:, :, :1]], 2), 128, 3, 1, 1)[:, :, :-1]
        x = torch.cat([x[:, :, :1], torch.stack(later.chunk(2, 1), 3).flatten(2, 3)], 2)
        return self.by_frame(lambda y: self.conv(f"{name}.resample.1", F.interpolate(y, scale_factor=2), 32, 3, 3), x)

    @staticmethod
    def by_frame(function, x):
        return function(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)
