"""A decode at a million tokens of context, under YaRN, after a real prefill of them all."""

import time
from collections.abc import Iterator
from typing import Any

from benchmarks.cases import Alone, Target
from benchmarks.engines import decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.bench.timers import IDLE, kernel_profile, median_ms
from qwen4exp.model.presets import PRESETS

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 262_144}
SHORT, LONG = 1024, 1_000_000


def measure(alone: Alone, preset: str) -> dict[str, Any]:
    config = PRESETS[preset] | {"rope_parameters": PRESETS[preset]["rope_parameters"] | YARN}
    engine, rows = decoding_engine(random_model(config), 1, LONG, chunk=8192), {}
    with alone():
        for context in SHORT, 131_072, LONG:
            start = time.perf_counter()
            with steps.decoding(engine, 1, context):
                row = {"first token, s": time.perf_counter() - start}
                row["decode, ms"] = median_ms(engine.step, engine.settings.device, calls=32)
                profile = kernel_profile(engine.step, calls=4)
            row["in kernels, ms"] = sum(ms for name, (_, ms) in profile.items() if name != IDLE)
            kernels = "_index_scores", "_index_select"
            rows[f"{context:,}"] = row | {f"{name}, ms": profile[name][1] for name in kernels}
    return {"rows": rows}


def targets(result: dict[str, Any]) -> Iterator[Target]:
    # A slow host would hide the GPU's share of a step, so that has a target too.
    for figure in "decode", "in kernels":
        short, long = (result["rows"][f"{context:,}"][f"{figure}, ms"] for context in (SHORT, LONG))
        yield (
            f"{figure}: a context of {LONG:,}, over one of {SHORT:,}",
            long / short,
            "at most",
            1.5,
        )
