"""Format numbers, names, sources and code as text that is safe to print."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphsplit.viewer.repeats import Hunk

_SOURCE = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)

_DIFF_STYLES = {"+": "green", "-": "red", " ": "dim"}
# Pygments takes about a second for this many characters.
_MOST_TO_HIGHLIGHT = 200_000


def printable(text: str) -> str:
    """Escape control characters: a terminal must not act on the user's names and code."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line.removesuffix("\r").expandtabs(4)) for line in text.split("\n")]


def plain(text: str, style: str = "") -> Text:
    """Return text that rich prints literally. It would read a `str` as markup."""
    return Text(printable(text), style)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def times(number: int) -> str:
    return f"x{number}" if number > 1 else ""


def micros(us: float | None) -> str:
    if us is None:
        return ""
    if us >= 1e6:
        return f"{us / 1e6:.1f} s"
    if us >= 1e3:
        return f"{us / 1e3:.{2 if us < 1e4 else 1 if us < 1e5 else 0}f} ms"
    return f"{us:.{1 if us < 10 else 0}f} us"


def seconds(value: float | None) -> str:
    return micros(None if value is None else value * 1e6)


def mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:,.1f} MiB"


def some(names: Iterable[object], most: int) -> str:
    """Join the first `most` names, and count the rest."""
    words = list(map(str, names))
    rest = len(words) - most
    return ", ".join(words[:most]) + (f" and {rest} more" if rest > 0 else "")


def table(*headings: str) -> Table:
    """Make an empty table. A heading that starts with ">" has numbers under it."""
    grid = Table(box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        grid.add_column(
            plain(heading.removeprefix(">")),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    return grid


def add_row(to: Table, *cells: str | Text) -> None:
    to.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))


def path_and_line(source: str) -> tuple[str, int | None]:
    """Split a source, which is written "path:line"."""
    match = _SOURCE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, None)


def short_source(source: str | None) -> str:
    """Return a source without its folder, whichever system wrote it."""
    return re.split(r"[/\\]", source or "")[-1]


def print_heading(console: Console, title: str) -> None:
    console.print()
    console.print(plain(title, "bold underline"))


def print_code(console: Console, code: str, *, python: bool = True) -> None:
    """Print code without wrapping or cropping its lines, so that it can be piped and copied."""
    safe = "\n".join(printable_lines(code.strip("\n")))
    text = Text(safe)
    if python and console.color_system and len(safe) < _MOST_TO_HIGHLIGHT:
        # Only some commands pay for importing pygments.
        from rich.syntax import Syntax

        text = Syntax("", "python", theme="ansi_dark").highlight(safe)
        text.rstrip()
    console.print(text, soft_wrap=True)


def print_hunks(console: Console, hunks: Sequence[Hunk]) -> None:
    for hunk in hunks:
        alike = f", and {hunk.times - 1} more like it" if hunk.times > 1 else ""
        lines = [Text(f"@@ line {hunk.line}{alike}", "cyan")]
        lines += [Text(printable_lines(line)[0], _DIFF_STYLES[line[0]]) for line in hunk.lines]
        console.print(Text("\n").join(lines), soft_wrap=True)
