"""Decoding with up to three drafts, beside plain decoding, at every acceptance rate.

Random weights accept almost no draft. So the verdict on each is forced, by a few small launches
that count against the drafts. Each rate starts with a planner that knows nothing.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cases import Alone
from benchmarks.engines import decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.engine import step
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.drafting import DraftPlanner
from qwen4exp.model.presets import PRESETS
from qwen4exp.ops.decode_state import DecodeState, advance

DRAFTS, CONTEXT, BATCHES, TOKENS = 3, 1024, (1, 16), 256
ACCEPTANCES = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The chance that a draft is right, if those before it were."""
_KINDS = 1000


def measure(alone: Alone, preset: str = "bench", **options: Any) -> dict[str, Any]:
    model = random_model(PRESETS[preset], with_mtp=True, **options)
    sizes = [2, 4, 16, 32, 64, CONTEXT]
    build = functools.partial(
        decoding_engine, model, max(BATCHES), CONTEXT, capture_sizes=sizes, **options
    )
    errors = torch.zeros(_KINDS, dtype=torch.int32, device=model.head.device)
    rows: dict[str, dict[str, float]] = {}
    with mock.patch.object(step, "advance", _forced(errors)):
        plain, drafting = build(), build(draft_tokens=DRAFTS)
        with alone():
            for batch in BATCHES:
                _tokens_per_second(plain, batch)  # The card's clock settles.
                row = rows[f"batch {batch}"] = {"plain, tokens/s": _tokens_per_second(plain, batch)}
                for share in ACCEPTANCES:
                    errors.copy_(torch.arange(_KINDS) >= share * _KINDS)
                    drafting.planner = DraftPlanner(model, drafting.pool.layout)
                    speed = _tokens_per_second(drafting, batch) / row["plain, tokens/s"]
                    row[f"speed at {share:.0%}"] = speed
    return {"rows": rows}


def _forced(errors: Tensor) -> Callable[..., None]:
    """Return `advance`, after setting each draft to the sampled token plus a random error."""

    def forced(decode_state: DecodeState, sampled: Tensor, *others: Any) -> None:
        batch, drafts = others[-1], decode_state.tokens[:, 1:]
        if (count := min(batch.width, drafts.shape[1])) and batch.decodes:
            shape, end = (batch.decodes, batch.width), batch.decodes * batch.width
            drawn = sampled[:end].view(shape)[:, :count]
            drafts[batch.slots[: end : batch.width], :count] = drawn ^ errors[drawn % _KINDS]
        advance(decode_state, sampled, *others)

    return forced


def _tokens_per_second(engine: EngineCore, batch: int) -> float:
    """Until the first of the requests has `TOKENS` more."""
    with steps.decoding(engine, batch, CONTEXT):
        requests = [*engine.scheduler.running]
        before, start = [len(each.tokens) for each in requests], time.perf_counter()
        while (
            max(gains := [len(r.tokens) - n for r, n in zip(requests, before, strict=True)])
            < TOKENS
        ):
            engine.step()
        return sum(gains) / (time.perf_counter() - start)


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    for label, row in results["rows"].items():
        slowest = min(value for name, value in row.items() if name.startswith("speed"))
        yield f"{label}: speed with drafts at the worst acceptance", slowest, "at least", 0.95
