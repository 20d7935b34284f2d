"""Print the overview of a run, or one graph or one piece in full."""

import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit.viewer.reader import DumpFolder
from graphsplit.viewer.repeats import hunks
from graphsplit.viewer.schema import GraphRecord, PieceRecord, RunRecord, TapeRecord
from graphsplit.viewer.summary import (
    LEVELS,
    Notice,
    gpu_us,
    host_us,
    notices,
    piece_name,
    typical_tape,
)
from graphsplit.viewer.terminal import tables
from graphsplit.viewer.terminal.tables import graph_names
from graphsplit.viewer.terminal.text import (
    add_row,
    count,
    mebibytes,
    micros,
    path_and_line,
    plain,
    print_code,
    print_heading,
    print_hunks,
    printable_lines,
    seconds,
    some,
    table,
)

_MOST_CUT_ROWS = 24
_MOST_COST_ROWS = 5
_MOST_OTHER_RUNS = 3


def print_overview(console: Console, dump: DumpFolder) -> None:
    """Print a run on one screen. Whatever repeats, in layers, graphs or tapes, is given once."""
    for line in _heading(dump):
        console.print(line)
    for block in _blocks(dump.run, console.options.ascii_only):
        console.print()
        console.print(block)
    console.print(Text("More: --graph N, --piece N, --html FILE", "dim"))


def run_name(run: RunRecord) -> str:
    return run.path.name + ("" if run.rank is None else f" (rank {run.rank})")


def _heading(dump: DumpFolder) -> Iterator[Text]:
    run = dump.run
    torch = f", torch {run.versions['torch']}" if "torch" in run.versions else ""
    pool = "" if run.pool_bytes is None else f", pool {mebibytes(run.pool_bytes)}"
    started = run.started.isoformat(" ", "minutes")[:16]
    yield Text.assemble(plain(run_name(run), "bold"), plain(f"  {started}{torch}{pool}"))
    if dump.equal:
        names = some(map(run_name, dump.equal), 1)
        yield plain(f"The same in {count(len(dump.equal), 'other run')}: {names}", "dim")
    for runs in dump.different[:_MOST_OTHER_RUNS]:
        yield plain(f"Different: {some(map(run_name, runs), 1)}; give its path to see it", "yellow")
    if rest := sum(map(len, dump.different[_MOST_OTHER_RUNS:])):
        yield Text(f"Different: {count(rest, 'older run')}; --json lists them", "yellow")


def _blocks(run: RunRecord, ascii_only: bool) -> Iterator[RenderableType]:
    yield tables.graph_table(run.graphs)
    if found := _notices(run.graphs, ascii_only):
        yield Group(*found)
    for alike in _alike(run.graphs, lambda graph: graph.cuts):
        title = f"cuts in {graph_names(alike)}"
        yield tables.cut_table(alike[0], title, ascii_only=ascii_only, most=_MOST_CUT_ROWS)
    for alike in _alike(run.graphs, lambda graph: (*graph.fusions, *graph.near_misses)):
        yield tables.fusion_table(alike[0], f"fused in {graph_names(alike)}", by_source=False)
    if (typical := typical_tape(run.graphs)) is None:
        yield Text("No tapes: nothing was recorded.")
        return
    yield _tape_ranges(run.graphs)
    if typical[1].timing:
        yield tables.cost_table(*typical, most=_MOST_COST_ROWS)


def _alike(
    graphs: Sequence[GraphRecord], key: Callable[[GraphRecord], Hashable]
) -> list[list[GraphRecord]]:
    """Group graphs by their keys. A graph with an empty key has nothing to show."""
    groups: dict[Hashable, list[GraphRecord]] = {}
    for graph in graphs:
        groups.setdefault(key(graph), []).append(graph)
    return [group for shared, group in groups.items() if shared]


def _notices(graphs: Sequence[GraphRecord], ascii_only: bool) -> list[Text]:
    owners: dict[Notice, list[GraphRecord]] = {}
    for graph in graphs:
        for notice in notices(graph):
            owners.setdefault(notice, []).append(graph)
    texts = []
    for notice in sorted(owners, key=lambda notice: LEVELS.index(notice.level)):
        text = tables.notice_text(notice, graph_names(owners[notice]), brief=True)
        if notice.level == "note":
            text.no_wrap, text.overflow = True, "crop" if ascii_only else "ellipsis"
        texts.append(text)
    return texts


def _tape_ranges(graphs: Sequence[GraphRecord]) -> Table:
    grid = table("tapes", "graph", ">tokens", ">entries", ">recorded in", ">host", ">GPU")
    for graph in graphs:
        groups: dict[str, list[TapeRecord]] = {}
        for tape in graph.tapes:
            groups.setdefault(tape.graphs, []).append(tape)
        for kind, tapes in groups.items():
            add_row(
                grid,
                f"{len(tapes)} {kind}",
                str(graph.id),
                _span([tape.tokens for tape in tapes], str) or "exact",
                _span([len(tape.entries) for tape in tapes], str),
                seconds(sum(tape.seconds for tape in tapes)),
                _span(list(map(host_us, tapes)), micros),
                _span(list(map(gpu_us, tapes)), micros),
            )
    return grid


