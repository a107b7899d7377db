"""How much more memory than ComfyUI's estimate a sampling run reserves."""

from ..policy import Policy
from ..records.journal import decision


@decision("headroom")
def batch_factor(
    policy: Policy, full: tuple[float, float], least: tuple[float, float], spare: float, scratch: float = 0
) -> float:
    """The factor on the batch size that raises ComfyUI's estimate by the policy's margin, and by our `scratch`.

    `full` (all conditions batched) and `least` (one at a time) are its estimates for the batch and for twice the
    batch. They are linear in the batch, plus a constant for reference images. ComfyUI moves weights off the device
    when `least` exceeds `spare`, so the factor stops short of that.
    """
    full_slope, least_slope = full[1] - full[0], least[1] - least[0]
    if full_slope <= 0 or least_slope <= 0:
        return 1.0
    wanted = ((policy.attention_margin - 1) * full[0] + scratch) / full_slope
    return 1 + max(0.0, min(wanted, (spare - least[0]) / least_slope))
