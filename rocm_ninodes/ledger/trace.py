"""A trace as an SQLite file. docs/ledger.md gives the tables."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..errors import NinodesError

FORMAT = 2
"""The tables are those of format 1, which could lack operations."""
MAX_BYTES = 1_000_000
_TABLES = """
CREATE TABLE rocpd_metadata (id INTEGER PRIMARY KEY, tag TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE rocpd_string (id INTEGER PRIMARY KEY, string TEXT NOT NULL);
CREATE TABLE rocpd_op (
    id INTEGER PRIMARY KEY, sequenceId INTEGER NOT NULL, start INTEGER NOT NULL, "end" INTEGER NOT NULL,
    description_id INTEGER NOT NULL REFERENCES rocpd_string, opType_id INTEGER NOT NULL REFERENCES rocpd_string);
CREATE TABLE ninodes_op_cost (
    op_id INTEGER PRIMARY KEY REFERENCES rocpd_op, flops INTEGER NOT NULL, bytes INTEGER NOT NULL);
CREATE TABLE ninodes_run (id INTEGER PRIMARY KEY, seconds REAL NOT NULL, peak_bytes INTEGER NOT NULL);
CREATE TABLE ninodes_output (id INTEGER PRIMARY KEY, value REAL NOT NULL);
"""
_OPERATIONS = """
SELECT name.string, op.start, op."end", cost.flops, cost.bytes FROM rocpd_op op
JOIN rocpd_string name ON name.id = op.description_id JOIN ninodes_op_cost cost ON cost.op_id = op.id ORDER BY op.id
"""


class TracedCall(NamedTuple):
    """Times are nanoseconds from the start of the traced run."""

    name: str
    start: int
    end: int
    flops: int
    bytes: int


@dataclass(frozen=True)
class Trace:
    """One side of a comparison."""

    metadata: dict[str, Any]
    """The device, its measured peaks, the output's shape, and under "metrics" those that no operation shows."""
    operations: Sequence[TracedCall]
    runs: Sequence[tuple[float, int]]
    """Seconds and peak bytes of runs without the tracer."""
    output: Sequence[float]
    """Evenly spaced values of the result."""

    def metrics(self) -> dict[str, float]:
        """By their names in the catalog."""
        busy = sum(operation.end - operation.start for operation in self.operations)
        convolving = sum(operation.end - operation.start for operation in self.operations if "conv" in operation.name)
        return {
            **self.metadata["metrics"],
            "seconds": median(seconds for seconds, _ in self.runs),
            "peak_bytes": median(peak for _, peak in self.runs),
            "flops": sum(operation.flops for operation in self.operations),
            "bytes_moved": sum(operation.bytes for operation in self.operations),
            "operations": len(self.operations),
            "convolution_share": convolving / max(busy, 1),
        }


def write_trace(path: Path, trace: Trace) -> None:
    """Replace a file with this trace."""
    path.unlink(missing_ok=True)
    strings = {
        name: key
        for key, name in enumerate(dict.fromkeys(["torch", *(operation.name for operation in trace.operations)]))
    }
    numbered = list(enumerate(trace.operations))
    rows: dict[str, list[tuple[Any, ...]]] = {
        "rocpd_metadata": [
            (None, tag, json.dumps(value)) for tag, value in {"format": FORMAT, **trace.metadata}.items()
        ],
        "rocpd_string": [(key, name) for name, key in strings.items()],
        "rocpd_op": [(key, key, row.start, row.end, strings[row.name], 0) for key, row in numbered],
        "ninodes_op_cost": [(key, row.flops, row.bytes) for key, row in numbered],
        "ninodes_run": [(None, *run) for run in trace.runs],
        "ninodes_output": [(None, value) for value in trace.output],
    }
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_TABLES)
        for name, values in rows.items():
            if values:
                database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(values[0]))})", values)


def read_trace(path: Path) -> Trace:
    """Raises NinodesError for a file that is no sound trace."""
    try:
        if path.stat().st_size >= MAX_BYTES:
            raise NinodesError(f"{path.name} is not under 1 MB")
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            metadata = {
                tag: json.loads(value) for tag, value in database.execute("SELECT tag, value FROM rocpd_metadata")
            }
            if (version := metadata.pop("format")) > FORMAT:
                raise NinodesError(f"{path.name} has a newer format than this release reads")
            trace = Trace(
                metadata,
                [TracedCall(*row) for row in database.execute(_OPERATIONS)],
                database.execute("SELECT seconds, peak_bytes FROM ninodes_run ORDER BY id").fetchall(),
                [value for (value,) in database.execute("SELECT value FROM ninodes_output ORDER BY id")],
            )
        if len(trace.runs) < 3 or not trace.output or trace.metrics()["seconds"] <= 0:
            raise NinodesError(f"{path.name} lacks an output or three runs")
        if version > 1 and not trace.operations:
            raise NinodesError(f"{path.name} has no operations")
    except (OSError, sqlite3.Error, KeyError, TypeError, ValueError) as error:
        raise NinodesError(f"{path.name} does not load: {error}") from error
    return trace
