"""The five gates that a measured entry passes, in order. Each raises NinodesError with what it found."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from ..accuracy import RESULT, error_of
from ..bench.results import is_hungrier
from ..capture.replay import replay
from ..commands.captures import find_captures
from ..comparison.judging import is_slower
from ..errors import NinodesError
from ..text import printable, read_bytes
from .arithmetic import can_repeat, change_since
from .entries import MEASURED, LedgerEntry, condition_text, holds, read_ledger
from .testing import FAILED, PASSED, run_tests
from .trace import Trace, read_trace


@dataclass(frozen=True)
class Proof:
    """An entry, and the folder that its paths start from."""

    entry: LedgerEntry
    root: Path
    replayed: set[Path] = field(default_factory=set)
    tested: Mapping[str, str] = field(default_factory=dict)
    """By test, how it went, if it was tried."""

    @cached_property
    def traces(self) -> tuple[Trace, Trace]:
        """The baseline and the optimized run."""
        pair = self.entry["fixture_pair"]
        return read_trace(self.root / pair["baseline_db"]), read_trace(self.root / pair["optimized_db"])

    @property
    def gain(self) -> float:
        """In the metric that the entry claims."""
        before, after = (trace.metrics()[self.entry["measured_speedup_range"]["metric"]] for trace in self.traces)
        return before / max(after, 1e-12)


def _preconditions(proof: Proof) -> None:
    baseline, optimized = proof.traces
    if not (proof.root / proof.entry["fixture_pair"]["description_md"]).is_file():
        raise NinodesError("its description is missing")
    devices = {baseline.metadata.get("device"), optimized.metadata.get("device")}
    if devices != {proof.entry["measured_speedup_range"]["device"]}:
        raise NinodesError(f"the traces were recorded on {' and '.join(map(str, devices))}, not on the claimed device")
    for precondition in proof.entry["preconditions"]:
        if not holds(precondition, baseline.metrics()):
            raise NinodesError(f"the baseline does not meet {condition_text(precondition)}")


def _physics(proof: Proof) -> None:
    for side, trace in zip(("baseline", "optimized"), proof.traces, strict=True):
        metrics, peaks = trace.metrics(), trace.metadata.get("peaks", {})
        if not trace.operations:
            raise NinodesError(f"the {side} trace has no operations to judge")
        for work in ("flops", "bytes_moved"):
            if metrics[work] > metrics["seconds"] * peaks.get(work, 0):
                rate = f"{metrics[work] / metrics['seconds']:.3g} {work} a second"
                raise NinodesError(
                    f"the {side} run would need {rate}, and the device peaks at {peaks.get(work, 0):.3g}"
                )


def _outputs(proof: Proof) -> None:
    shapes = [(trace.metadata.get("output_shape"), len(trace.output)) for trace in proof.traces]
    if shapes[0] != shapes[1]:
        raise NinodesError("the outputs have different shapes")
    expected, result = (torch.tensor(trace.output, dtype=torch.float64) for trace in proof.traces)
    if breach := RESULT["fp32"].breach(error_of(result, expected)):
        raise NinodesError(f"the outputs have {breach}")


def _current(proof: Proof) -> None:
    _outputs(proof)
    if change := change_since(proof.entry["id"], proof.traces[1]):
        again = f"python -m benchmarks.record {proof.entry['id']}"
        raise NinodesError(f"its traces are stale, because {change}. Run `{again}`")


def _gain(proof: Proof) -> None:
    claim = proof.entry["measured_speedup_range"]
    if not claim["low"] <= proof.gain <= claim["high"]:
        raise NinodesError(
            f"the gain in {claim['metric']} is {proof.gain:.2f}x, outside {claim['low']} to {claim['high']}"
        )
    seconds, memory = ([[run[index] for run in trace.runs] for trace in proof.traces] for index in (0, 1))
    before, after = (trace.metrics()["flops"] for trace in proof.traces)
    worse = {
        "seconds": is_slower(seconds[0], seconds[1]),
        "peak_bytes": is_hungrier(*memory),
        "flops": is_slower([before + 1], [after + 1]),
    }
    if regressed := [name for name, found in worse.items() if found]:
        raise NinodesError(f"{' and '.join(regressed)} got worse by over 5%")


def _exists(root: Path, test: str) -> bool:
    """Within the ledger's own folder."""
    path, _, name = test.partition("::")
    file = Path(os.path.abspath(root / path))
    if file.suffix != ".py" or not file.is_relative_to(os.path.abspath(root)) or not os.path.isfile(file):
        return False
    return bool(re.search(rf"^def {re.escape(name)}\(", read_bytes(file).decode(errors="replace"), re.MULTILINE))


def _tests(proof: Proof) -> None:
    for test in proof.entry["tests"]:
        if not _exists(proof.root, test):
            raise NinodesError(f"the test {test} does not exist")
        if proof.tested.get(test) == FAILED:
            raise NinodesError(f"the test {test} fails")
    for name in proof.entry.get("captures") or ():
        for capture in set(find_captures([proof.root / name])) - proof.replayed:
            if mismatch := replay(capture).mismatch:
                raise NinodesError(f"{capture.name} does not replay: {mismatch}")
            proof.replayed.add(capture)


GATES: dict[str, Callable[[Proof], None]] = {
    "traces and preconditions": _preconditions,
    "physically possible": _physics,
    "outputs agree, today too": _current,
    "gain and regressions": _gain,
    "tests and captures": _tests,
}


def first_failure(proof: Proof) -> str | None:
    """The first gate that an entry fails, and why."""
    for number, (name, gate) in enumerate(GATES.items(), 1):
        try:
            gate(proof)
        except NinodesError as error:
            return f"gate {number} ({name}): {error}"
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            return f"gate {number} ({name}): a field of the entry or of a trace is damaged ({error!r})"
    return None


def prove_all(ledger: Path, with_tests: bool = True) -> int:
    """Print a row for each entry. Returns 1 if any failed."""
    entries, root, failed = read_ledger(ledger), ledger.parent, False
    if (root / "nodes").is_dir() and not (root / "benchmarks").is_dir():
        raise NinodesError(
            f"The ledger's {len(entries)} entries are well formed, but an installed pack has no traces and no tests to "
            "prove them with. Run `prove` in a clone of the repository."
        )
    replayed: set[Path] = set()
    named = [test for entry in entries for test in entry["tests"] if _exists(root, test)]
    tested = run_tests(root, named) if with_tests else {}
    for entry in entries:
        proof, results = Proof(entry, root, replayed, tested), [tested.get(test) for test in entry["tests"]]
        if failure := first_failure(proof) if entry["status"] == MEASURED else FAILED in results and "a test fails":
            row, failed = f"FAILED       {entry['id']}: {failure}", True
        elif entry["status"] != MEASURED:
            row = f"schema only  {entry['id']}: {entry['status']}, so it claims no gain"
        else:
            claim = entry["measured_speedup_range"]
            row = f"proven       {entry['id']}: {proof.gain:.2f}x in {claim['metric']} on {claim['device']}"
            row += "" if can_repeat(entry["id"]) else "; its work is not known here, so it was not run again"
        if with_tests and not failure:
            untried = next((result for result in results if result != PASSED), None)
            row += f"; {results.count(PASSED)} of {len(results)} tests ran and passed"
            if untried:
                row += f" ({untried})"
        print(printable(row), flush=True)
    return int(failed)
