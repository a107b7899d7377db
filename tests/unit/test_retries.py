"""The one form of trying again."""

import weakref

import pytest
import torch

from rocm_ninodes.device.retries import Retry, is_non_finite, is_over_budget, with_retries
from rocm_ninodes.errors import BudgetError, NonFiniteError


def failing(*errors):
    """Work that raises these in turn, and then returns its settings."""
    left = list(errors)

    def work(settings):
        if left:
            raise left.pop(0)
        return settings

    return work


def noting(name):
    return lambda settings, message: [*settings, (name, message)]


RETRIES = [
    Retry(is_non_finite, noting("finer")),
    Retry(is_non_finite, noting("finest")),
    Retry(is_over_budget, noting("leaner"), repeats=True),
]


def test_each_error_takes_the_first_retry_left_that_answers_it():
    work = failing(BudgetError("a"), NonFiniteError("b"), BudgetError("c"), NonFiniteError("d"))
    assert with_retries(work, [], RETRIES) == [("leaner", "a"), ("finer", "b"), ("leaner", "c"), ("finest", "d")]


@pytest.mark.parametrize("errors", [[ValueError("last")], [*map(NonFiniteError, ("a", "b", "last"))]])
def test_an_error_that_no_retry_is_left_for_passes(errors):
    with pytest.raises(type(errors[-1]), match="last"):
        with_retries(failing(*errors), [], RETRIES)


def test_a_failed_attempts_tensors_are_gone_before_the_next_is_prepared():
    made = []

    def work(is_gone):
        if made:
            return is_gone
        tensor = torch.zeros(1)
        made.append(weakref.ref(tensor))
        raise BudgetError

    assert with_retries(work, None, [Retry(is_over_budget, lambda *_: made[0]() is None)])
