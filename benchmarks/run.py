"""Measure graphsplit beside eager and its peers, in one run on one card.

    python -m benchmarks.run [--only SECTION ...] [--jobs NAME ...] [--cases NAME ...]
                             [--dry-run] [--json FILE] [--chart FILE]

Exits with status 1 if a target is missed.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import Any

import torch
from rich.console import Console, Group
from rich.table import Table

from benchmarks import chart
from benchmarks.sections import SECTIONS, Job

Key = tuple[str, str]
"""A section, and one of its jobs."""


def _run_job(key: Key, job: Job, place: int, ready: list[Event], done: list[Event]) -> Any:
    @functools.cache
    def wait_for_turn() -> None:
        ready[place].set()
        for event in (*ready, *done[:place]):
            event.wait()

    @contextmanager
    def alone() -> Iterator[None]:
        wait_for_turn()
        yield

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
        os.environ["GRAPHSPLIT_CACHE_DIR"] = cache
        if len(ready) > 1:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        try:
            result = job[0](alone, *job[1:])
            print(key, json.dumps(result), file=sys.stderr, flush=True)
            return result
        finally:
            ready[place].set()  # After a failure, the others still get to measure.
            done[place].set()
            for event in done:  # Even a process that is exiting would disturb the others.
                event.wait()


def _step_aside(ready: Event, done: Event, _: Future[Any]) -> None:
    """A process that has died cannot do this itself."""
    ready.set()
    done.set()


def run_jobs(jobs: dict[Key, Job]) -> dict[Key, Future[Any]]:
    """Compiling takes most of the time, so jobs prepare side by side and measure one by one."""
    context, futures = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, ExitStack() as pools:
        ready, done = ([manager.Event() for _ in jobs] for _ in range(2))
        for place, (key, job) in enumerate(jobs.items()):
            # A pool for each, since one dead process ends all the jobs of its pool.
            pool = pools.enter_context(ProcessPoolExecutor(1, context))
            futures[key] = future = pool.submit(_run_job, key, job, place, ready, done)
            future.add_done_callback(functools.partial(_step_aside, ready[place], done[place]))
    return futures


def measure(jobs: dict[Key, Job]) -> dict[str, dict[str, Any]]:
    batches = [{key: job for key, job in jobs.items() if not SECTIONS[key[0]].is_solitary}]
    batches += [{key: job} for key, job in jobs.items() if SECTIONS[key[0]].is_solitary]
    results: dict[str, dict[str, Any]] = {section: {} for section, _ in jobs}
    for batch in filter(None, batches):
        failures = []
        for (section, name), future in run_jobs(batch).items():
            if (error := future.exception()) is None:
                results[section][name] = future.result()
            elif result_of_failure := SECTIONS[section].result_of_failure:
                results[section][name] = result_of_failure(error)
            else:
                failures.append(error)
        if failures:
            raise BaseExceptionGroup("a benchmark failed", failures)
    return results


def _chosen_jobs(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[Key, Job]:
    sections = {name: SECTIONS[name] for name in arguments.only}
    jobs = {(s, name): job for s, section in sections.items() for name, job in section.jobs.items()}
    if arguments.jobs:
        names = [name for s, name in jobs if sections[s].has_separate_jobs]
        if unknown := set(arguments.jobs) - set(names):
            parser.error(f"--jobs takes {names} in these sections, not {sorted(unknown)}.")
        jobs = {key: job for key, job in jobs.items() if key[1] in arguments.jobs}
    if arguments.cases:
        names = [name for section in sections.values() for name in section.case_names]
        if unknown := set(arguments.cases) - set(names):
            parser.error(f"--cases takes {names} in these sections, not {sorted(unknown)}.")
        for key, job in jobs.items():
            if chosen := [name for name in sections[key[0]].case_names if name in arguments.cases]:
                jobs[key] = (functools.partial(job[0], names=chosen), *job[1:])
    if arguments.dry_run:
        able = [name for name, section in SECTIONS.items() if section.has_dry_run]
        if not sections.keys() <= set(able):
            parser.error(f"only `--only {' '.join(able)}` has a dry run.")
        return {
            key: (functools.partial(job[0], dry_run=True), *job[1:]) for key, job in jobs.items()
        }
    able = [name for name, section in SECTIONS.items() if not section.needs_gpu]
    if not torch.cuda.is_available() and not sections.keys() <= set(able):
        parser.error(f"there is no GPU here. Only `--only {' '.join(able)}` runs without one.")
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--jobs", nargs="+", metavar="NAME", help="only these rows of a section")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="only these contenders of a job")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU; times mean nothing")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw `decode` in this file")
    arguments = parser.parse_args()
    if arguments.chart and "decode" not in arguments.only:
        parser.error("--chart draws `decode`. Add it to --only.")

    results = measure(_chosen_jobs(parser, arguments))
    on_gpu = torch.cuda.is_available() and not arguments.dry_run
    setup = f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}"
    if arguments.dry_run:
        setup = f"A dry run, whose times mean nothing: {setup}"
    if results.keys() & {"llama", "decode", "generate", "encoder", "hybrid", "architectures"}:
        setup += f", transformers {version('transformers')}"
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, **results}, indent=2))
    tables = [table for name, rows in results.items() for table in SECTIONS[name].tables(rows)]
    verdicts, all_met = Table("target", "measured", "bound", "met"), True
    for section, rows in results.items():
        for name, value, direction, bound in SECTIONS[section].targets(rows):
            if arguments.dry_run and "speed" in name:
                continue
            met = value >= bound if direction == "at least" else value <= bound
            verdicts.add_row(name, f"{value:.2f}x", f"{direction} {bound}x", "yes" if met else "NO")
            all_met &= met
    Console(width=120).print(Group(setup, *tables, verdicts))
    if arguments.chart:
        chart.draw(results["decode"], setup, arguments.chart)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
