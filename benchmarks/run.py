"""Measure graphsplit beside eager and its peers, in one run on one card.

    python -m benchmarks.run [--only SECTION ...] [--json FILE]

Exits with status 1 if a target is missed.
"""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich.console import Console, Group, RenderableType
from rich.table import Table

from benchmarks import (
    ablation,
    cases,
    drafts,
    fp8,
    gdn,
    indexer,
    modes,
    qwen,
    serving,
    starting,
    viewer,
)
from qwen4exp.bench.report import report

TOKENS = (1, 16, 256, 2048)
SIZES = (2048, 1536, 1024, 512, 256, 128, 64, 32, 16, 8)
ORDERS = {"largest alone": SIZES[:1], "largest first": SIZES, "smallest first": SIZES[::-1]}
DEPTHS = (32, 100, 320)

Job = tuple[Any, ...]
SECTIONS: dict[str, dict[str, Job]] = {
    "steps": {f"decoder, tokens={tokens}": (cases.decoder_steps, tokens) for tokens in TOKENS},
    "modes": {"decoder, every mode": (modes.one_token,)},
    "ready": {"breakable": (modes.ready,)},
    "traffic": {name: (modes.traffic, name) for name in ("compiled", "breakable", "stock")},
    "llama": {"Llama 1B, tokens=1": (cases.llama_steps,)},
    "memory": {order: (cases.memory, sizes) for order, sizes in ORDERS.items()},
    "splitting": {f"{layers} layers": (cases.splitting, layers) for layers in DEPTHS},
    "start": {name: (starting.cold_and_warm, name) for name in starting.DECODERS},
    "qwen4exp-start": {mode: (starting.cold_and_warm, mode) for mode in starting.MODES},
    "viewer": {f"{layers} layers": (viewer.measure, layers) for layers in (48, 480)},
    "qwen4exp": {"bench": (qwen.steps,)},
    "passes": {"bench": (ablation.measure,)},
    "drafts": {"bench": (drafts.measure,)},
    "indexer": {"bench": (indexer.measure,)},
    "fp8-experts": {"bench": (fp8.experts,)},
    "fp8-accuracy": {"bench": (fp8.indexer_accuracy,)},
    "serving": {"bench": (serving.measure,)},
    "serving-idle": {"bench": (serving.idle,)},
    "gdn": {name: (gdn.compare, *sizes) for name, sizes in gdn.CASES.items()},
    "loading": {"four layers": (qwen.loading,)},
}
# These compile while they are timed, or fill the card, so each job gets the machine to itself.
SOLITARY = {
    "start",
    "qwen4exp-start",
    "qwen4exp",
    "passes",
    "drafts",
    "fp8-experts",
    "fp8-accuracy",
    "serving",
    "serving-idle",
}
# The sections of one job on the bench preset, each with what works out its targets.
TARGETS: dict[str, Callable[[Any], Iterator[tuple[str, float, str, float]]]] = {
    "qwen4exp": qwen.targets,
    "passes": ablation.targets,
    "drafts": drafts.targets,
    "indexer": indexer.targets,
    "fp8-experts": fp8.targets,
    "serving": serving.targets,
    "serving-idle": serving.idle_targets,
}
WITHOUT_GPU = ("splitting", "loading", "viewer")


def _run_job(name: Any, job: Job, ready: Any, turns: list[Any], side_by_side: bool) -> Any:
    """`turns` are set when it is this job's turn, the next one's, and when all have had theirs."""

    @functools.cache
    def wait_for_turn() -> None:
        ready.wait()
        turns[0].wait()

    @contextmanager
    def alone() -> Iterator[None]:
        wait_for_turn()
        yield

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
        os.environ["GRAPHSPLIT_CACHE_DIR"] = cache
        if side_by_side:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        try:
            result = job[0](alone, *job[1:])
            print(name, json.dumps(result), file=sys.stderr, flush=True)
            return result
        finally:
            wait_for_turn()  # After a failure, the others still get to measure.
            turns[1].set()
            turns[2].wait()  # Even a process that is exiting would disturb the others.


