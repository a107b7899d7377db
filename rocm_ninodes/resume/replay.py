"""A sampler is a function of its noise and of the model's answers. So it resumes by running again on stored ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ..accuracy import is_close
from .answers import digest, packed, unpacked

Answer = list[Tensor]
"""One prediction for each condition, in the latent's shape."""


class Answers(Protocol):
    """Those of one sampler, as bytes."""

    def read(self, question: str) -> bytes:
        """It is empty if there is none."""

    def write(self, question: str, data: bytes) -> None:
        """Store one."""

    def clear(self) -> None:
        """Delete them all."""


class Replay:
    """One attempt at one sampler. Each model runs for its first stored answer, and must give it again."""

    def __init__(self, answers: Answers, tolerant: Callable[[], AbstractContextManager[object]]) -> None:
        """`tolerant` swallows the errors of a block. The model never runs in one."""
        self._answers = answers
        self._tolerant = tolerant
        self._calls = 0
        self._checked: list[object] = []
        self.restored = 0
        """The calls that stored answers have served, the checked one included."""
        self.is_over = False
        """Whether the stored answers have run out."""
        self.has_differed = False
        """Whether the model has failed the check."""

    def answer(self, ask: Callable[[], Answer], model: object, x: Tensor, *given: object) -> Answer:
        """What `ask` gets from a model, or has got, for the latent `x` and whatever else it is `given`."""
        self._calls += 1
        question = ""
        stored = None
        with self._tolerant():
            question = f"{self._calls}-{digest(x, *given)}"
            stored = None if self.is_over else unpacked(self._answers.read(question), x)
        if stored is not None and model in self._checked:
            self.restored += 1
            return stored
        answer = ask()
        with self._tolerant():
            if stored is not None:
                if _agree(answer, stored):
                    self._checked.append(model)
                    self.restored += 1
                    return stored  # the later questions follow from its very bits
                self.has_differed = True
                self._answers.clear()
            if question and (data := packed(answer)):
                self._answers.write(question, data)
        self.is_over = True
        return answer


def _agree(answer: Answer, stored: Answer) -> bool:
    """By fp32's rounding in any precision, because a weak LoRA changes less than 16-bit rounding does."""
    pairs = zip(answer, stored, strict=False)
    return len(answer) == len(stored) and all(is_close(new, old, torch.float32) for new, old in pairs)
