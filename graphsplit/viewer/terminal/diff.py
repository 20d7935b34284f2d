"""Print the difference between two runs, for `--diff`."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from graphsplit.viewer.diff import COUNTED
from graphsplit.viewer.repeats import Hunk
from graphsplit.viewer.summary import Json, piece_name
from graphsplit.viewer.terminal.tables import tape_size
from graphsplit.viewer.terminal.text import (
    add_row,
    count,
    mebibytes,
    micros,
    plain,
    print_heading,
    print_hunks,
    seconds,
    table,
)

_SIDES = ("before", "after")
_MOST_DIFF_LINES = 16


def print_difference(console: Console, found: Json) -> None:
    for side in _SIDES:
        console.print(plain(f"{side + ':':7} {found[side]['file']}  {found[side]['command']}"))
    if any(size is not None for size in found["pool_bytes"].values()):
        sizes = (mebibytes(found["pool_bytes"][side]) or "none" for side in _SIDES)
        console.print(Text(f"pool:   {' -> '.join(sizes)}"))
    if found["same"]:
        console.print(Text("The same split points, fusions, code and fallbacks.", "green"))
    for graph in found["graphs"]:
        print_heading(console, " -> ".join(dict.fromkeys(_graph_name(graph[s]) for s in _SIDES)))
        grid = table("what", "", ">before", ">after", ">change")
        for row in (*_structure_rows(graph), *_time_rows(graph)):
            add_row(grid, *row)
        console.print(grid if grid.row_count else Text("No change.", "dim"))
        for change in graph["pieces"]:
            _print_code_change(console, change)


def _graph_name(graph: Json | None) -> str:
    return f"graph {graph['id']} ({graph['name']}, {graph['mode']})" if graph else "no graph"


def _structure_rows(graph: Json) -> Iterator[list[str | Text]]:
    for change in graph["options"]:
        yield ["option", f"{change['what']}: {change['before']!r} -> {change['after']!r}"]
    if graph["split_points_reordered"]:
        yield ["split points", "the same ops, in another order"]
    for name in COUNTED:
        for change in graph[name]:
            yield [name.replace("_", " "), change["what"], *_counts(*map(change.get, _SIDES))]
    # The heading already says that all pieces of a new or lost graph are new or gone.
    for change in graph["pieces"] if graph["before"] and graph["after"] else []:
        counts = (change[side]["count"] if change[side] else 0 for side in _SIDES)
        yield ["pieces", _piece_change(change), *_counts(*counts)]


def _counts(before: int, after: int) -> list[str | Text]:
    return [str(before), str(after), Text(f"{after - before:+}" if after != before else "", "bold")]


def _piece_names(change: Json) -> str:
    names = (piece_name(change[side]["code"]) for side in _SIDES if change[side])
    return " -> ".join(dict.fromkeys(names))


def _piece_change(change: Json) -> str:
    before, after = change["before"], change["after"]
    if not before or not after:
        what = "gone" if before else "new"
    elif change["fx"] or before["ops"] != after["ops"]:
        what = f"other code, {before['ops']} -> {count(after['ops'], 'op')}"
    else:
        what = "other Inductor code" if change["inductor"] else "more or fewer twins"
    return f"{_piece_names(change)}: {what}"


def _time_rows(graph: Json) -> Iterator[list[str | Text]]:
    compiled = [graph[side] and graph[side]["compiled"] for side in _SIDES]
    if any(compiled):
        starts = (("warm" if each["warm"] else "cold") if each else "none" for each in compiled)
        values = [each and each["seconds"] for each in compiled]
        starts_in_words = " -> ".join(dict.fromkeys(starts))
        yield ["compile", starts_in_words, *map(seconds, values), _ratio(*values)]
    paired = [pair for pair in graph["tapes"] if all(pair.values())]
    if len(paired) < len(graph["tapes"]):
        counts = (sum(pair[side] is not None for pair in graph["tapes"]) for side in _SIDES)
        yield ["tapes", f"{len(paired)} in both", *_counts(*counts)]
    for lane, name in (("host_us", "host time"), ("gpu_us", "GPU time")):
        for pair in paired:
            tape, values = pair["after"], [pair[side][lane] for side in _SIDES]
            if any(value is not None for value in values):
                what = f"{tape['graphs']}, {tape_size(tape['tokens'], tape['inputs'])}"
                yield [name, what, *map(micros, values), _ratio(*values)]


def _ratio(before: float | None, after: float | None) -> Text:
    if not before or after is None:
        return Text()
    change = after / before - 1
    # Smaller changes are usually noise.
    style = "dim" if abs(change) < 0.05 else "red" if change > 0 else "green"
    return Text(f"{change:+.0%}", style)


def _print_code_change(console: Console, change: Json) -> None:
    # A change in the FX changes the Inductor code too, which would only repeat it at length.
    language, listed = ("FX", change["fx"]) if change["fx"] else ("Inductor", change["inductor"])
    if not listed:
        return
    console.print()
    console.print(Text(f"{_piece_names(change)}, {language}", "bold"))
    room = _MOST_DIFF_LINES
    for hunk in listed:
        if room > 0:
            print_hunks(console, [Hunk(hunk["line"], hunk["lines"][:room], hunk["times"])])
        room -= len(hunk["lines"])
    if room < 0:
        console.print(Text(f"... and {count(-room, 'more line')}, which --json gives", "dim"))