def run_jobs(jobs: dict[Any, Job]) -> dict[Any, Any]:
    """Compiling takes most of the time, so jobs prepare side by side and measure one by one."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, turns = manager.Barrier(len(jobs)), [manager.Event() for _ in range(len(jobs) + 1)]
        turns[0].set()
        futures = {
            name: pool.submit(
                _run_job, name, job, ready, [*turns[i : i + 2], turns[-1]], len(jobs) > 1
            )
            for i, (name, job) in enumerate(jobs.items())
        }
        failures = [error for future in futures.values() if (error := future.exception())]
    if failures:
        raise ExceptionGroup("a benchmark failed", failures)  # type: ignore[type-var]
    return {name: future.result() for name, future in futures.items()}


def measure(sections: list[str]) -> dict[str, dict[str, Any]]:
    jobs = {(s, name): job for s in sections for name, job in SECTIONS[s].items()}
    batches = [{key: job for key, job in jobs.items() if key[0] not in SOLITARY}]
    batches += [{key: job} for key, job in jobs.items() if key[0] in SOLITARY]
    results: dict[str, dict[str, Any]] = {section: {} for section in sections}
    for batch in filter(None, batches):
        for (section, name), result in run_jobs(batch).items():
            results[section][name] = result
    return results


def targets(results: dict[str, dict[str, Any]]) -> Iterator[tuple[str, float, str, float]]:
    if steps := results.get("steps", {}).get("decoder, tokens=1"):
        ours = steps["graphsplit"]["ms"]
        yield "one token, speed over eager", steps["eager"]["ms"] / ours, "at least", 5
        yield "one token, speed over stock", steps["stock"]["ms"] / ours, "at least", 1.4
    if every_mode := results.get("modes", {}).get("decoder, every mode"):
        for ours, peer, bound in (
            ("breakable", "breakable-cuda-graphs", 1),
            ("compiled, full", "stock", 2.5),
            ("compiled, full", "stock, whole model", 1),
        ):
            speed = every_mode[peer]["ms"] / every_mode[ours]["ms"]
            yield f"{ours}: speed over {peer}", speed, "at least", bound
    if ready := results.get("ready"):
        slowest = max(ready["breakable"]["sizes"].values())
        yield "breakable, slowest size to get ready, over 0.5 s", slowest / 0.5, "at most", 1
    yield from starting.targets(results)
    if views := results.get("viewer"):
        yield "48 layers in the terminal, over 1 s", views["48 layers"]["terminal, s"], "at most", 1
        yield (
            "480 layers in the browser, over 2 s",
            views["480 layers"]["page, s"] / 2,
            "at most",
            1,
        )
    if memory := results.get("memory"):
        for kind in ("allocator", "device"):
            ratio = memory["largest first"][kind] / memory["largest alone"][kind]
            yield f"ten sizes over the largest alone, {kind} memory", ratio, "at most", 1.3
    if splitting := results.get("splitting"):
        ratio = splitting["320 layers"] / splitting["32 layers"] / 10
        yield "splitting time per layer, 320 layers over 32", ratio, "at most", 1.3
    for section, own_targets in TARGETS.items():
        if section in results:
            yield from own_targets(results[section]["bench"])
    for name, row in results.get("gdn", {}).items():
        bound = 1 if name.startswith("decode") else 1.2
        yield (
            f"GDN {name}, over flash-linear-attention",
            row["ours"] / row["peer"],
            "at most",
            bound,
        )
    if row := results.get("loading", {}).get("four layers"):
        shards = (row["peak, GB"] - row["kept, GB"]) / row["shard, GB"]
        yield "loading, host memory above the weights, over one shard", shards, "at most", 1


def _table_of(title: str, rows: dict[str, dict[str, float]], style: str) -> Table:
    table = Table(title, *next(iter(rows.values())))
    for name, row in rows.items():
        table.add_row(name, *(format(figure, style) for figure in row.values()))
    return table


def tables(results: dict[str, dict[str, Any]]) -> Iterator[RenderableType]:
    if steps := results.get("steps", {}) | results.get("modes", {}) | results.get("llama", {}):
        table = Table("case", "path", "ms", "quartiles", "over eager", "graphs", "error")
        for case, paths in steps.items():
            for path, row in paths.items():
                speed = paths["eager"]["ms"] / row["ms"]
                quartiles = "{:.2f}-{:.2f}".format(*row["quartiles"])
                figures = f"{row['ms']:.2f} {quartiles} {speed:.2f}x {row['graphs']}"
                table.add_row(case, path, *figures.split(), f"{row['error']:.3f}")
            table.add_section()
        yield table
    if "ready" in results:
        table, row = Table("breakable, ready for", "seconds"), results["ready"]["breakable"]
        for size, seconds in row["sizes"].items():
            table.add_row(f"{size} tokens", f"{seconds:.2f}")
        table.add_row("the padding check", f"{row['padding check']:.2f}")
        yield table
    for section in ("traffic", "gdn", "loading", "start", "qwen4exp-start", "viewer"):
        if rows := results.get(section):
            yield _table_of(section, rows, ".2f")
    for section in ("drafts", "indexer", "fp8-experts", "fp8-accuracy", "serving", "serving-idle"):
        if section in results:
            yield _table_of(section, results[section]["bench"]["rows"], ".4g")
    if "qwen4exp" in results:
        yield from report(results["qwen4exp"]["bench"], profiles=True)
    if "passes" in results:
        yield ablation.table(results["passes"]["bench"])
    if "memory" in results:
        table = Table("sizes recorded", "allocator, MiB", "device, MiB")
        for order, row in results["memory"].items():
            table.add_row(order, f"{row['allocator']:.0f}", f"{row['device']:.0f}")
        yield table
    if "splitting" in results:
        table = Table("splitting", "seconds")
        for name, seconds in results["splitting"].items():
            table.add_row(name, f"{seconds:.2f}")
        yield table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not has_gpu and not set(arguments.only) <= set(WITHOUT_GPU):
        parser.error(
            f"there is no GPU here. Only `--only {' '.join(WITHOUT_GPU)}` runs without one."
        )

    results = measure(arguments.only)
    setup = f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, torch {torch.__version__}"
    if "llama" in results:
        setup += f", transformers {version('transformers')}"
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, **results}, indent=2))
    verdicts, all_met = Table("target", "measured", "bound", "met"), True
    for name, value, direction, bound in targets(results):
        met = value >= bound if direction == "at least" else value <= bound
        verdicts.add_row(name, f"{value:.2f}x", f"{direction} {bound}x", "yes" if met else "NO")
        all_met &= met
    Console(width=120).print(Group(setup, *tables(results), verdicts))
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
