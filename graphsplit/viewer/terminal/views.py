"""Print the overview of a run, or one graph or one piece in full."""

import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from graphsplit.viewer.notices import Notice, notices, verdict
from graphsplit.viewer.repeats import hunks
from graphsplit.viewer.schema import DumpFolder, GraphRecord, PieceRecord, RunRecord, TapeRecord
from graphsplit.viewer.terminal import tables
from graphsplit.viewer.terminal.grid import Grid
from graphsplit.viewer.terminal.text import (
    plain,
    print_code,
    print_heading,
    print_hunks,
    print_prose,
    printable_lines,
)
from graphsplit.viewer.times import (
    gpu_us,
    host_us,
    missing_times,
    piece_name,
    run_costs,
    typical_tape,
)
from graphsplit.viewer.words import (
    count,
    graph_names,
    mebibytes,
    micros,
    path_and_line,
    seconds,
    some,
    tape_size,
    times,
)

_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_MOST_CUT_ROWS = 24
_MOST_COST_ROWS = 5


def print_overview(console: Console, dump: DumpFolder) -> None:
    """Print a run on one screen. Whatever repeats, in layers, graphs or tapes, is given once."""
    run = dump.run
    found = verdict(run, run.graphs)
    print_prose(console, plain(found.sentence, "bold"))
    for line in _heading(dump):
        print_prose(console, line)
    if listed := found.first_among(notices(run, run.graphs)):
        console.print()
    for notice in listed:
        _print_notice(console, notice, brief=True)
    if costs := run_costs(run):
        console.print()
        console.print(tables.run_cost_table(costs, _MOST_COST_ROWS))
    if missing := missing_times(run):
        print_prose(console, plain(missing, "dim"))
    for grid in _overview_tables(run, console.options.ascii_only):
        console.print()
        console.print(grid)
    print_prose(console, Text("More: --graph N, --piece N, --diff, --html FILE", "dim"))


def _print_notice(console: Console, notice: Notice, *, brief: bool) -> None:
    """Print a notice with its line and its fix. `brief` keeps only the start of a long cause."""
    title = plain(notice.title, _LEVEL_STYLES[notice.level])
    place = ", ".join(filter(None, (notice.graphs, times(notice.times))))
    lines = [line for line in printable_lines(notice.cause) if line.strip()] or [""]
    if brief and len(lines) > (most := 2 if notice.level == "error" else 1):
        lines = [*lines[: most - 1], f"{lines[most - 1]} ..."]
    where = plain(f" ({place})" if place else "", "dim")
    print_prose(console, Text.assemble(title, where, f": {lines[0]}"))
    for line in lines[1:]:
        print_prose(console, Text(line), indent=2)
    # Terminals and editors make a link of a whole path with its line.
    for line, style in ((notice.source or "", "cyan"), (notice.code and f"    {notice.code}", "")):
        if line:
            console.print(plain(f"  {line}", style), soft_wrap=True)
    if notice.fix:
        print_prose(console, plain(f"Fix: {notice.fix}"), indent=2)
    if notice.detail and not brief:
        print_code(console, notice.detail, python=False)


def run_name(run: RunRecord) -> str:
    return run.path.name + ("" if run.rank is None else f" (rank {run.rank})")


def _heading(dump: DumpFolder) -> Iterator[Text]:
    run = dump.run
    torch = f", torch {run.versions['torch']}" if "torch" in run.versions else ""
    pool = "" if run.pool_bytes is None else f", pool {mebibytes(run.pool_bytes)}"
    started = run.started.isoformat(" ", "minutes")[:16]
    yield Text.assemble(plain(run_name(run)), plain(f"  {started}{torch}{pool}"))
    if dump.equal:
        names = some(map(run_name, dump.equal), 1)
        yield plain(f"The same in {count(len(dump.equal), 'other run')}: {names}", "dim")
    if dump.different:
        names = some(map(run_name, dump.different), 1)
        yield plain(f"Different: {names}. --diff compares the last two runs.", "yellow")


def _overview_tables(run: RunRecord, ascii_only: bool) -> Iterator[Grid]:
    yield tables.graph_table(run.graphs)
    for ids, graph in _alike(run.graphs, lambda graph: graph.cuts):
        title = f"cuts in {graph_names(ids)}"
        yield tables.cut_table(graph, title, ascii_only=ascii_only, most=_MOST_CUT_ROWS)
    for ids, graph in _alike(run.graphs, lambda graph: (*graph.fusions, *graph.near_misses)):
        yield tables.fusion_table(graph, f"fused in {graph_names(ids)}", by_source=False)
    if any(graph.tapes for graph in run.graphs):
        yield _tape_ranges(run.graphs)


def _alike(
    graphs: Sequence[GraphRecord], key: Callable[[GraphRecord], Hashable]
) -> list[tuple[list[object], GraphRecord]]:
    """Return the ids and the first of each group with one key. An empty key has nothing to show."""
    groups: dict[Hashable, list[GraphRecord]] = {}
    for graph in graphs:
        groups.setdefault(key(graph), []).append(graph)
    return [([graph.id for graph in group], group[0]) for shared, group in groups.items() if shared]


def _tape_ranges(graphs: Sequence[GraphRecord]) -> Grid:
    grid = Grid("tapes", "graph", ">tokens", ">entries", ">recorded in", "|host", "GPU")
    for graph in graphs:
        groups: dict[str, list[TapeRecord]] = {}
        for tape in graph.tapes:
            groups.setdefault(tape.graphs, []).append(tape)
        for kind, tapes in groups.items():
            grid.add_row(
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


def print_graph(console: Console, run: RunRecord, graph: GraphRecord) -> None:
    """Print one graph in full."""
    console.print(tables.graph_table([graph]))
    options = ", ".join(f"{name}={value!r}" for name, value in graph.options.items())
    print_prose(console, plain(f"device: {graph.device or 'unknown'}; options: {options}", "dim"))
    for notice in notices(run, [graph]):
        console.print()
        _print_notice(console, notice, brief=False)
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


def _graph_tables(graph: GraphRecord, ascii_only: bool) -> Iterator[Grid]:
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


def _piece_times(graph: GraphRecord, places: set[int]) -> Grid:
    """Tabulate a piece's times in the tapes where it is a graph by itself."""
    grid = Grid("tape", "~for", ">host, median", ">all twins", ">GPU, median", ">all twins")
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
        grid.add_row(str(tape.id), tape_size(tape.tokens, tape.inputs), *cells)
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
