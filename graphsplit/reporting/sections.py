"""The lines that both modes write: a graph's heading, its passes, tapes, fallbacks and errors."""

import atexit
import functools
import traceback
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from graphsplit.base.source import name_and_line, source_of_error
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.fusion.discovery import Passes
from graphsplit.fusion.rewrite import FusionNotes, Rewriting
from graphsplit.reporting.files import DumpFile, Text, file_in, never_raising
from graphsplit.reporting.rendering import graph_text
from graphsplit.reporting.timing import TimedTape
from graphsplit.runtime.journal import Recorded
from graphsplit.runtime.log import Log
from graphsplit.runtime.tape import Tape

_ENTRY_NAMES = {"input": "input", "result": "result", "back": "input, back"}
_MAX_ERRORS = 16
_with_fallbacks: "weakref.WeakSet[Section]" = weakref.WeakSet()


class TapeLog(Log):
    """Finds the steps that each entry of a tape runs."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []
        self._pending: list[int] = []
        self._eager_name: str | None = None

    def note_step(self, position: int, eager_name: str | None = None) -> None:
        if position not in self._pending[-1:]:
            self._pending.append(position)
        self._eager_name = eager_name

    def taped(self, kind: str, name: str = "") -> None:
        steps: list[int] = []
        if kind == "graph":
            name, steps = "graph", self._pending
        elif kind == "call" and self._eager_name is not None:
            name, steps = self._eager_name, self._pending[-1:]
        elif kind != "copy":
            kind, name = "other", "views" if kind == "other" else "token count or outputs"
        if steps:
            self._pending, self._eager_name = [], None
        self.entries.append({"kind": kind, "name": _ENTRY_NAMES.get(name, name), "steps": steps})


class Section:
    """The lines of one graph. It is in the dump from its first line on."""

    def __init__(self, subject: Any, mode: str, options: Options) -> None:
        self._options, self._mode = options, mode
        self._name, self._source = name_and_line(subject)
        self._file: DumpFile | None = None
        self._id = 0
        self.preface: dict[str, Any] | None = None
        """A line that is worth writing only if there is another."""
        self._fallbacks: dict[tuple[Reason, str], list[int]] = {}
        """How many calls there were, and how many the dump knows of."""
        self._errors: set[str] = set()

    @property
    def is_started(self) -> bool:
        return self._file is not None

    @never_raising
    def write(self, kind: str, **fields: Any) -> None:
        if self._file is None:
            self._file = file_in(str(self._options.dump_dir))
            self._id = next(self._file.ids)
            heading = {"mode": self._mode, "name": self._name, "source": self._source}
            options = _as_json(self._options)
            self._file.write({"kind": "graph", "id": self._id, **heading, "options": options})
            if self.preface is not None:
                self._file.write(self.preface | {"graph": self._id})
        self._file.write({"kind": kind, "graph": self._id, **fields})

    @never_raising
    def add_error(self, error: BaseException) -> None:
        message = f"{type(error).__name__}: {str(error).strip()}"
        # A caller that retries would grow the dump without end.
        if message not in self._errors and len(self._errors) < _MAX_ERRORS:
            self._errors.add(message)
            stack = Text("".join(traceback.format_exception(error)))
            self.write("error", message=message, source=source_of_error(error), traceback=stack)

    def add_fallback(self, reason: Reason, headline: str, calls: int) -> None:
        counts = self._fallbacks.setdefault((reason, headline), [0, -1])
        counts[0] += calls
        _with_fallbacks.add(self)
        # A line for each call would grow without end.
        if counts[0] > counts[1] and (counts[0] <= 16 or counts[0] >= 2 * counts[1]):
            self.write_fallbacks()

    def write_fallbacks(self) -> None:
        for (reason, headline), counts in list(self._fallbacks.items()):
            if counts[0] != counts[1]:
                counts[1] = counts[0]
                self.write("fallback", headline=headline, **asdict(reason), calls=counts[0])

    @never_raising
    def add_tape(self, log: TapeLog, tape: Tape, call: Recorded, device: torch.device) -> Tape:
        if self._file is None:
            return tape
        number = next(self._file.ids)
        self.write(
            "tape",
            id=number,
            graphs="full" if call.is_full else "piecewise",
            tokens=call.size,
            inputs=call.inputs,
            seconds=call.seconds,
            pool_bytes=call.pool.size(),
            entries=log.entries,
        )
        if not self._options.dump_timings:
            return tape

        def report(replays: int, host: list[float], gpu: list[float] | None) -> None:
            self.write("timing", tape=number, replays=replays, host_us=host, gpu_us=gpu)

        is_on_gpu = device.type == "cuda" and not self._options.simulate
        return TimedTape(tape, device if is_on_gpu else None, report)


def fusion_fields(notes: FusionNotes) -> dict[str, Any]:
    return {
        "fusions": [*map(asdict, notes.fusions)],
        "near_misses": [*map(asdict, notes.near_misses)],
    }


def watched(passes: Passes, scope: str | None, tell: Callable[[dict[str, Any]], None]) -> Passes:
    """The same passes, for one graph. `tell` gets the fields of a line for each that has run."""
    texts: list[Text | None] = []

    def run(name: str, rewriting: Rewriting) -> None:
        render = never_raising(functools.partial(graph_text, rewriting.graph))
        before = texts.pop() if texts else render()
        try:
            passes[name](rewriting)
        finally:
            texts.append(after := render())
            if before and after:
                tell({"name": name, "scope": scope, "before": before, "after": after})

    return {name: functools.partial(run, name) for name in passes}


def _as_json(options: Options) -> dict[str, Any]:
    return options.affecting_code | {
        "split_ops": [target.name for target in options.split_ops],
        "token_dims": {str(name): dim for name, dim in options.token_dims},
    }


@atexit.register
def _write_last_counts() -> None:
    for section in list(_with_fallbacks):
        section.write_fallbacks()
