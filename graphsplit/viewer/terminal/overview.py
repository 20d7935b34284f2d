"""A whole run on one screen: whatever repeats, in layers, graphs or tapes, is given once."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from graphsplit.viewer.costs import gpu_us, host_us, typical_tape
from graphsplit.viewer.dumps import Dump
from graphsplit.viewer.notices import LEVELS, Notice, notices
from graphsplit.viewer.records import Graph, Run, Tape
from graphsplit.viewer.terminal import sections
from graphsplit.viewer.terminal.sections import graph_names
from graphsplit.viewer.terminal.wording import (
    add_row,
    count,
    mebibytes,
    micros,
    plain,
    seconds,
    some,
    table,
)

_MOST_CUT_ROWS = 24
_MOST_COST_ROWS = 5
_MOST_OTHER_RUNS = 3


def print_overview(console: Console, dump: Dump) -> None:
    for line in _heading(dump):
        console.print(line)
    for block in _blocks(dump.run, console.options.ascii_only):
        console.print()
        console.print(block)
    console.print(Text("More: --graph N, --piece N, --html FILE", "dim"))


def run_name(run: Run) -> str:
    return run.path.name + ("" if run.rank is None else f" (rank {run.rank})")


def _heading(dump: Dump) -> Iterator[Text]:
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


def _blocks(run: Run, ascii_only: bool) -> Iterator[RenderableType]:
    yield sections.graph_table(run.graphs)
    if found := _notices(run.graphs, ascii_only):
        yield Group(*found)
    for alike in _alike(run.graphs, lambda graph: graph.cuts):
        title = f"cuts in {graph_names(alike)}"
        yield sections.cut_table(alike[0], title, ascii_only=ascii_only, most=_MOST_CUT_ROWS)
    for alike in _alike(run.graphs, lambda graph: (*graph.fusions, *graph.near_misses)):
        yield sections.fusion_table(alike[0], f"fused in {graph_names(alike)}", by_source=False)
    if (typical := typical_tape(run.graphs)) is None:
        yield Text("No tapes: nothing was recorded.")
        return
    yield _tape_ranges(run.graphs)
    if typical[1].timing:
        yield sections.cost_table(*typical, most=_MOST_COST_ROWS)


def _alike(graphs: Sequence[Graph], key: Callable[[Graph], Hashable]) -> list[list[Graph]]:
    """Graphs with equal keys together. Those with an empty key have nothing to show."""
    groups: dict[Hashable, list[Graph]] = {}
    for graph in graphs:
        groups.setdefault(key(graph), []).append(graph)
    return [group for shared, group in groups.items() if shared]


def _notices(graphs: Sequence[Graph], ascii_only: bool) -> list[Text]:
    owners: dict[Notice, list[Graph]] = {}
    for graph in graphs:
        for notice in notices(graph):
            owners.setdefault(notice, []).append(graph)
    texts = []
    for notice in sorted(owners, key=lambda notice: LEVELS.index(notice.level)):
        text = sections.notice_text(notice, graph_names(owners[notice]), brief=True)
        if notice.level == "note":
            text.no_wrap, text.overflow = True, "crop" if ascii_only else "ellipsis"
        texts.append(text)
    return texts


def _tape_ranges(graphs: Sequence[Graph]) -> Table:
    made = table("tapes", "graph", ">tokens", ">entries", ">recorded in", ">host", ">GPU")
    for graph in graphs:
        groups: dict[str, list[Tape]] = {}
        for tape in graph.tapes:
            groups.setdefault(tape.graphs, []).append(tape)
        for kind, tapes in groups.items():
            add_row(
                made,
                f"{len(tapes)} {kind}",
                str(graph.id),
                _span([tape.tokens for tape in tapes], str) or "exact",
                _span([len(tape.entries) for tape in tapes], str),
                seconds(sum(tape.seconds for tape in tapes)),
                _span(list(map(host_us, tapes)), micros),
                _span(list(map(gpu_us, tapes)), micros),
            )
    return made


def _span(values: Sequence[float | None], words: Callable[[float], str]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys((words(min(known)), words(max(known))))) if known else ""