def _span(values: Sequence[float | None], words: Callable[[float], str]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys((words(min(known)), words(max(known))))) if known else ""


def print_graph(console: Console, graph: GraphRecord) -> None:
    """Print one graph in full."""
    console.print(tables.graph_table([graph]))
    options = ", ".join(f"{name}={value!r}" for name, value in graph.options.items())
    console.print(plain(f"device: {graph.device or 'unknown'}; options: {options}", "dim"))
    for notice in notices(graph):
        console.print()
        console.print(tables.notice_text(notice))
        if notice.traceback:
            print_code(console, notice.traceback, python=False)
    for grid in _graph_tables(graph, console.options.ascii_only):
        console.print()
        console.print(grid)
    for each in graph.passes:
        changes = hunks(each.before, each.after)
        scope = f" in {each.scope}" if each.scope else ""
        print_heading(console, f"Pass {each.name}{scope}{'' if changes else ': no change'}")
        print_hunks(console, changes)
    if graph.bytecode and graph.bytecode.python:
        print_heading(console, "Bytecode, decompiled")
        print_code(console, graph.bytecode.python)
    elif graph.bytecode:
        print_heading(console, "Bytecode")
        print_code(console, graph.bytecode.disassembly, python=False)


def _graph_tables(graph: GraphRecord, ascii_only: bool) -> Iterator[Table]:
    if graph.steps:
        yield tables.cut_table(graph, "cuts", ascii_only=ascii_only)
    if graph.fusions or graph.near_misses:
        yield tables.fusion_table(graph, "fused", by_source=True)
    if typical := typical_tape([graph]):
        yield tables.tape_table(graph)
        if typical[1].timing:
            yield tables.cost_table(*typical)


def print_piece(console: Console, run: RunRecord, graph: GraphRecord, number: int) -> None:
    """Print one piece in full."""
    places = [
        place
        for place, step in enumerate(graph.steps)
        if isinstance(step, PieceRecord) and step.code == number
    ]
    piece, code = graph.twins[number][0], graph.codes.get(number)
    details = count(piece.ops, "op")
    if code:
        details += f", {'from the cache' if code.cached else 'compiled'} in {seconds(code.seconds)}"
    title = plain(f"{piece_name(number)} of graph {graph.id}", "bold green")
    console.print(Text.assemble(title, f": {details}"))
    if len(places) > 1:
        console.print(Text(f"{len(places)} twins, at steps {some(places, 12)}. This is the first."))
    else:
        console.print(Text(f"No twins; it is step {places[0]}."))
    if (timed := _piece_times(graph, set(places))).row_count:
        console.print()
        console.print(timed)
    print_heading(console, "Source")
    for line in _source_lines(run, piece):
        console.print(line, soft_wrap=True)
    print_heading(console, "FX" if graph.mode == "compiled" else "Ops")
    print_code(console, piece.fx)
    print_heading(console, "Inductor code")
    if code and code.inductor:
        print_code(console, code.inductor)
    else:
        console.print(Text("None in the dump.", "dim"))


def _piece_times(graph: GraphRecord, places: set[int]) -> Table:
    """Tabulate a piece's times in the tapes where it is a graph by itself."""
    grid = table("tape", "for", ">host, median", ">all twins", ">GPU, median", ">all twins")
    for tape in graph.tapes:
        own = [
            index
            for index, entry in enumerate(tape.entries)
            if entry.kind == "graph" and len(entry.steps) == 1 and entry.steps[0] in places
        ]
        if not own or tape.timing is None:
            continue
        cells = []
        for lane in filter(None, (tape.timing.host_us, tape.timing.gpu_us)):
            each = [lane[index] for index in own]
            cells += [micros(statistics.median(each)), micros(sum(each))]
        add_row(grid, str(tape.id), tables.tape_size(tape.tokens, tape.inputs), *cells)
    return grid


def _source_lines(run: RunRecord, piece: PieceRecord) -> Iterator[Text]:
    by_file: dict[str, set[int]] = {}
    for source in piece.lines or filter(None, [piece.source]):
        path, number = path_and_line(source)
        by_file.setdefault(path, set()).update([number] if number else [])
    if not by_file:
        yield Text("None in the dump.", "dim")
    for path, numbers in by_file.items():
        yield plain(path, "cyan")
        lines = printable_lines(run.files.get(path, ""))
        for number in sorted(numbers):
            line = lines[number - 1] if number <= len(lines) else ""
            yield Text.assemble((f"{number:5} ", "dim"), line)
