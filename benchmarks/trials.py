"""Contenders that share a process, and go on when one of them fails."""

import json
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

import graphsplit
from benchmarks.cases import Target

Rows = dict[str, dict[str, Any]]
"""The figures, warnings and failure of each contender, by its name."""

DRY_OPTIONS: dict[str, Any] = {"simulate": True, "compiler": "eager"}
"""A dry run takes the same steps on the CPU, with simulated graphs and without Inductor."""


class Trial:
    """The row of one contender. Whatever goes wrong is noted in it."""

    def __init__(self) -> None:
        self.row: dict[str, Any] = {"warnings": []}

    @property
    def has_failed(self) -> bool:
        return "failure" in self.row

    @contextmanager
    def noting_trouble(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", graphsplit.GraphsplitWarning)
            try:
                yield
            except Exception as error:
                self.fail(error)
        ours = [str(w.message) for w in caught if w.category is graphsplit.GraphsplitWarning]
        self.row["warnings"] = [*dict.fromkeys(self.row["warnings"] + ours)]

    def fail(self, error: BaseException) -> None:
        traceback.print_exception(error)
        self.row["failure"] = f"{type(error).__name__}: {error}"


def failed(error: BaseException) -> Rows:
    """Return the rows of a job whose model could not be built, or whose process died."""
    trial = Trial()
    trial.fail(error)
    return {"all": trial.row}


def show_progress(name: str, row: dict[str, Any]) -> None:
    """Print the figures so far, so that a run that is cut short still leaves them."""
    print(f"{name}: {json.dumps(row)}", file=sys.stderr, flush=True)


def notes(job: str, rows: Rows) -> Iterator[Text]:
    for name, row in rows.items():
        for note in filter(None, [*row["warnings"], row.get("failure")]):
            yield Text(f"{job}, {name}: {note}\n")


def tables(results: dict[str, Rows]) -> Iterator[RenderableType]:
    """Yield a table for each job, with a column for each number, and then its notes."""
    for job, rows in results.items():
        items = [item for row in rows.values() for item in row.items()]
        columns = [*dict.fromkeys(key for key, value in items if isinstance(value, int | float))]
        table = Table(job, *columns)
        for name, row in rows.items():
            table.add_row(name, *(f"{row[c]:.3g}" if c in row else "" for c in columns))
        yield table
        yield from notes(job, rows)


def finished(job: str, rows: Rows) -> Target:
    share = sum("failure" not in row for row in rows.values()) / len(rows)
    return f"{job}: cases that ran and match eager, over all", share, "at least", 1


def speed_over(job: str, rows: Rows, ours: str, peer: str, bound: float) -> Iterator[Target]:
    """Yield the target for the speed of `ours` over that of `peer`, if both were timed."""
    if all("ms" in rows.get(name, {}) for name in (ours, peer)):
        speed = rows[peer]["ms"] / rows[ours]["ms"]
        yield f"{job}, {ours}: speed over {peer}", speed, "at least", bound
