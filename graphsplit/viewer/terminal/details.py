"""One graph or one piece, with nothing left out."""

import statistics
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphsplit.viewer.costs import piece_name, typical_tape
from graphsplit.viewer.hunks import hunks
from graphsplit.viewer.notices import notices
from graphsplit.viewer.records import Graph, Piece, Run
from graphsplit.viewer.sources import path_and_line
from graphsplit.viewer.terminal import sections
from graphsplit.viewer.terminal.listings import print_code, print_heading, print_hunks
from graphsplit.viewer.terminal.wording import (
    add_row,
    count,
    micros,
    plain,
    printable_lines,
    seconds,
    some,
    table,
)


def print_graph(console: Console, graph: Graph) -> None:
    console.print(sections.graph_table([graph]))
    options = ", ".join(f"{name}={value!r}" for name, value in graph.options.items())
    console.print(plain(f"device: {graph.device or 'unknown'}; options: {options}", "dim"))
    for notice in notices(graph):
        console.print()
        console.print(sections.notice_text(notice))
        if notice.traceback:
            print_code(console, notice.traceback, python=False)
    for made in _graph_tables(graph, console.options.ascii_only):
        console.print()
        console.print(made)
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


def _graph_tables(graph: Graph, ascii_only: bool) -> Iterator[Table]:
    if graph.steps:
        yield sections.cut_table(graph, "cuts", ascii_only=ascii_only)
    if graph.fusions or graph.near_misses:
        yield sections.fusion_table(graph, "fused", by_source=True)
    if typical := typical_tape([graph]):
        yield sections.tape_table(graph)
        if typical[1].timing:
            yield sections.cost_table(*typical)


def print_piece(console: Console, run: Run, graph: Graph, number: int) -> None:
    places = [
        place
        for place, step in enumerate(graph.steps)
        if isinstance(step, Piece) and step.code == number
    ]
    piece, code = graph.twins[number][0], graph.codes.get(number)
    facts = count(piece.ops, "op")
    if code:
        facts += f", {'from the cache' if code.cached else 'compiled'} in {seconds(code.seconds)}"
    title = plain(f"{piece_name(number)} of graph {graph.id}", "bold green")
    console.print(Text.assemble(title, f": {facts}"))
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


def _piece_times(graph: Graph, places: set[int]) -> Table:
    """In the tapes where the piece is a graph by itself."""
    made = table("tape", "for", ">host, median", ">all twins", ">GPU, median", ">all twins")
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
        add_row(made, str(tape.id), sections.tape_size(tape.tokens, tape.inputs), *cells)
    return made


def _source_lines(run: Run, piece: Piece) -> Iterator[Text]:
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
