"""Code and diffs. Lines are neither wrapped nor cropped, so that they can be piped and copied."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from graphsplit.viewer.hunks import Hunk
from graphsplit.viewer.terminal.wording import plain, printable_lines

_DIFF_STYLES = {"+": "green", "-": "red", " ": "dim"}
# Pygments takes about a second for this many characters.
_MOST_TO_HIGHLIGHT = 200_000


def print_heading(console: Console, title: str) -> None:
    console.print()
    console.print(plain(title, "bold underline"))


def print_code(console: Console, code: str, *, python: bool = True) -> None:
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
