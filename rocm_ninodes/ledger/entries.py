"""Reading the ledger and checking its schema."""

import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import NinodesError
from ..layout import PACK
from ..text import printable, read_bytes

MAX_BYTES = 1 << 20
LedgerEntry = dict[str, Any]
MEASURED = "measured"
_OPS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}


def read_ledger(path: Path) -> list[LedgerEntry]:
    """The entries. Raises NinodesError, with every problem, if the schema is broken."""
    from .schema import problems  # it needs pydantic, which `doctor` does without

    try:
        ledger = yaml.safe_load(read_bytes(path, MAX_BYTES, "a ledger"))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise NinodesError(f"{path.name} is not YAML: {error}") from None
    if found := problems(ledger):
        raise NinodesError("\n  ".join([f"{path.name} breaks its schema:", *map(printable, found[:50])]))
    return list(ledger["optimizations"])


def own_entries() -> list[LedgerEntry]:
    """Those of the ledger that comes with the pack."""
    return list(yaml.safe_load((PACK / "proven_optimizations.yaml").read_bytes())["optimizations"])


def holds(precondition: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    """Whether a precondition is met. One whose metric is not known is not."""
    name = precondition["metric"]
    return name in metrics and bool(_OPS[precondition["op"]](metrics[name], precondition["threshold"]))


def condition_text(precondition: Mapping[str, Any]) -> str:
    """A precondition as a formula."""
    return f"{precondition['metric']} {precondition['op']} {precondition['threshold']:g}"
