"""Print prose and code, as text that a terminal cannot act on."""

import re
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from graphsplit.viewer.repeats import Hunk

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


def print_heading(console: Console, title: str) -> None:
    console.print()
    print_prose(console, plain(title, "bold underline"))


def print_prose(console: Console, text: Text, indent: int = 0, hanging: int = 2) -> None:
    """Wrap at spaces only, so that a long name or path stays whole."""
    breaks, room, start = [], console.width - indent, 0
    for word in re.finditer(r"\S+", text.plain):
        if word.start() > start and cell_len(text.plain[start : word.end()]) > room:
            breaks.append(start := word.start())
            room = console.width - indent - hanging
    for number, line in enumerate(text.divide(breaks)):
        line.rstrip()
        console.print(Text(" " * (indent + hanging * bool(number))) + line, soft_wrap=True)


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
        if hunk.line or hunk.times > 1:
            alike = f"and {hunk.times - 1} more like it" * (hunk.times > 1)
            place = f"line {hunk.line}" if hunk.line else "this one"
            console.print(Text(f"@@ {', '.join(filter(None, (place, alike)))}", "cyan"))
        for line in hunk.lines:
            print_prose(console, Text(printable_lines(line)[0], _DIFF_STYLES[line[0]]), hanging=5)
