"""Where a model was cut, as data and as a table."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit.planning import Plan
from graphsplit.steps import Call, Piece, Role


@dataclass(frozen=True)
class SplitPoint:
    op: str
    source: str | None
    """The line that calls it, as "path:line"."""


@dataclass(frozen=True)
class PieceInfo:
    code_id: int
    """Pieces with the same number share their compiled code."""
    op_count: int
    source: str | None


@dataclass(frozen=True)
class Uncaptured:
    """Code that runs outside graphs although it is no split point."""

    cause: str
    source: str | None


Row = SplitPoint | PieceInfo | Uncaptured

_NO_GRAPH = (
    "Dynamo traced no graph. It gives up on a function with a graph break inside a loop or a "
    "`with` block; `torch.compile(..., fullgraph=True)` names the line."
)


class Report:
    """What `graphsplit.explain` found. `print(report)` shows it as a table."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        """`plans` has one entry for each time that a graph ran."""
        codes: dict[Hashable, int] = {}
        self._rows: list[Row] = []
        if not plans:
            self._rows.append(Uncaptured(_NO_GRAPH, None))
        for plan in plans:
            if plan.obstacle is not None:
                self._rows.append(Uncaptured(plan.obstacle.cause, plan.obstacle.source))
            for step in plan.program.steps if plan.program else ():
                if isinstance(step, Piece):
                    code = codes.setdefault((id(plan), step.fingerprint), len(codes))
                    self._rows.append(PieceInfo(code, step.op_count, step.source))
                elif isinstance(step, Call) and step.reason is not None:
                    self._rows.append(Uncaptured(step.reason.cause, step.source))
                elif isinstance(step, Call) and step.role is Role.EAGER:
                    self._rows.append(SplitPoint(step.name, step.source))
        self.split_points = [row for row in self._rows if isinstance(row, SplitPoint)]
        self.pieces = [row for row in self._rows if isinstance(row, PieceInfo)]
        self.uncaptured = [row for row in self._rows if isinstance(row, Uncaptured)]
        self.distinct_pieces = len(codes)
        self.graph_breaks = max(len(plans) - 1, 0)

    def __rich__(self) -> RenderableType:
        table = Table("step", "what", "times", "source")
        table.columns[2].justify = "right"
        for column in table.columns:
            column.overflow = "fold"
        # Repeated layers fold into one row each, in the order of their first appearance.
        for row, times in Counter(self._rows).items():
            if isinstance(row, PieceInfo):
                cells, style = (f"piece {row.code_id}", _count(row.op_count, "op")), "green"
            elif isinstance(row, SplitPoint):
                cells, style = ("split", row.op), "cyan"
            else:
                cells, style = ("uncaptured", row.cause), "yellow"
            source = os.path.basename(row.source or "")
            table.add_row(Text(cells[0], style), *map(_plain, (cells[1], str(times), source)))
        return Group(table, Text(self._summary()))

    def __str__(self) -> str:
        console = Console(force_jupyter=False, color_system=None, width=100)
        with console.capture() as captured:
            console.print(self)
        return captured.get().rstrip()

    def __repr__(self) -> str:
        return f"<Report: {self._summary()}>"

    def _summary(self) -> str:
        return (
            f"{_count(len(self.split_points), 'split point')}, {_count(len(self.pieces), 'piece')} "
            f"({self.distinct_pieces} distinct), {_count(self.graph_breaks, 'graph break')}"
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _plain(text: str) -> Text:
    """Names and paths are the user's: neither markup nor terminal escapes may take effect."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))
