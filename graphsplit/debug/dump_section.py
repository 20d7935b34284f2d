"""The lines of one graph in a dump, with the counts that are written as they grow."""

import atexit
import traceback
from collections import Counter
from dataclasses import asdict
from typing import Any

from graphsplit.debug.dump_file import DumpFile, StoredText, file_in, never_raising
from graphsplit.debug.timing import TapeTimer
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.events import Recorded
from graphsplit.utils.source import name_and_line, source_of_error

_MAX_ERRORS = 16
_sections_with_new_counts: set["DumpSection"] = set()


class DumpSection:
    """The lines of one graph. The graph appears in the dump once it has a line."""

    def __init__(self, subject: Any, mode: str, options: Options, suffix: str) -> None:
        self._options, self._mode = options, mode
        name, self._source = name_and_line(subject)
        self._name = name + suffix
        self._file: DumpFile | None = None
        self._id = 0
        self.preface: dict[str, Any] | None = None
        """A line that is written before the first other line, and not at all without one."""
        self._fallbacks: dict[tuple[Reason, str], list[int]] = {}
        """The number of calls for each fallback, and the number that was last written."""
        self._errors: set[str] = set()
        self._calls, self._warm_up_calls, self._replays = 0, 0, Counter[int]()

    @property
    def is_started(self) -> bool:
        return self._file is not None

    @never_raising
    def write(self, kind: str, **fields: Any) -> None:
        self._started_file().write({"kind": kind, "graph": self._id, **fields})

    def _started_file(self) -> DumpFile:
        if self._file is None:
            self._file = file_in(str(self._options.dump_dir))
            self._id = next(self._file.ids)
            heading = {"mode": self._mode, "name": self._name, "source": self._source}
            options = _as_json(self._options)
            self._file.write({"kind": "graph", "id": self._id, **heading, "options": options})
            if self.preface is not None:
                self._file.write(self.preface | {"graph": self._id})
        return self._file

    def add_error(self, error: BaseException) -> None:
        message = f"{type(error).__name__}: {str(error).strip()}"
        # A caller that retries would grow the dump without end.
        if message not in self._errors and len(self._errors) < _MAX_ERRORS:
            self._errors.add(message)
            stack = StoredText("".join(traceback.format_exception(error)))
            self.write("error", message=message, source=source_of_error(error), traceback=stack)

    def count_call(self, *, is_traffic: bool) -> None:
        self._calls += is_traffic
        self._warm_up_calls += not is_traffic
        _sections_with_new_counts.add(self)

    def count_replay(self, tape: int) -> None:
        self._replays[tape] += 1
        _sections_with_new_counts.add(self)

    def add_fallback(self, reason: Reason, headline: str, calls: int) -> None:
        counts = self._fallbacks.setdefault((reason, headline), [0, -1])
        counts[0] += calls
        _sections_with_new_counts.add(self)
        if counts[1] < 0:
            self.write_counts()

    def write_counts(self) -> None:
        """Write the number of calls, and each fallback whose count has changed."""
        _sections_with_new_counts.discard(self)
        if self._calls or self._warm_up_calls or self._replays:
            replays = [{"tape": tape, "count": count} for tape, count in [*self._replays.items()]]
            self.write("calls", calls=self._calls, warm_up=self._warm_up_calls, replays=replays)
        for (reason, headline), counts in list(self._fallbacks.items()):
            if counts[0] != counts[1]:
                counts[1] = counts[0]
                self.write("fallback", headline=headline, **asdict(reason), calls=counts[0])

    def add_tape(self, event: Recorded) -> int:
        """Write a new tape, time it if the options ask for that, and return its id."""
        number = next(self._started_file().ids)
        self.write(
            "tape",
            id=number,
            graphs="full" if event.is_full_graph else "piecewise",
            tokens=event.bucket,
            inputs=event.inputs,
            seconds=event.seconds,
            pool_bytes=event.pool.size(),
            entries=[*map(asdict, event.entries)],
        )

        def report(replays: int, host: list[float], gpu: list[float] | None) -> None:
            self.write("timing", tape=number, replays=replays, host_us=host, gpu_us=gpu)

        if self._options.dump_timings:
            is_on_gpu = event.device.type == "cuda" and not self._options.simulate
            TapeTimer(event.tape, event.device if is_on_gpu else None, report)
        return number


def _as_json(options: Options) -> dict[str, Any]:
    return options.affecting_code | {
        "split_ops": [target.name for target in options.split_ops],
        "token_dims": {
            str(name): [*dims] if dims[1:] else dims[0] for name, dims in options.token_dims
        },
    }


@atexit.register
def write_new_counts() -> None:
    for section in list(_sections_with_new_counts):
        section.write_counts()
