"""What a warm decode costs on gfx1151. The times are the paper clock's, so these tests guard counts."""

from functools import cache

import pytest
import simulated_gpu
from comfy_host import call, latent, pack
from counted_decodes import DECODES, check_counts, figures, warm_decode

pytestmark = pytest.mark.gpu

FLUX, WAN = DECODES


@cache
def planned(decode, precision, kernels):
    exact, plans = pack("nodes.vae.exact"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "make_plan", lambda *job, make=exact.make_plan: plans.append(make(*job)) or plans[-1])
        return warm_decode(decode, precision, kernels), plans[-1]


@pytest.mark.parametrize(
    ("decode", "limits"), [(FLUX, {"auto": 0.9, "mixed": 0.6}), (WAN, {"auto": 0.6, "mixed": 0.46})]
)
def test_paper_time_operators_and_waits(decode, limits):
    stock = figures(warm_decode(decode))
    for precision, limit in limits.items():
        ours = figures(planned(decode, precision, "auto")[0])
        assert ours.seconds <= limit * stock.seconds
        check_counts(f"{decode}, {precision}", ours)
        assert ours.waits <= 4 + ours.seconds // 0.5
        assert decode == WAN or ours.operators <= 600


def test_weights_from_stocks_loader_stay_within_the_operators():
    assert figures(warm_decode(FLUX, "auto", loader="VAELoader")).operators <= 700


@pytest.mark.parametrize("shape", [(1, 16, 31, 16, 16), (12, 16, 1, 16, 16), (1, 16, 9, 90, 160)])
def test_waits_do_not_grow_with_frames_or_batch_but_come_every_half_second(wan_vae, shape):
    call("NinodesVAEDecode", samples=latent(1, 16, 1, 1, 1), vae=wan_vae)
    for _ in range(2):
        with simulated_gpu.switched(shapes_only=True), simulated_gpu.counted() as count:
            call("NinodesVAEDecode", samples=latent(*shape), vae=wan_vae)
    assert count.waits.total() <= 12 + count.seconds // 0.5
    assert count.waits.total() >= 2 + count.seconds // 1


@pytest.mark.parametrize(
    ("decode", "precision", "kernels"),
    [
        (FLUX, "auto", "auto"),
        (FLUX, "mixed", "off"),
        (FLUX, "bf16", "auto"),
        (WAN, "auto", "off"),
        (WAN, "mixed", "auto"),
    ],
)
def test_the_plan_covers_all_that_a_run_allocates(decode, precision, kernels):
    count, plan = planned(decode, precision, kernels)
    assert 0.3 < count.peak_bytes / plan.scratch_bytes <= 1
