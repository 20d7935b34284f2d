"""Where a model was cut and what was fused, as data and as tables."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit.errors import counted
from graphsplit.events import Event, StepsFound
from graphsplit.fusion.rewrite import Fusion, FusionNotes, NearMiss


@dataclass(frozen=True)
class SplitPoint:
    """One call of a split point."""

    op: str
    source: str | None
    """The line that calls it, as "path:line"."""
    is_cut: bool = True
    """Whether the model is cut here. For a full graph, the op may be compiled into a piece."""


@dataclass(frozen=True)
class PieceInfo:
    """One piece: a run of ops between split points."""

    code_id: int
    """Pieces with the same number share their compiled code, or without a compiler, their ops."""
    op_count: int
    source: str | None


@dataclass(frozen=True)
class Uncaptured:
    """Code that runs outside graphs although it is no split point."""

    cause: str
    source: str | None


ReportRow = SplitPoint | PieceInfo | Uncaptured


class Report:
    """What `graphsplit.explain` found. `print(report)` shows it as tables."""

    def __init__(
        self, rows: Sequence[ReportRow], notes: Sequence[FusionNotes], graph_breaks: int
    ) -> None:
        self._rows = rows
        self.split_points = [row for row in self._rows if isinstance(row, SplitPoint)]
        self.pieces = [row for row in self._rows if isinstance(row, PieceInfo)]
        self.uncaptured = [row for row in self._rows if isinstance(row, Uncaptured)]
        self.distinct_pieces = len({piece.code_id for piece in self.pieces})
        self.fusions = [fusion for each in notes for fusion in each.fusions]
        self.near_misses = [miss for each in notes for miss in each.near_misses]
        self.graph_breaks = graph_breaks

    def __rich__(self) -> RenderableType:
        notes: list[Fusion | NearMiss] = [*self.fusions, *self.near_misses]
        tables = [_table("step", self._rows), *([_table("pass", notes)] if notes else [])]
        return Group(*tables, Text(self._summary()))

    def __str__(self) -> str:
        console = Console(force_jupyter=False, color_system=None, width=100)
        with console.capture() as captured:
            console.print(self)
        return captured.get().rstrip()

    def __repr__(self) -> str:
        return f"<Report: {self._summary()}>"

    def _summary(self) -> str:
        points, pieces = len(self.split_points), len(self.pieces)
        summary = (
            f"{counted(points, 'split point')}, {counted(pieces, 'piece')} "
            f"({self.distinct_pieces} distinct), {counted(self.graph_breaks, 'graph break')}"
        )
        if self.fusions or self.near_misses:
            summary += f", {counted(len(self.fusions), 'fusion')}"
            summary += f", {counted(len(self.near_misses), 'near miss', 'es')}"
        return summary


def report_of(events: Iterable[Event]) -> Report:
    """Make the report of one call. It has a `StepsFound` for each time that a graph ran."""
    graphs = [event for event in events if isinstance(event, StepsFound)]
    rows: list[ReportRow] = []
    codes: dict[Hashable, int] = {}
    for found in graphs:
        rows += [Uncaptured(reason.cause, reason.source) for reason in found.obstacles]
        for step in found.steps:
            if step.kind == "piece":
                code = codes.setdefault((found.graph, step.code_id), len(codes))
                rows.append(PieceInfo(code, step.op_count, step.source))
                rows += [SplitPoint(*point, is_cut=False) for point in step.uncut]
            elif step.reason is not None:
                rows.append(Uncaptured(step.reason.cause, step.source))
            else:
                rows.append(SplitPoint(step.op, step.source))
    return Report(rows, [found.notes for found in graphs], len(graphs) - 1)


def _table(heading: str, rows: Sequence[ReportRow | Fusion | NearMiss]) -> Table:
    table = Table(heading, "what", "times", "source")
    table.columns[2].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    # Repeated layers fold into one row each, in the order of their first appearance.
    for row, times in Counter(rows).items():
        if isinstance(row, PieceInfo):
            kind, what, style = f"piece {row.code_id}", counted(row.op_count, "op"), "green"
        elif isinstance(row, SplitPoint) and not row.is_cut:
            kind, what, style = "not cut", f'{row.op}, since graphs="full"', "cyan"
        elif isinstance(row, SplitPoint):
            kind, what, style = "split", row.op, "cyan"
        elif isinstance(row, Fusion):
            kind, what, style = row.name, f"fused with {row.op}", "green"
        elif isinstance(row, NearMiss):
            kind, what, style = row.name, f"near miss at {row.op}: {row.reason}", "yellow"
        else:
            kind, what, style = "uncaptured", row.cause, "yellow"
        source = os.path.basename(row.source or "")
        table.add_row(_plain(kind, style), *map(_plain, (what, str(times), source)))
    return table


def _plain(text: str, style: str = "") -> Text:
    """Return text in which no markup or terminal escape in a name or path can take effect."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text), style)
