"""Numbers in words, and strings that are safe to print."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Names and code are the user's: a terminal must not act on anything in them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line.removesuffix("\r").expandtabs(4)) for line in text.split("\n")]


def plain(text: str, style: str = "") -> Text:
    """rich reads a `str` as markup, and a `Text` as it is."""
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
    words = list(map(str, names))
    rest = len(words) - most
    return ", ".join(words[:most]) + (f" and {rest} more" if rest > 0 else "")


def table(*headings: str) -> Table:
    """A heading that starts with ">" has numbers under it."""
    made = Table(box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        made.add_column(
            plain(heading.removeprefix(">")),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    return made


def add_row(to: Table, *cells: str | Text) -> None:
    to.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
