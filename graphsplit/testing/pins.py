"""Keep a model's split points and fusions in a text file, for the pytest plugin."""

import hashlib
import itertools
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphsplit.errors import GraphsplitError
from graphsplit.testing.comparison import MismatchError
from graphsplit.testing.structure import fail_on, fusion_differences, report_of, split_differences

__tracebackhide__ = True

_FORMAT = 1
_HEADER = "graphsplit pin, format "
_SECTIONS = ("[split points]", "[fusions]")
_ENTRY = re.compile(r"([1-9]\d{0,5}) +x +(\S.*)")
_MAX_NAME = 100
_REWRITE = "run pytest with --graphsplit-update, then review and commit the file."


class Pin(NamedTuple):
    """The split points and fusions that one file lists."""

    split_points: list[str]
    fusions: list[str]


class Pins:
    """The pins of one test. Each has its own file, so parallel workers never have to merge."""

    def __init__(self, test_file: Path, test_name: str, *, update: bool) -> None:
        self._folder, self._test_name = test_file.with_suffix(".pins"), test_name
        self._update = update
        self._updated: set[Path] = set()

    def __call__(
        self,
        model: Callable[..., Any],
        args: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
        strict: bool = True,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise GraphsplitError(f"a pin's name must be a string that is not empty, not {name!r}.")
        path = self._folder / f"{_file_name(name or self._test_name)}.txt"
        report = report_of(model, args, kwargs, options)
        found = Pin([x.op for x in report.split_points], sorted(x.name for x in report.fusions))
        advice = f"If this is intended, {_REWRITE}"
        if path in self._updated:
            advice = "An earlier call in this test has the same pin. Give each its own `name`."
        elif self._update:
            self._updated.add(path)
            _write(path, found)
        pinned = _read(path)
        differences = split_differences(pinned.split_points, report, strict)
        differences += fusion_differences(pinned.fusions, report)
        fail_on(differences, report, f"The pin is {path}", advice)


def _file_name(name: str) -> str:
    """Return a name that is safe on any file system, and distinct even where case is ignored."""
    safe = re.sub(r"[^a-z0-9_\[\]-]+", "_", name.lower())[:_MAX_NAME]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return name if safe == name else f"{safe}.{digest}"


def _read(path: Path) -> Pin:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        raise MismatchError(f"there is no pin at {path}\nTo make it, {_REWRITE}") from None
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]

    def refuse(number: int, problem: str) -> GraphsplitError:
        return GraphsplitError(f"cannot read {path}:{number}: {problem} To replace it, {_REWRITE}")

    number, header = lines[0] if lines else (1, "")
    if not header.startswith(_HEADER):
        raise refuse(number, f'a pin begins with "{_HEADER}{_FORMAT}".')
    if (version := header.removeprefix(_HEADER)) != str(_FORMAT):
        raise refuse(number, f"it has format {version}, and this graphsplit reads {_FORMAT}.")
    sections: dict[str, list[str]] = {}
    names = None
    for number, line in lines[1:]:
        if line in _SECTIONS and line not in sections:
            names = sections[line] = []
        elif names is not None and (entry := _ENTRY.fullmatch(line)):
            names += [entry[2]] * int(entry[1])
        else:
            raise refuse(number, f'{line!r} is no new section, nor an entry like "4 x demo::op".')
    if missing := [section for section in _SECTIONS if section not in sections]:
        raise refuse(number, f"it ends with no {missing[0]} section.")
    return Pin(*(sections[section] for section in _SECTIONS))


def _write(path: Path, pin: Pin) -> None:
    try:
        if _read(path) == pin:  # Keep its comments and line endings.
            return
    except GraphsplitError:
        path.parent.mkdir(exist_ok=True)
    lines = [f"{_HEADER}{_FORMAT}"]
    for section, names in zip(_SECTIONS, pin, strict=True):
        lines += ["", section, *_entries(names)]
    # Tests on other workers may share the name, and must never read half a file.
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _entries(names: Iterable[str]) -> list[str]:
    return [f"{len([*run])} x {name}" for name, run in itertools.groupby(names)]
