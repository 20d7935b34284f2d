"""Open a folder of runs, and choose the one to show."""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path

from graphsplit.viewer.errors import ViewError
from graphsplit.viewer.reading import DUMP_AGAIN, FILE_PATTERN, read_run
from graphsplit.viewer.records import Run


@dataclass(frozen=True)
class Dump:
    run: Run
    """The one that is shown."""
    equal: list[Run]
    """Other runs that were cut and fused as it was, with the same problems."""
    different: list[list[Run]]
    """The rest, with equal ones together, newest first."""
    warnings: list[str]


def open_dump(path: Path) -> Dump:
    """`path` is a folder, or the file of one run."""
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
        if run.cut_short
    ]
    groups: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (bool(run.graphs), run.started), reverse=True):
        groups.setdefault(_structure(run), []).append(run)
    (shown, *equal), *different = groups.values()
    return Dump(shown, equal, different, warnings)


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


def _structure(run: Run) -> str:
    """Leaves out times, tapes and texts, which differ between ranks that do the same."""
    return repr(
        [
            (
                graph.mode,
                graph.name,
                graph.cuts,
                graph.fusions,
                graph.near_misses,
                [each.source for each in graph.graph_breaks],
                [(each.headline, each.cause) for each in graph.fallbacks],
                [each.message for each in graph.errors],
            )
            for graph in run.graphs
        ]
    )
