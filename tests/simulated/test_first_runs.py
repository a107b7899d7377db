"""On the paper clock, a first run costs at most a tenth more than stock's, or one second."""

import first_runs
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.no_cover]


@pytest.mark.parametrize(
    ("name", "frames", "edges"),
    [("seeded_flux_vae.safetensors", 0, (160, 1024)), ("seeded_wan_vae.safetensors", 2, (256,))],
    ids=["picture", "clip"],
)
def test_a_first_decode_is_within_its_budget(name, frames, edges):
    for stock, first, second in first_runs.decodes(name, frames, edges).values():
        assert first_runs.is_within_budget(stock, first)
        assert second < first
