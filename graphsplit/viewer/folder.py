"""Find the runs in a dump folder, and choose those to show or to compare."""

import fnmatch
import os
from pathlib import Path

from graphsplit.viewer.diff import are_same
from graphsplit.viewer.reader import DUMP_AGAIN, ViewError, read_run
from graphsplit.viewer.schema import FILE_PATTERN, DumpFolder, RunRecord


def open_dump(path: Path) -> DumpFolder:
    """Read a folder of runs, or the file of one run, and choose the newest run to show."""
    (shown, *others), warnings = _read_runs(path)
    dump = DumpFolder(shown, [], [], warnings)
    for run in others:
        (dump.equal if are_same(run, shown) else dump.different).append(run)
    return dump


def last_two_runs(path: Path) -> tuple[DumpFolder, DumpFolder]:
    """Return a folder's newest run, after the run of the same rank that came before it."""
    (newest, *others), warnings = _read_runs(path)
    earlier = next((run for run in others if run.graphs and run.rank == newest.rank), None)
    if earlier is None:
        raise ViewError(
            f"{path} holds only one run{' of each rank' if newest.rank is not None else ''}",
            "run the model again with the same dump folder, or name another dump after --diff.",
        )
    return DumpFolder(earlier, [], [], []), DumpFolder(newest, [], [], warnings)


def _read_runs(path: Path) -> tuple[list[RunRecord], list[str]]:
    """Return the runs, with the newest that has a graph first, and warnings about the files."""
    runs, failures = [], []
    for file in _run_files(path):
        try:
            runs.append(read_run(file))
        except ViewError as failure:
            failures.append(failure)
    if not any(run.graphs for run in runs):
        if failures:
            raise failures[-1]
        raise ViewError(
            f"{path} holds no graphs: the process ended before it compiled or ran a model",
            f"make sure that the model is called, {DUMP_AGAIN}",
        )
    warnings = [f"{failure.cause}; it is left out" for failure in failures]
    warnings += [
        f"the last line of {run.path} is half written; the rest is read"
        for run in runs
        if run.is_truncated
    ]
    return sorted(runs, key=lambda run: (bool(run.graphs), run.started), reverse=True), warnings


def _run_files(path: Path) -> list[Path]:
    try:
        if path.is_file():
            return [path]
        names = fnmatch.filter(sorted(os.listdir(path)), FILE_PATTERN)
        files = [path / name for name in names if (path / name).is_file()]
    except FileNotFoundError:
        raise ViewError(f"{path} does not exist", f"check the path, or {DUMP_AGAIN}") from None
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise ViewError(cause, "check the path and its permissions.") from None
    if not files:
        raise ViewError(f"{path} holds no dump: it has no {FILE_PATTERN} file", DUMP_AGAIN)
    return files
