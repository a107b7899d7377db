"""Dequantized weights that are kept from call to call: which ones, in how much memory, and which go first."""

import math
import os
import threading
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..device.rates import Rates
from ..hardware import Hardware
from ..policy import MEMORY_SHARE, parse_gigabytes, policy_for

VARIABLE = "ROCM_NINODES_KEPT_WEIGHTS_GB"
LEAST_SAVING = 0.05
"""Of a pass."""
_TRAFFIC = {"as stored": 0, "fp8": 3, "mxfp8": 3, "nvfp4": 2.5, "Q8_0": 7, "Q5_K": 23, "Q6_K": 23}
_OTHER_TRAFFIC, _LORA_TRAFFIC = 15, 25
"""The bytes that stock moves to make one weight of a format, and to merge one LoRA into it."""


class Format(NamedTuple):
    """How a layer's weight is made."""

    name: str
    """"fp8", "mxfp8", "nvfp4", or GGUF's name for a type."""
    loras: int = 0
    """Those that are merged on every call."""

    @property
    def traffic(self) -> float:
        """For each weight and call. Kept weights are all of one dtype, so this ranks the saving for each byte."""
        return _TRAFFIC.get(self.name, _OTHER_TRAFFIC) + self.loras * _LORA_TRAFFIC


AS_STORED = Format("as stored")
"""Of a weight that our kernel reads with no copy."""


class Entry(NamedTuple):
    """The operands that a layer gave to `F.linear`."""

    weight: Tensor
    bias: Tensor | None
    format: Format
    nbytes: int
    state: Hashable
    call: tuple[Any, ...]
    checksum: list[Tensor]
    """These three are all that the operands depend on: the layer's state, how it was called, and its stored bytes."""


class Payoff:
    """What keeping weights saves of a pass, by the paper clock's rates for the calls that have been seen."""

    def __init__(self, coverage: float, checked_each_pass: bool) -> None:
        """`coverage` is the share of the model's linear weights whose calls will be seen."""
        self._coverage = coverage
        self._check_traffic = int(checked_each_pass)
        self._saved = self._possible = self._whole = 0.0

    def note(self, found: Format, outputs: int, inputs: int, rows: int, tokens: int, fits: bool) -> None:
        """Add one layer's call on `rows` rows, in sequences of `tokens`. Only a weight that `fits` can be kept."""
        weights = outputs * inputs
        # A block has 24 N d^2 operations in linear layers, and 4 N^2 d in attention.
        attention = tokens / (6 * min(outputs, inputs)) / Rates.fused_attention
        product = max(2 * weights * rows * (1 / Rates.linear + attention), 2 * weights / Rates.bandwidth)
        self._whole += (product + weights * found.traffic / Rates.bandwidth) / self._coverage
        saving = weights * (found.traffic - self._check_traffic) / Rates.bandwidth
        self._possible += saving
        self._saved += saving if fits else 0

    @property
    def is_enough(self) -> bool:
        """Whether it is worth the memory."""
        return self._saved >= LEAST_SAVING * self._whole

    @property
    def could_be_enough(self) -> bool:
        """The same, if every weight were to fit."""
        return self._possible >= LEAST_SAVING * self._whole


class WeightCache:
    """Of one device, by a model's id and a layer's name. Any thread may evict."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, str], Entry] = {}
        self.latest_model = 0
        self._lock = threading.RLock()

    def held(self, model: int | None = None) -> int:
        """In bytes, for one model or for all."""
        return sum(entry.nbytes for key, entry in self.entries.copy().items() if model in (None, key[0]))

    def evict(self, wanted: float) -> int:
        """Free at least this many bytes, or all: earlier models' weights first, and then those that save the least."""
        with self._lock:
            entries, freed = self.entries.copy(), 0
            for key in sorted(entries, key=lambda key: (key[0] == self.latest_model, entries[key].format.traffic)):
                if freed >= wanted:
                    break
                freed += entries[key].nbytes
                self.entries.pop(key, None)
            return freed

    def drop(self, model: int, but: Collection[str] = ()) -> None:
        """Forget a model's weights."""
        for key in self.entries.copy():
            if key[0] == model and key[1] not in but:
                self.entries.pop(key, None)


def most_saving(layers: Mapping[str, tuple[Format, int]], room: float) -> dict[str, int]:
    """Of layers with their formats and kept sizes, those to keep in `room` bytes. Earlier ones win a tie."""
    chosen = {}
    for name, (_, size) in sorted(layers.items(), key=lambda item: -item[1][0].traffic):
        if size <= room:
            chosen[name], room = size, room - size
    return chosen


def headroom(hardware: Hardware) -> float:
    """The bytes that may be taken before the device, or the system that it shares with, is fuller than the budget."""
    pools = [(min(hardware.device_free, hardware.device_total), hardware.device_total)]
    if hardware.shares_host_memory:
        pools.append((hardware.host_available, hardware.host_total))
    return min(free - (1 - MEMORY_SHARE) * total for free, total in pools)


def spare(hardware: Hardware, held: int) -> float:
    """The bytes for a run and for kept weights together, where `held` bytes of those are in memory already."""
    without = replace(hardware, device_free=hardware.device_free + held, host_available=hardware.host_available + held)
    return min(headroom(without), policy_for(without).budget)


def cap(environ: Mapping[str, str] = os.environ) -> float:
    """The most bytes that the user allows."""
    text = environ.get(VARIABLE, "").strip()
    return parse_gigabytes(VARIABLE, text, zero=True) if text else math.inf
