"""The parts of a source, which is written "path:line"."""

import re

_SOURCE = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)


def path_and_line(source: str) -> tuple[str, int | None]:
    match = _SOURCE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, None)


def short(source: str | None) -> str:
    """Without its folder, whichever system wrote it."""
    return re.split(r"[/\\]", source or "")[-1]
