"""The self-test's timed checks at their real sizes. The device's clock is the paper one, so this guards counts."""

from dataclasses import asdict

import counted_selftest
import pytest

from rocm_ninodes.device.rates import Rates
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.selftest import races, session
from rocm_ninodes.selftest.markdown import as_markdown
from rocm_ninodes.selftest.rates import kernel_times, read_rates

pytestmark = pytest.mark.gpu


def test_every_shipped_variant_is_timed_and_a_chip_as_on_paper_gives_the_papers_rates(tmp_path):
    layers = {"Flux linear 3072x9216", "WAN 14B linear 5120x5120"}
    timed = {check.name for check in races.checks() if "linear" not in check.name} | layers
    timed -= {"attention at 4,096 tokens", "attention at 16,000 tokens"}
    checks, seconds = counted_selftest.full_size(timed.__contains__)
    assert {check["status"] for check in checks.values()} == {"passed"}
    checks |= {
        key: {"status": "failed", "reason": "not run"}
        for key in [f"decode {way}" for way in ("fp32", "mixed", "bf16", "plain bf16")]
    }
    report = session.report_of(checks, "auto", seconds)
    assert kernel_times(report).keys() == VARIANTS.keys()
    for name in timed - layers:
        measured, on_paper = (
            next(iter(checks[name][field].values())) for field in ("milliseconds", "paper milliseconds")
        )
        assert measured == pytest.approx(on_paper, rel=0.02), name
    assert read_rates(session.save(report, tmp_path)) == pytest.approx(asdict(Rates()), rel=0.01)
    assert all(name in as_markdown(report) for name in timed)
    assert len(as_markdown(report)) < 10_000
