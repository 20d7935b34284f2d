"""Measure graphsplit beside eager and its peers, in one run on one card.

    python -m benchmarks.run [--only SECTION ...] [--jobs NAME ...] [--dry-run] [--json FILE]
                             [--chart FILE]

Exits with status 1 if a job fails or a target is missed.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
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

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "GRAPHSPLIT_CACHE_DIR")


def _run_job(
    key: Key, job: Job, cache: str, place: int, ready: list[Event], done: list[Event]
) -> Any:
    @functools.cache
    def wait_for_turn() -> None:
        ready[place].set()
        for event in (*ready, *done[:place]):
            event.wait()

    @contextmanager
    def alone() -> Iterator[None]:
        wait_for_turn()
        yield

    for variable in _CACHES:
        os.environ[variable] = cache
    if len(ready) > 1:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    start = time.perf_counter()
    try:
        with torch.no_grad():
            result = job[0](alone, *job[1:])
        # A run that is cut short still leaves its figures.
        at = f"{time.perf_counter() - start:.0f} s"
        print(*key, at, json.dumps(result), sep=" | ", file=sys.stderr, flush=True)
        torch.compiler.reset()  # Compiled code keeps the weights alive.
        gc.collect()
        torch.cuda.empty_cache()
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


def _run_stage(jobs: dict[Key, Job], caches: str) -> dict[Key, Future[Any]]:
    """Compiling takes most of the time, so jobs prepare side by side and measure one by one."""
    context, futures = multiprocessing.get_context("spawn"), {}
    pools: list[ProcessPoolExecutor] = []
    with context.Manager() as manager:
        ready, done = ([manager.Event() for _ in jobs] for _ in range(2))
        for place, (key, job) in enumerate(jobs.items()):
            # A pool for each, since one dead process ends all the jobs of its pool.
            pools.append(pool := ProcessPoolExecutor(1, context))
            # Jobs that report a cold start begin with empty caches. Those after `qwen4exp` report
            # none, and find its kernels compiled.
            cache = os.path.join(caches, "qwen4exp" if SECTIONS[key[0]].stage else str(place))
            futures[key] = future = pool.submit(_run_job, key, job, cache, place, ready, done)
            future.add_done_callback(functools.partial(_step_aside, ready[place], done[place]))
        # A process takes seconds to exit, so they do that side by side too.
        with ThreadPoolExecutor(len(pools)) as threads:
            threads.map(ProcessPoolExecutor.shutdown, pools)
    return futures


def measure(jobs: dict[Key, Job]) -> dict[str, dict[str, Any]]:
    """Return the results by section and job. Print the error of a job that fails, and go on."""
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for stage in sorted({SECTIONS[section].stage for section, _ in jobs}):
            own = {key: job for key, job in jobs.items() if SECTIONS[key[0]].stage == stage}
            for (section, name), future in _run_stage(own, caches).items():
                if (error := future.exception()) is None:
                    results.setdefault(section, {})[name] = future.result()
                else:
                    traceback.print_exception(error)
    return results


def _chosen_jobs(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[Key, Job]:
    able = [name for name, section in SECTIONS.items() if section.has_dry_run]
    sections = arguments.only or (able if arguments.dry_run else SECTIONS)
    jobs = {(s, name): job for s in sections for name, job in SECTIONS[s].jobs.items()}
    if arguments.jobs:
        names = [*dict.fromkeys(name for _, name in jobs)]
        if unknown := set(arguments.jobs) - set(names):
            parser.error(f"--jobs takes {names} in these sections, not {sorted(unknown)}.")
        jobs = {key: job for key, job in jobs.items() if key[1] in arguments.jobs}
    if arguments.chart and "generate" not in sections:
        parser.error("--chart draws `generate`. Add it to --only.")
    if arguments.dry_run:
        if not set(sections) <= set(able):
            parser.error(f"only `--only {' '.join(able)}` has a dry run.")
        return {
            key: (functools.partial(job[0], dry_run=True), *job[1:]) for key, job in jobs.items()
        }
    if not torch.cuda.is_available():
        parser.error("there is no GPU here. --dry-run checks some sections without one.")
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS))
    parser.add_argument("--jobs", nargs="+", metavar="NAME", help="only these rows of a section")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU; times mean nothing")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw `generate` in this file")
    arguments = parser.parse_args()

    results = measure(jobs := _chosen_jobs(parser, arguments))
    on_gpu = torch.cuda.is_available() and not arguments.dry_run
    setup = f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}"
    if arguments.dry_run:
        setup = f"A dry run, whose times mean nothing: {setup}"
    setup += f", transformers {version('transformers')}"
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, **results}, indent=2))
    tables = [x for name, rows in results.items() for x in (name, *SECTIONS[name].tables(rows))]
    failed = [
        f"{section}: {name}" for section, name in jobs if name not in results.get(section, ())
    ]
    verdicts, all_met = Table("target", "measured", "bound", "met"), not failed
    for name in failed:
        verdicts.add_row(name, "failed", "", "NO")
    for section, rows in results.items():
        for name, value, direction, bound in SECTIONS[section].targets(rows):
            if arguments.dry_run and "speed" in name:
                continue
            met = value >= bound if direction == "at least" else value <= bound
            verdicts.add_row(name, f"{value:.2f}x", f"{direction} {bound}x", "yes" if met else "NO")
            all_met &= met
    Console(width=120).print(Group(setup, *tables, verdicts))
    if arguments.chart:
        chart.draw(results.get("generate", {}), setup, arguments.chart)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
