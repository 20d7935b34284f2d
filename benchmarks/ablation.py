"""What each pass does for Qwen4Exp: an engine for each choice of passes, all timed in turns."""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from rich.table import Table

from benchmarks.cases import Alone
from benchmarks.engines import MODES, decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.bench.timers import kernel_profile, median_ms
from qwen4exp.model.presets import PRESETS

PASSES = {"gate": "qwen4exp::qsa_gated", "residual": "qwen4exp::ple_added"}
PASSES["tail"] = "qwen4exp::moe_tail"
CHOICES = {"none": [], **{name: [each] for name, each in PASSES.items()}, "all": [*PASSES.values()]}
TOKENS, BATCHES, ROUNDS = 1024, (1, 16), 15
# The residual saves one launch of hundreds, which is less than two equal engines differ by.
RESOLUTION = 1.01

Rows = dict[str, dict[str, Any]]


def measure(alone: Alone, preset: str = "bench", **options: Any) -> dict[str, Rows]:
    """By workload, and then by mode and passes."""
    model = random_model(PRESETS[preset], **options)
    device = model.embed_tokens.weight.device
    engines = {}
    for mode in MODES:
        for choice, passes in CHOICES.items():
            print(f"Preparing {mode}, {choice}", file=sys.stderr, flush=True)
            engines[f"{mode}, {choice}"] = decoding_engine(
                model, max(BATCHES), TOKENS, TOKENS, mode=mode, passes=passes, **options
            )

    results = {}
    with alone():
        for batch in BATCHES:
            with ExitStack() as running:
                for engine in engines.values():
                    running.enter_context(steps.decoding(engine, batch, TOKENS))
                work = {name: engine.step for name, engine in engines.items()}
                results[f"decode of {batch}"] = _in_turns(work, device, calls=12)
        prefills = {
            name: functools.partial(steps.first_token, engine, steps.prompt_of(engine, TOKENS, 0))
            for name, engine in engines.items()
        }
        results[f"prefill of {TOKENS:,}"] = _in_turns(prefills, device, calls=1)
    return results


def _in_turns(work: Mapping[str, Callable[[], Any]], device: torch.device, calls: int) -> Rows:
    rounds = [
        {name: median_ms(step, device, calls, rounds=1) for name, step in work.items()}
        for _ in range(ROUNDS)
    ]
    rows = {}
    for name, step in work.items():
        low, middle, high = statistics.quantiles(each[name] for each in rounds)
        profile = kernel_profile(step, 2) if device.type == "cuda" else {}
        launches = round(sum(launches for launches, _ in profile.values()))
        rows[name] = {"ms": middle, "spread": high - low, "launches": launches, "profile": profile}
    return rows


def targets(results: Mapping[str, Rows]) -> Iterator[tuple[str, float, str, float]]:
    for mode in MODES:
        for name in PASSES:
            pairs = [(rows[f"{mode}, {name}"], rows[f"{mode}, none"]) for rows in results.values()]
            saved = min(without["launches"] - row["launches"] for row, without in pairs)
            yield f"{mode}, {name}: fewest launches saved, over one", saved, "at least", 1
            slowest = max(row["ms"] / without["ms"] for row, without in pairs)
            yield f"{mode}, {name}: worst time over no passes", slowest, "at most", RESOLUTION
    for batch in BATCHES:
        breakable, compiled = (results[f"decode of {batch}"][f"{x}, all"]["ms"] for x in MODES)
        yield f"decode of {batch}: breakable over compiled", breakable / compiled, "at most", 1.05


def table(results: Mapping[str, Rows]) -> Table:
    headings = (f"{name}: {what}" for name in results for what in ("launches", "ms"))
    table = Table("mode, passes", *headings)
    for name in next(iter(results.values())):
        rows = [rows[name] for rows in results.values()]
        cells = ((str(x["launches"]), f"{x['ms']:.2f} ± {x['spread'] / 2:.2f}") for x in rows)
        table.add_row(name, *(cell for pair in cells for cell in pair))
    return table
