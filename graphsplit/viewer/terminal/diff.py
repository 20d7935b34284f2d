"""Print the difference between two runs, for `--diff`."""

from dataclasses import replace

from rich.console import Console
from rich.text import Text

from graphsplit.viewer.diff_report import DiffReport
from graphsplit.viewer.repeats import Hunk
from graphsplit.viewer.terminal.grid import Grid
from graphsplit.viewer.terminal.text import plain, print_heading, print_hunks, print_prose
from graphsplit.viewer.words import count

_MOST_DIFF_LINES = 24
_TREND_STYLES = {"better": "green", "worse": "red", "noise": "dim", "": "bold"}


def print_difference(console: Console, report: DiffReport) -> None:
    print_prose(console, plain(report.verdict, "" if report.is_same else "bold"))
    for fact in report.facts:
        print_prose(console, plain(fact, "dim"), hanging=8)
    for graph in report.graphs:
        print_heading(console, graph.title)
        for title, hunks in graph.code:
            console.print(plain(title, "bold"))
            _print_first_lines(console, hunks)
            console.print()
        grid = Grid("what", "~", ">before", ">after", ">change")
        for row in graph.rows:
            change = Text(row.change, _TREND_STYLES[row.trend])
            grid.add_row(row.kind, row.what, row.before, row.after, change)
        if graph.rows:
            console.print(grid)
        elif not graph.code:
            console.print(Text("Nothing more." if not report.is_same else "No change.", "dim"))


def _print_first_lines(console: Console, hunks: list[Hunk]) -> None:
    room = _MOST_DIFF_LINES
    for hunk in hunks:
        if room > 0:
            print_hunks(console, [replace(hunk, lines=hunk.lines[:room])])
        room -= len(hunk.lines)
    if room < 0:
        more = f"... and {count(-room, 'more line')}, which --html and --json give"
        console.print(Text(more, "dim"))
