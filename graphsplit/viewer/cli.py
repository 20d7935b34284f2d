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
from graphsplit.viewer.diff_report import report_on
from graphsplit.viewer.folder import last_two_runs, open_dump
from graphsplit.viewer.page import export
from graphsplit.viewer.reader import ViewError
from graphsplit.viewer.schema import DumpFolder, GraphRecord, RunRecord
from graphsplit.viewer.summary import summarize
from graphsplit.viewer.terminal.diff import print_difference
from graphsplit.viewer.terminal.text import printable
from graphsplit.viewer.terminal.views import print_graph, print_overview, print_piece
from graphsplit.viewer.words import some

_WIDTH_IN_A_PIPE = 100

# For each flag, the flags that cannot go with it.
_CONFLICTS = {
    "graph": ("diff", "json", "html"),
    "piece": ("diff", "json", "html"),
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
    add("dump", metavar="DIR", nargs="?", type=Path, help="a dump folder, or one run's file in it")
    add("--graph", metavar="N", help="one graph in full: tapes, pass diffs, bytecode")
    add("--piece", metavar="N", type=int, help="one piece, of --graph or of the first that has it")
    add(
        "--diff",
        metavar="OTHER",
        nargs="?",
        const=True,
        type=Path,
        help="what changed from DIR to OTHER, or between the last two runs in DIR",
    )
    add("--json", action="store_true", default=None, help="print the summary or the diff as JSON")
    add("--html", metavar="FILE", type=Path, help="write one offline page")
    given = parser.parse_args(argv)
    if given.dump is None and isinstance(given.diff, Path):  # As in `--diff DIR`.
        given.dump, given.diff = given.diff, True
    if given.dump is None:
        view.error("the following arguments are required: DIR")
    for flag, others in _CONFLICTS.items():
        for other in others:
            if getattr(given, flag) is not None and getattr(given, other) is not None:
                view.error(f"--{flag} cannot go with --{other}")
    return given


def _view(given: argparse.Namespace) -> None:
    *earlier, dump = dumps = _open(given.dump, given.diff)
    for warning in (warning for each in dumps for warning in each.warnings):
        _print_message(f"warning: {warning}")
    difference = compare(earlier[0], dump) if earlier else None
    if given.html is not None:
        export(dump, given.html, report_on(difference) if difference else None)
        _print_message(f"wrote {given.html}")
    if given.json:
        print(json.dumps(difference or summarize(dump), indent=2))
        return
    if given.html is not None:
        return
    console = _console()
    # rich would answer a closed pipe with exit status 1.
    with console.capture() as captured:
        if difference:
            print_difference(console, report_on(difference))
        elif given.piece is not None:
            print_piece(
                console,
                dump.run,
                _graph_with_piece(dump.run, given.graph, given.piece),
                given.piece,
            )
        elif given.graph is not None:
            print_graph(console, dump.run, _graph(dump.run, given.graph))
        else:
            print_overview(console, dump)
    sys.stdout.write(captured.get())


def _console() -> Console:
    measured = sys.stdout.isatty() or "COLUMNS" in os.environ
    return Console(width=None if measured else _WIDTH_IN_A_PIPE, force_jupyter=False)


def _open(path: Path, other: Path | bool | None) -> Sequence[DumpFolder]:
    """Return the dump to show, after the one that `--diff` compares it with."""
    if isinstance(other, Path) and not (os.path.isdir(path) and _is_same_place(path, other)):
        return open_dump(path), open_dump(other)
    return last_two_runs(path) if other else [open_dump(path)]


def _is_same_place(path: Path, other: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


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
