"""Decoding one request with two drafts, beside plain decoding.

Random weights accept almost no draft. So for a given acceptance, the verdict on each is forced:
the step does all its usual work, and two small launches more.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cases import Alone
from benchmarks.engines import MODES, decoding_engine, random_model
from qwen4exp.bench import expert_load, floor, steps
from qwen4exp.bench.timers import bandwidth, kernel_profile, median_ms
from qwen4exp.engine import model_runner
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.presets import PRESETS
from qwen4exp.ops.decode_state import DecodeState, advance

DRAFTS, CONTEXT, STEPS = 2, 1024, 20
ACCEPTANCES = (0, 0.6, 0.8)


def measure(alone: Alone, preset: str = "bench", **options: Any) -> dict[str, Any]:
    model = random_model(PRESETS[preset], with_mtp=True, **options)
    build = functools.partial(decoding_engine, model, 1, CONTEXT, **options)
    counts = {"plain": 0, f"{DRAFTS} drafts": DRAFTS}
    engines = {
        (mode, name): build(mode=mode, draft_tokens=drafts)
        for mode in ("eager", *MODES)
        for name, drafts in counts.items()
    }
    rows, profiles = {}, {}
    with alone():
        device = model.embed_tokens.weight.device
        peak = bandwidth(device)
        for name in counts:
            experts, moved = _experts_and_bytes(engines["eager", name])
            for mode in MODES:
                engine, label = engines[mode, name], f"{mode}, {name}"
                with steps.decoding(engine, 1, CONTEXT):
                    row = {"ms": median_ms(engine.step, device, calls=32)}
                    if device.type == "cuda":
                        profiles[label] = kernel_profile(engine.step, 4)
                row |= {"floor, ms": moved * 1e3 / peak, "experts": experts}
                for share in ACCEPTANCES:
                    row[f"tokens/s at {share:.0%}"] = _tokens_per_second(engine, share)
                rows[label] = row
    return {"rows": rows, "profiles": profiles}


def _experts_and_bytes(engine: EngineCore) -> tuple[float, float]:
    with steps.decoding(engine, 1, CONTEXT), expert_load.record_routing(engine.model) as topk_ids:
        for _ in range(16):
            engine.step()
    experts = expert_load.experts_reached(topk_ids)
    return experts, floor.decode_bytes(engine, 1, CONTEXT, experts)


def _tokens_per_second(engine: EngineCore, acceptance: float) -> float:
    with steps.decoding(engine, 1, CONTEXT), _accepting(engine, acceptance):
        (request,) = engine.scheduler.running
        engine.step()
        before = len(request.tokens)
        ms = median_ms(engine.step, engine.settings.device, calls=STEPS, rounds=3)
        return (len(request.tokens) - before) / (3 * STEPS) * 1e3 / ms


@contextmanager
def _accepting(engine: EngineCore, share: float) -> Iterator[None]:
    """That share of the drafts of one request, spread evenly over its steps."""
    drafts, counter = engine.settings.draft_tokens, itertools.count()
    # Row `n` spoils the drafts from the `n`th on.
    errors = torch.ones(drafts + 1, drafts, dtype=torch.int32, device=engine.settings.device).triu()

    def forced(decode_state: DecodeState, ids: Tensor, sampled: Tensor, *others: Any) -> Any:
        step = next(counter)
        length = math.floor((step + 1) * share * drafts) - math.floor(step * share * drafts)
        return advance(
            decode_state, torch.cat([ids[:1], sampled[:-1] + errors[length]]), sampled, *others
        )

    with mock.patch.object(model_runner, "advance", forced if drafts else advance):
        yield


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    for mode in MODES:
        row = results["rows"][f"{mode}, {DRAFTS} drafts"]
        ratio = row["ms"] / row["floor, ms"]
        yield f"{mode}: a step with {DRAFTS} drafts over its floor", ratio, "at most", 1.7
