"""QSA's indexer in bfloat16 and in FP8: scoring alone, and with the top-k, replayed as CUDA graphs.

The keys are those of one layer, in shuffled pages. The KV cache of such a batch would fit no card.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cases import Alone
from qwen4exp.bench.timers import bandwidth, median_ms
from qwen4exp.ops import indexer
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.fp8 import FP8
from qwen4exp.ops.indexer import row_groups, scores_triton, select_triton

HEADS, DIM, RATIO, KEPT, PAGE_BLOCKS = 4, 128, 4, 512, 16
REQUESTS, CONTEXT, CHUNK = 512, 131_072, 2048
DTYPES = {"bf16": torch.bfloat16, "fp8": FP8}
CUDA = torch.device("cuda")
# Each a count of requests, their context, and the rows of a decode. A prefill has no such width.
CASES = {
    "decode, 1 token": (REQUESTS, CONTEXT, 1),
    "decode, 4 tokens": (REQUESTS, CONTEXT, 4),
    **{f"prefill of {length}k": (1, length * 1024, 0) for length in (8, 32, 128)},
}
SPEED_UPS = {1: 1.6, 4: 1.4, 0: 1.1}
"""By width."""


def batches(requests: int, context: int, width: int) -> list[Batch]:
    """One step of decodes, or all the steps of a prompt."""
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=CUDA)
    pages = torch.randperm(requests * context // RATIO // PAGE_BLOCKS, device=CUDA)
    table = pages.int().view(requests, -1)
    if width:
        slots = ints(range(requests)).repeat_interleave(width)
        indices = ints(range(context - width, context)).repeat(requests)
        return [Batch(slots, indices, table, ints([len(slots)]), width=width)]
    slots, starts = ints([0] * CHUNK), ints([0, CHUNK])
    return [
        Batch(slots, ints(range(end - CHUNK, end)), table, starts, CHUNK, end)
        for end in range(CHUNK, context + 1, CHUNK)
    ]


def operands(steps: Sequence[Batch], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Queries and keys of unit size, as their norms leave them."""
    shapes = (len(steps[0].slots), HEADS, DIM), (steps[0].page_table.numel(), PAGE_BLOCKS, DIM)
    queries, cache = (torch.randn(s, device=CUDA, dtype=torch.bfloat16).to(dtype) for s in shapes)
    return queries, cache


def launch(
    stage: Callable[..., Any], queries: Tensor, cache: Tensor, steps: Sequence[Batch]
) -> None:
    for batch in steps:
        for rows in row_groups(cache, batch, RATIO):
            stage(queries, cache, batch, rows, RATIO, KEPT)


def replayed_ms(work: Callable[[], Any]) -> float:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    graph.replay()
    return median_ms(graph.replay, CUDA, calls=10)


def measure(alone: Alone) -> dict[str, Any]:
    rows: dict[str, dict[str, float]] = {}
    with alone():
        peak = bandwidth(CUDA)
        for case, sizes in CASES.items():
            row, steps = rows.setdefault(case, {}), batches(*sizes)
            for name, dtype in DTYPES.items():
                queries, cache = operands(steps, dtype)
                for label, stage in (("scoring", scores_triton), ("with top-k", select_triton)):
                    work = functools.partial(launch, stage, queries, cache, steps)
                    row[f"{name}: {label}, ms"] = replayed_ms(work)
                row[f"{name}: keys at the bandwidth, ms"] = cache.nbytes * 1e3 / peak
            # How much of the gain is the keys' alone.
            with mock.patch.object(indexer, "_score_dtype", return_value=torch.int32):
                row["fp8 with 32-bit scores and top-k, ms"] = replayed_ms(work)
    return {"rows": rows, "bandwidth": peak}


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    for case, (*_, width) in CASES.items():
        row = results["rows"][case]
        if width:
            share = row["bf16: keys at the bandwidth, ms"] / row["bf16: scoring, ms"]
            yield f"indexer, {case}: bf16 scoring over the bandwidth", share, "at least", 0.8
        speed = row["bf16: with top-k, ms"] / row["fp8: with top-k, ms"]
        yield f"indexer, {case}: speed of FP8 over bf16", speed, "at least", SPEED_UPS[width]
