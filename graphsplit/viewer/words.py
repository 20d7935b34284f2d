"""Numbers, names and sources as words, for the terminal and the page alike."""

import re
from collections.abc import Iterable, Sequence

_SOURCE = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)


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


def path_and_line(source: str) -> tuple[str, int | None]:
    """Split a source, which is written "path:line"."""
    match = _SOURCE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, None)


def short_source(source: str | None) -> str:
    """Return a source without its folder, whichever system wrote it."""
    return re.split(r"[/\\]", source or "")[-1]


def graph_names(ids: Sequence[object]) -> str:
    return f"graph{'s' if len(ids) > 1 else ''} {some(ids, 4)}"


def tape_size(tokens: int | None, inputs: str) -> str:
    return inputs if tokens is None else count(tokens, "token")
