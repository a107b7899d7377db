"""The simulation itself: it must fail where a GPU would."""

import pytest
import simulated_gpu
import torch
from simulated_gpu import GPU, counted

pytestmark = pytest.mark.gpu


def test_it_refuses_mixed_devices_and_cpu_operators():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=GPU) + torch.ones(2)
    with pytest.raises(RuntimeError, match="mkldnn"):
        torch.ops.mkldnn._linear_pointwise(*torch.ones(2, 2, 2, device=GPU), None, "none", [], "")
    assert torch.empty(3, device=GPU).isnan().all()


@pytest.mark.parametrize("shapes_only", [False, True])
def test_it_counts_waits_and_paper_time(shapes_only):
    with simulated_gpu.switched(shapes_only=shapes_only), counted() as count:
        a = torch.ones(1000, 1000).to(GPU)
        (a @ a).cpu(), a.add_(1), a[0, 0].item()
    assert count.waits == {"upload": 1, "download": 1, "item": 1}
    assert count.seconds == pytest.approx(2e9 / 3e12 + 8e6 / 212e9 + 20e-6)
