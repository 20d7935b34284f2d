"""Each section of docs/benchmarks.md: its jobs, its tables and its targets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from benchmarks import encoder, fp8, generation, own_model, qwen, serving, vision
from benchmarks.timing import Target
from qwen4exp.bench.report import report

Job = tuple[Any, ...]
"""A function, and its arguments after `alone`."""
Results = dict[str, Any]
"""By the name of the job. A job that has failed has none."""


@dataclass(frozen=True)
class Section:
    jobs: dict[str, Job]
    tables: Callable[[Results], Iterable[RenderableType]]
    targets: Callable[[Results], Iterable[Target]]
    stage: int = 0
    """The jobs of one stage are on the card together."""
    has_dry_run: bool = False


def _table(rows: dict[str, dict[str, float]]) -> Iterator[Table]:
    columns = [*dict.fromkeys(column for row in rows.values() for column in row)]
    table = Table("", *columns)
    for name, row in rows.items():
        table.add_row(name, *(f"{row[c]:.4g}" if c in row else "" for c in columns))
    yield table


def _one_job(
    measure: Callable[..., Any],
    targets: Callable[[Any], Iterable[Target]],
    tables: Callable[[Any], Iterable[RenderableType]] = _table,
    **settings: Any,
) -> Section:
    return Section(
        {"all": (measure,)},
        lambda results: tables(results["all"]),
        lambda results: targets(results["all"]),
        **settings,
    )


SECTIONS = {
    "generate": Section(
        {", ".join(job): (generation.measure, *job) for job in generation.JOBS},
        lambda results: _table(generation.flat_rows(results)),
        generation.targets,
        has_dry_run=True,
    ),
    "encoder": _one_job(encoder.measure, encoder.targets, has_dry_run=True),
    "own-model": _one_job(own_model.one_token, own_model.one_token_targets),
    "mixed-counts": Section(
        {name: (own_model.traffic, name) for name in ("compiled", "stock")}, _table, lambda _: ()
    ),
    "images": _one_job(vision.measure, vision.targets),
    "qwen4exp": _one_job(qwen.steps, qwen.targets, report, stage=1),
    "serving": _one_job(serving.measure, serving.targets, stage=2),
    "fp8": _one_job(fp8.measure, fp8.targets, stage=2),
}
