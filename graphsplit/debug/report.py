"""Where a model was cut and what was fused, as data and as tables."""

import os
import shutil
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit.errors import Reason, counted
from graphsplit.events import Event, PaddingDecided, StepsFound
from graphsplit.fusion.rewrite import Fusion, FusionNotes, NearMiss

_WIDEST = 10_000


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

_UNCAPTURED = PaddingDecided(
    None, reason=Reason("the call runs uncaptured.", "remove the cause in the table.")
)


class Report:
    """What `graphsplit.explain` found. `print(report)` shows it as tables."""

    def __init__(
        self,
        rows: Sequence[ReportRow],
        notes: Sequence[FusionNotes],
        graph_breaks: int,
        padding: PaddingDecided = _UNCAPTURED,
        not_called: Sequence[str] = (),
    ) -> None:
        self.padding, self.not_called = padding, [*not_called]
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
        lines = [*self._padding_lines(), self._summary()]
        if self.not_called:
            lines.insert(
                0, f"Split points that this call did not reach: {', '.join(self.not_called)}"
            )
        return Group(*tables, *map(_plain, lines))

    def __str__(self) -> str:
        console = Console(force_jupyter=False, color_system=None, width=_WIDEST)
        # A table that cannot fit is left wide, since a narrower one would break its names.
        needed = console.measure(self.__rich__()).minimum
        console.width = max(shutil.get_terminal_size((100, 0)).columns, needed)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().rstrip().split("\n"))

    def _padding_lines(self) -> list[str]:
        tokens, bucket, reason = self.padding.tokens, self.padding.bucket, self.padding.reason
        if reason is None:
            real, padded = (" x ".join(map(str, sizes or ())) for sizes in (tokens, bucket))
            when = ", once Dynamo has seen another size" * self.padding.needs_second_size
            return [f"Padded: {real} tokens run at the capture size {padded}{when}."]
        place = f" ({os.path.basename(reason.source)})" if reason.source else ""
        return [f"Not padded{place}: {reason.cause}", f"Fix: {reason.fix}"]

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


def report_of(events: Sequence[Event], not_called: Sequence[str]) -> Report:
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
    # With graph breaks, a graph that is not padded makes the whole call record each size.
    paddings = [event for event in events if isinstance(event, PaddingDecided)]
    padding = min(
        paddings,
        key=lambda each: (each.tokens is None, not each.reason, not each.needs_second_size),
    )
    return Report(rows, [found.notes for found in graphs], len(graphs) - 1, padding, not_called)


def _table(heading: str, rows: Sequence[ReportRow | Fusion | NearMiss]) -> Table:
    cells = []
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
        cells.append([_plain(kind, style), *map(_plain, (what, str(times), source))])
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate((heading, "what", "times", "source")):
        table.add_column(title, justify="right" if index == 2 else "left", no_wrap=index != 1)
        texts = [row[index].plain for row in cells]
        parts = [word for text in texts for word in text.split()] if index == 1 else texts
        table.columns[index].min_width = max(map(cell_len, [title, *parts]))
    for each in cells:
        table.add_row(*each)
    return table


def _plain(text: str, style: str = "") -> Text:
    """Return text in which no markup or terminal escape in a name or path can take effect."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text), style)
