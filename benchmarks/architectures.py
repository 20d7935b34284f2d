"""Each architecture of the zoo in every mode, beside eager and stock `reduce-overhead`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich.console import RenderableType
from rich.table import Table
from torch import Tensor

import graphsplit
from benchmarks import cases, trials
from benchmarks.trials import Rows, Trial
from benchmarks.zoo import ARCHITECTURES, SMALL, Specimen, tensors_of

MEASURING_SECONDS = 2
# Stock warms up, records and then replays; a sliding window does so for each position.
WARM_UP_ROUNDS = 3
MAX_ERRORS = {torch.bfloat16: cases.MAX_RELATIVE_ERROR, torch.float32: 1e-3}
OURS = ("breakable", "breakable, full", "compiled", "compiled, full")

Arguments = dict[str, Any]


class Contender(Trial):
    """One way to call a model."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def run(self, specimen: Specimen, calls: list[Arguments]) -> list[dict[str, Tensor]]:
        specimen.reset()
        return [tensors_of(self._call(**arguments)) for arguments in calls]

    def check(self, specimen: Specimen, calls: list[Arguments]) -> None:
        """On values that it has not seen, so that a frozen input would show."""
        wanted = Contender(specimen.model).run(specimen, calls)
        before = graphsplit.stats()
        got = self.run(specimen, calls)
        self.row["replays"] = (graphsplit.stats().replays - before.replays) / len(calls)
        self.row["fallbacks"] = (graphsplit.stats().fallbacks - before.fallbacks) / len(calls)
        errors = [
            cases.relative_error(ours[name], eagers[name])
            for ours, eagers in zip(got, wanted, strict=True)
            for name in eagers
        ]
        if not all(error < MAX_ERRORS[specimen.model.dtype] for error in errors):
            raise RuntimeError(f"results differ from eager: {errors}")
        self.row["error"] = max(errors)

    def step(self, calls: Iterator[Arguments]) -> None:
        if not self.has_failed:
            try:
                self._call(**next(calls))
            except Exception as error:
                self.fail(error)


def _contenders(specimen: Specimen, dry_run: bool) -> dict[str, Contender]:
    model, contenders = specimen.model, {"eager": Contender(specimen.model)}
    options: dict[str, Any] = {"split_ops": specimen.split_ops}
    if dry_run:
        options |= trials.DRY_OPTIONS
    for mode in ("breakable", "compiled"):
        contenders[mode] = Contender(graphsplit.wrap(model, mode, **options))
        # As stock has it: one graph, and outputs that last until the next call.
        whole = graphsplit.wrap(model, mode, graphs="full", borrow_outputs=True, **options)
        contenders[f"{mode}, full"] = Contender(whole)
    with contenders["breakable"].noting_trouble():
        specimen.reset()
        watched = graphsplit.wrap(model, "breakable", **options)
        report = graphsplit.explain(watched, **specimen.new_arguments())
        contenders["breakable"].row["split points"] = len(report.split_points)
    # Last, since a capture of stock's that fails can leave CUDA unusable.
    stock = functools.partial(torch.compile, backend="eager")
    contenders["stock"] = Contender((stock if dry_run else cases.COMPILERS["stock"])(model.forward))
    return contenders


def measure(alone: cases.Alone, name: str, dry_run: bool = False) -> Rows:
    """A dry run takes the same steps on the CPU, with simulated graphs and without Inductor."""
    torch.set_num_threads(1)  # The other cores have jobs of their own.
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    specimen = Specimen(architecture, SMALL, "cpu" if dry_run else "cuda", architecture.dtype)
    calls, fresh_calls = (
        [specimen.new_arguments() for _ in range(cases.STEPS_PER_ROUND)] for _ in range(2)
    )
    with torch.inference_mode():  # As in `cases.compare`.
        contenders = _contenders(specimen, dry_run)
        for contender in contenders.values():
            with contender.noting_trouble():
                for _ in range(WARM_UP_ROUNDS):
                    contender.run(specimen, calls)
                contender.check(specimen, fresh_calls)
        steps = {
            path: functools.partial(contender.step, itertools.cycle(calls))
            for path, contender in contenders.items()
        }
        times: Rows = {}
        with contenders["eager"].noting_trouble():
            times = cases.time_in_turns(steps, specimen.reset, alone, MEASURING_SECONDS)
    return {
        path: contender.row | ({} if contender.has_failed else times.get(path, {}))
        for path, contender in contenders.items()
    }


def _ms(rows: Rows, path: str) -> float | None:
    return rows.get(path, {}).get("ms")


def _speed_over_stock(rows: Rows) -> float | None:
    """Of the fastest of our paths."""
    ours, stock = [ms for path in OURS if (ms := _ms(rows, path))], _ms(rows, "stock")
    return stock / min(ours) if ours and stock else None


def targets(results: dict[str, Rows]) -> Iterator[cases.Target]:
    measured = [_ms(rows, path) is not None for rows in results.values() for path in OURS]
    yield (
        "our paths that match eager, over all of them",
        sum(measured) / len(measured),
        "at least",
        1,
    )
    for name, rows in results.items():
        if speed := _speed_over_stock(rows):
            yield f"{name}: speed of the best path over stock", speed, "at least", 1


def _cell(row: dict[str, Any]) -> str:
    if "ms" not in row:
        return "failed"
    return f"{row['ms']:.2f} ({row['graphs']}){'*' if row['fallbacks'] else ''}"


def tables(results: dict[str, Rows]) -> Iterator[RenderableType]:
    paths = ("eager", "stock", *OURS)
    caption = "ms (graph launches); * had fallbacks"
    table = Table("architecture", "splits", *paths, "over stock", caption=caption)
    for name, rows in results.items():
        counts = {str(row["split points"]) for row in rows.values() if "split points" in row}
        cells, speed = [_cell(rows.get(path, {})) for path in paths], _speed_over_stock(rows)
        table.add_row(name, "/".join(sorted(counts)), *cells, f"{speed:.2f}x" if speed else "")
    yield table
    for name, rows in results.items():
        yield from trials.notes(name, rows)
