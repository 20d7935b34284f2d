"""The tables that several views share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from graphsplit.viewer.repeats import Outline, OutlineRow, RepeatedBlock, outline
from graphsplit.viewer.schema import (
    FusionRecord,
    GraphRecord,
    NearMissRecord,
    PieceRecord,
    SplitRecord,
    StepRecord,
    TapeRecord,
)
from graphsplit.viewer.terminal.grid import Grid
from graphsplit.viewer.terminal.text import plain
from graphsplit.viewer.times import RunCost, costs, gpu_us, host_us, piece_name
from graphsplit.viewer.words import (
    count,
    mebibytes,
    micros,
    seconds,
    short_source,
    some,
    tape_size,
    times,
)

_KIND_STYLES = {"graph": "green", "call": "cyan"}
_BAR_WIDTH = 20


def graph_table(graphs: Sequence[GraphRecord]) -> Grid:
    grid = Grid("graph", "mode", "~function", "?at", ">splits", ">pieces", ">distinct", "compile")
    for graph in graphs:
        function = plain(graph.name), plain(short_source(graph.source), "dim")
        numbers = (len(graph.splits), len(graph.pieces), len(graph.twins))
        grid.add_row(str(graph.id), graph.mode, *function, *map(str, numbers), _compile_time(graph))
    return grid


def _compile_time(graph: GraphRecord) -> str:
    if graph.compilation is None:
        return "failed" if graph.errors and graph.mode == "compiled" else ""
    words = f"{seconds(graph.compilation.seconds)} {'warm' if graph.compilation.warm else 'cold'}"
    cached = sum(code.cached for code in graph.codes.values())
    return words + (f", {cached}/{len(graph.codes)} cached" if cached else "")


def cut_table(graph: GraphRecord, title: str, *, ascii_only: bool, most: int | None = None) -> Grid:
    """Tabulate each piece with the eager step after it. Brackets mark what repeats."""
    grid = Grid("", title, ">ops", "?starts at", "|then", "at")
    rows = list(_bracketed(outline(graph.steps), "/|\\-" if ascii_only else "┌│└─"))
    for margin, row in rows[:most]:
        grid.add_row(plain(margin, "magenta"), *_cut_cells([graph.steps[place] for place in row]))
    if most is not None and len(rows) > most:
        grid.add_row("", plain(f"{len(rows) - most} more rows", "dim"))
    return grid


def _bracketed(parts: Outline, strokes: str) -> Iterator[tuple[str, OutlineRow]]:
    top, side, bottom, alone = tuple(strokes)
    for part in parts:
        if not isinstance(part, RepeatedBlock):
            yield "", part
            continue
        inner = list(_bracketed(part.body, strokes))
        label = times(part.times)
        marks = [alone] if len(inner) == 1 else [top, *[side] * (len(inner) - 2), bottom]
        for index, (mark, (margin, row)) in enumerate(zip(marks, inner, strict=True)):
            yield f"{'' if index else label:{len(label)}} {mark} {margin}".rstrip(), row


def _cut_cells(steps: list[StepRecord]) -> list[Text]:
    cells = [Text() for _ in range(5)]
    for step in steps:
        source = plain(short_source(step.source), "dim")
        if isinstance(step, PieceRecord):
            cells[:3] = Text(piece_name(step.code), "green"), Text(str(step.ops)), source
        elif isinstance(step, SplitRecord):
            cells[3:] = plain(step.op, "cyan"), source
        else:
            cells[3:] = plain(f"uncaptured {step.op}", "yellow"), source
    return cells


def fusion_table(graph: GraphRecord, title: str, *, by_source: bool) -> Grid:
    """Tabulate fusions and near misses. Without `by_source`, a pass has one row per outcome."""
    grid = Grid(title, ">times", "~op", "at")
    groups: dict[tuple[str, str | None, object], list[FusionRecord | NearMissRecord]] = {}
    notes: list[FusionRecord | NearMissRecord] = [*graph.fusions, *graph.near_misses]
    for note in notes:
        reason = note.reason if isinstance(note, NearMissRecord) else None
        groups.setdefault((note.name, reason, by_source and note), []).append(note)
    for (name, reason, _), group in groups.items():
        ops = plain(some(dict.fromkeys(note.op for note in group), 2))
        if reason is not None:
            ops = Text.assemble(("near miss", "yellow"), " at ", ops, plain(f": {reason}"))
        places = some(dict.fromkeys(short_source(note.source) for note in group), 1)
        style = "green" if reason is None else "yellow"
        grid.add_row(plain(name, style), str(len(group)), ops, plain(places, "dim"))
    return grid


def tape_table(graph: GraphRecord) -> Grid:
    grid = Grid(
        "tape",
        "kind",
        "~for",
        ">graphs",
        ">calls",
        ">copies",
        ">replays",
        ">record",
        ">pool",
        ">host",
        ">GPU",
    )
    for tape in graph.tapes:
        kinds = Counter(entry.kind for entry in tape.entries)
        grid.add_row(
            str(tape.id),
            tape.graphs,
            tape_size(tape.tokens, tape.inputs),
            *(str(kinds[kind]) for kind in ("graph", "call", "copy")),
            "" if graph.calls is None else f"{tape.replays:,}",
            seconds(tape.seconds),
            mebibytes(tape.pool_bytes),
            micros(host_us(tape)),
            micros(gpu_us(tape)),
        )
    return grid


def cost_table(graph: GraphRecord, tape: TapeRecord) -> Grid:
    size = "" if tape.tokens is None else f", {count(tape.tokens, 'token')}"
    title = f"time in tape {tape.id} (graph {graph.id}{size})"
    every = costs(graph, tape)
    on_gpu = gpu_us(tape) is not None
    grid = Grid(title, ">times", ">host", "?", *([">GPU", "?"] if on_gpu else []))
    longest = max((max(cost.host_us, cost.gpu_us or 0) for cost in every), default=0)
    for cost in every:
        style = _KIND_STYLES.get(cost.kind, "")
        cells: list[str | Text] = [plain(cost.name, style), str(cost.count)]
        for us in (cost.host_us, cost.gpu_us):
            if us is not None:
                width = round(_BAR_WIDTH * us / longest) if longest else 0
                cells += [micros(us), Text("=" * width, style)]
        grid.add_row(*cells)
    return grid


def run_cost_table(every: Sequence[RunCost], most: int) -> Grid:
    """Tabulate the largest costs of a run, and then the sum of the others."""
    on_gpu = any(cost.gpu_us is not None for cost in every)
    grid = Grid("time in all replays", ">runs", ">host", ">GPU" * on_gpu, ">share", "?")
    shown = most - 1 if len(every) > most else most
    rows = [(cost.label, cost.kind, [cost]) for cost in every[:shown]]
    for label, kind, parts in rows + [("the rest", "", [*every[shown:]])] * (len(every) > shown):
        style, share = _KIND_STYLES.get(kind, ""), sum(cost.share for cost in parts)
        grid.add_row(
            plain(label, style),
            f"{sum(cost.count for cost in parts):,}",
            micros(sum(cost.host_us for cost in parts)),
            micros(sum(cost.gpu_us or 0 for cost in parts)) * on_gpu,
            f"{share:.0%}",
            Text("=" * round(_BAR_WIDTH * share), style),
        )
    return grid
