"""The `graphsplit` command."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from graphsplit.viewer.diff import compare
from graphsplit.viewer.page import export
from graphsplit.viewer.reader import DumpFolder, ViewError, open_dump
from graphsplit.viewer.schema import GraphRecord, RunRecord
from graphsplit.viewer.summary import summarize
from graphsplit.viewer.terminal.diff import print_difference
from graphsplit.viewer.terminal.text import printable, some
from graphsplit.viewer.terminal.views import print_graph, print_overview, print_piece

_WIDTH_IN_A_PIPE = 100

# For each flag, the flags that cannot go with it.
_CONFLICTS = {
    "graph": ("diff", "json", "html"),
    "piece": ("diff", "json", "html"),
    "diff": ("html",),
}


def main(argv: Sequence[str] | None = None) -> int:
    given = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _view(given)
        sys.stdout.flush()
    except ViewError as error:
        _print_message(error.cause)
        print(f"Fix: {printable(error.fix)}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # An abbreviation that works today could be ambiguous once there is another flag.
    parser = argparse.ArgumentParser(prog="graphsplit", allow_abbrev=False)
    view = parser.add_subparsers(required=True, dest="command").add_parser(
        "view",
        help="show a dump",
        description="Show where a model was cut, what was fused, what was not captured, and where "
        "the time goes. A model writes a dump when GRAPHSPLIT_DUMP_DIR is set.",
        allow_abbrev=False,
    )
    add = view.add_argument
    add("dump", metavar="DIR", type=Path, help="a dump folder, or one run's file in it")
    add("--graph", metavar="N", help="one graph in full: tapes, pass diffs, bytecode")
    add("--piece", metavar="N", type=int, help="one piece, of --graph or of the first that has it")
    add("--diff", metavar="OTHER", type=Path, help="what changed from DIR to OTHER")
    add("--json", action="store_true", default=None, help="print the summary or the diff as JSON")
    add("--html", metavar="FILE", type=Path, help="write one offline page")
    given = parser.parse_args(argv)
    for flag, others in _CONFLICTS.items():
        for other in others:
            if getattr(given, flag) is not None and getattr(given, other) is not None:
                view.error(f"--{flag} cannot go with --{other}")
    return given


def _view(given: argparse.Namespace) -> None:
    dump = _open(given.dump)
    if given.html is not None:
        export(dump, given.html)
        _print_message(f"wrote {given.html}")
    difference = None if given.diff is None else compare(dump, _open(given.diff))
    if given.json:
        print(json.dumps(difference or summarize(dump), indent=2))
        return
    console = _console()
    # rich would answer a closed pipe with exit status 1.
    with console.capture() as captured:
        if difference:
            print_difference(console, difference)
        elif given.piece is not None:
            print_piece(
                console,
                dump.run,
                _graph_with_piece(dump.run, given.graph, given.piece),
                given.piece,
            )
        elif given.graph is not None:
            print_graph(console, _graph(dump.run, given.graph))
        elif given.html is None:
            print_overview(console, dump)
    # Tables pad each line to their width.
    sys.stdout.write("\n".join(line.rstrip(" ") for line in captured.get().split("\n")))


def _console() -> Console:
    measured = sys.stdout.isatty() or "COLUMNS" in os.environ
    return Console(width=None if measured else _WIDTH_IN_A_PIPE, force_jupyter=False)


def _open(path: Path) -> DumpFolder:
    dump = open_dump(path)
    for warning in dump.warnings:
        _print_message(f"warning: {warning}")
    return dump


def _print_message(message: str) -> None:
    print(f"graphsplit: {printable(message)}", file=sys.stderr)


def _graph(run: RunRecord, name: str) -> GraphRecord:
    for graph in run.graphs:
        if str(graph.id) == name:
            return graph
    known = some((graph.id for graph in run.graphs), 20)
    raise ViewError(f"{run.path} has no graph {name}", f"give one of {known}.")


def _graph_with_piece(run: RunRecord, name: str | None, piece: int) -> GraphRecord:
    """Return the named graph, or else the first one, if it has this piece."""
    graphs = run.graphs if name is None else [_graph(run, name)]
    for graph in graphs:
        if piece in graph.twins:
            return graph
    known = sorted({code for graph in graphs for code in graph.twins})
    raise ViewError(
        f"{run.path if name is None else f'graph {name}'} has no piece {piece}",
        f"give one of {some(known, 20)}." if known else "leave out --piece: nothing was cut.",
    )
