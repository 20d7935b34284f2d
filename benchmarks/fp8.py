"""The speed of Qwen4Exp with FP8 experts, beside bfloat16."""

import functools
from collections.abc import Iterator
from typing import Any

from benchmarks.engines import decoding_engine, random_model
from benchmarks.timing import Alone, Target
from qwen4exp.bench import steps
from qwen4exp.bench.timers import median_ms
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.presets import PRESETS

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
BATCHES, CONTEXT, PROMPTS = (1, 16, 64), 1024, (128, 2048, 8192)


def measure(alone: Alone, preset: str = "slice") -> dict[str, dict[str, float]]:
    """One model after the other, since the card also holds those of other jobs."""
    engine = _engine(PRESETS[preset] | FP8)
    with alone():
        fp8, device = _times(engine), engine.settings.device
        del engine
        steps.release_memory(device)
        bf16 = _times(_engine(PRESETS[preset]))
    return {n: {"bf16, ms": bf16[n], "fp8, ms": fp8[n], "speed": bf16[n] / fp8[n]} for n in fp8}


def _engine(config: dict[str, Any]) -> EngineCore:
    options: dict[str, Any] = {"mode": "breakable", "capture_sizes": [*BATCHES[1:], *PROMPTS]}
    model = random_model(config, **options)
    return decoding_engine(model, max(BATCHES), max(PROMPTS), **options)


def _times(engine: EngineCore) -> dict[str, float]:
    times, device = {}, engine.settings.device
    for batch in BATCHES:
        with steps.decoding(engine, batch, CONTEXT):
            times[f"decode of {batch}"] = median_ms(engine.step, device, 32)
    for length in PROMPTS:
        prefill = functools.partial(steps.first_token, engine, steps.prompt_of(engine, length, 0))
        times[f"prefill of {length:,}"] = median_ms(prefill, device, rounds=9)
    return times


def targets(rows: dict[str, Any]) -> Iterator[Target]:
    for name, row in rows.items():
        bound = 1.5 if name == "decode of 64" else 1
        yield f"{name}: speed of FP8 experts over bf16", row["speed"], "at least", bound
