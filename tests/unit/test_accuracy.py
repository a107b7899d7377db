import pytest
import torch

from rocm_ninodes.accuracy import RESULT, breach_by_fp64


@pytest.mark.parametrize(
    ("ours", "plain", "is_right"),
    [(5e-5, 0, True), (3e-4, 2e-3, True), (3e-3, 2e-3, False), (3e-4, 0, False), (3e-4, torch.nan, False)],
)
def test_beyond_the_bound_a_result_must_be_nearer_to_fp64_than_plain_fp32_is(ours, plain, is_right):
    truth = torch.linspace(0, 1, 9, dtype=torch.float64)
    assert (breach_by_fp64(truth + ours, truth - plain, truth, RESULT["fp32"]) is None) == is_right
