"""The families that the engine computes, and how their weight names tell them apart."""

from collections.abc import Collection

from ..errors import UnsupportedError
from .families import hunyuan, kl, ltx, wan
from .families.record import Family

FAMILIES = [hunyuan.HUNYUAN_15, kl.KL, wan.QWEN_IMAGE_21, wan.WAN_22, wan.WAN_21, ltx.LTX_23, ltx.LTX_2]
NETWORKS = {f"{family.name} {way}": network for family in FAMILIES for way, network in family.networks.items()}


def find_network(names: Collection[str], direction: str) -> str:
    """The key in NETWORKS that these weight names suggest for "decode" or "encode"."""
    for key, network in NETWORKS.items():
        if key.endswith(direction) and network.marker in names:
            return key
    raise UnsupportedError(f"the engine has no {direction}r of this architecture")


def family_of(network: str) -> Family:
    """For a key in NETWORKS."""
    return next(family for family in FAMILIES if family.name == network.rpartition(" ")[0])
