"""FP8 in the whole model: the speed of FP8 experts, and what an FP8 indexer changes."""

import collections
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cases import Alone
from benchmarks.engines import decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.bench.timers import median_ms
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.model.presets import PRESETS
from qwen4exp.ops import qsa

QUANTIZATION = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BATCHES, CONTEXT, PROMPTS = (1, 4, 16, 64), 1024, (128, 512, 2048, 4096, 8192)
CONTEXTS, CHUNK = (5120, 20_480, 40_960), 1024

Rows = dict[str, dict[str, float]]


def experts(alone: Alone, preset: str = "slice", **options: Any) -> dict[str, Any]:
    """One model after the other, since a card need not hold both."""
    rows: Rows = collections.defaultdict(dict)
    options = {"mode": "breakable", "capture_sizes": [*BATCHES[1:], *PROMPTS]} | options
    with alone():
        for name, changes in {"bf16": {}, "fp8": {"quantization_config": QUANTIZATION}}.items():
            model = random_model(PRESETS[preset] | changes, **options)
            engine = decoding_engine(model, max(BATCHES), max(PROMPTS), max(PROMPTS), **options)
            device = engine.settings.device
            for batch in BATCHES:
                with steps.decoding(engine, batch, CONTEXT):
                    rows[f"decode of {batch}"][f"{name}, ms"] = median_ms(engine.step, device, 32)
            for length in PROMPTS:
                prefill = functools.partial(
                    steps.first_token, engine, steps.prompt_of(engine, length, 0)
                )
                rows[f"prefill of {length:,}"][f"{name}, ms"] = median_ms(prefill, device, rounds=9)
            del model, engine, prefill
            steps.release_memory(device)
    return {
        "rows": {
            name: row | {"speed": row["bf16, ms"] / row["fp8, ms"]} for name, row in rows.items()
        }
    }


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    for name, row in results["rows"].items():
        bound = 1.5 if name == "decode of 64" else 1
        yield f"{name}: speed of FP8 experts over bf16", row["speed"], "at least", bound


class Tail(NamedTuple):
    """Of a prompt's last rows."""

    blocks: list[Tensor]
    """[rows, kept], for each QSA layer."""
    logprobs: Tensor
    """[rows, vocabulary]"""


def indexer_accuracy(
    alone: Alone,
    preset: str = "bench",
    contexts: Sequence[int] = CONTEXTS,
    chunk: int = CHUNK,
    **options: Any,
) -> dict[str, Any]:
    """Against bf16. As a control, bf16 in chunks of half the size, which changes only rounding."""
    model = random_model(PRESETS[preset], **options)
    base, fp8, control = (
        decoding_engine(model, 1, max(contexts), size, mode="eager", indexer_dtype=dtype, **options)
        for size, dtype in ((chunk, "bf16"), (chunk, "fp8"), (chunk // 2, "bf16"))
    )
    rows = {}
    with alone():
        for context in contexts:
            wanted = _tail(base, context, chunk // 2)
            for name, engine in {"fp8": fp8, "control": control}.items():
                rows[f"{context:,}, {name}"] = _changes(_tail(engine, context, chunk // 2), wanted)
    return {"rows": rows}


def _tail(engine: EngineCore, context: int, rows: int) -> Tail:
    """`context` is a multiple of the engine's chunk, and `rows` at most one chunk."""
    request = engine.add(steps.prompt_of(engine, context, 0), SamplingParams())
    while context - request.computed > engine.settings.max_num_batched_tokens:
        engine.step()
    name = "select_triton" if engine.settings.kernels else "select_reference"
    select, layers = getattr(qsa, name), dict[int, list[Tensor]]()

    def watched(queries: Tensor, cache: Tensor, *others: Any) -> Tensor:
        blocks = select(queries, cache, *others)
        layers.setdefault(cache.data_ptr(), []).append(blocks)
        return blocks

    request.logits = []
    with mock.patch.object(qsa, name, watched):
        engine.step()
    logits = torch.cat(request.logits)[-rows:].to(engine.settings.device, torch.float32)
    return Tail([torch.cat(parts)[-rows:] for parts in layers.values()], logits.log_softmax(1))


def _changes(got: Tail, wanted: Tail) -> dict[str, float]:
    """A token's change in log-probability is weighted by its chance under bf16."""
    overlaps = [
        float((ours[:, :, None] == theirs[:, None]).any(2).float().mean())
        for ours, theirs in zip(got.blocks, wanted.blocks, strict=True)
    ]
    weighted = wanted.logprobs.exp() * (got.logprobs - wanted.logprobs)
    return {
        "overlap in the first QSA layer, %": 100 * overlaps[0],
        "in all, %": 100 * statistics.fmean(overlaps),
        "log-probability: mean absolute change": float(weighted.abs().sum(1).mean()),
        "KL divergence": -float(weighted.sum(1).mean()),
    }
