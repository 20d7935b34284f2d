"""Whole `generate` calls of transformers' models, on prompts of new lengths.

Stock and eager are at their best. Stock is `cache_implementation="static"`, which compiles with
`reduce-overhead`, and Inductor's `coordinate_descent_tuning`. Both have cuDNN attention switched
off, since it plans anew for each length. `graphsplit.wrap` gets default options and settings.
So does "bare", which is `model.compile(backend="graphsplit")` with the default `DynamicCache`.
"""

import copy
import functools
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

import graphsplit
from benchmarks.models import bytes_read, prompt_for, random_model
from benchmarks.timing import DRY_OPTIONS, Alone, Target, relative_error, seconds
from qwen4exp.bench.timers import bandwidth

# For each model and batch size, the most time that we may take: over stock's, and over the floor.
BOUNDS: dict[str, dict[int, tuple[float | None, float | None]]] = {
    "Llama 3.2 1B": {1: (0.4, 1.7), 8: (0.6, None)},
    "Qwen3 0.6B": {1: (0.5, None)},
    "Gemma3 1B": {1: (0.5, None)},
    "GPT-2": {1: (0.5, None)},
    "Qwen3-MoE": {1: (0.5, None)},
    # It is last, so that the others have freed their memory for its copy in float32.
    "Llama 3.1 8B": {1: (None, 1.25)},
}
MAX_ERROR_OVER_EAGER = 1.5
IN_EVERY_MODE = "Llama 3.2 1B"
JOBS = [(IN_EVERY_MODE, contender) for contender in ("eager", "breakable", "bare")]
JOBS += [(name, contender) for name in BOUNDS for contender in ("stock", "compiled")]

# The longest comes first, so that stock's cache has its final size from the start.
FIRST_PROMPTS, PROMPTS = (777, 23), (41, 97, 150, 233, 310, 390, 530, 700)
NEW_TOKENS, SHORT_PROMPT = 65, 400
_PASSES, _MOST_SECONDS, _CHECKED_TOKENS = 3, 8, 33

Rows = dict[str, dict[str, float]]
"""By the batch size."""


class _Contender:
    """One way to generate with a new model. Making one changes the process's settings."""

    def __init__(self, name: str, kind: str, dry_run: bool) -> None:
        self.model = model = random_model(name, dry_run)
        self.generate, self.tokens = model.generate, 12 if dry_run else NEW_TOKENS
        if kind in ("eager", "stock"):
            torch.backends.cuda.enable_cudnn_sdp(False)
        # What any first call of a process pays, such as loading cuBLAS, is nobody's warm-up.
        model.generate(**prompt_for(model, 1, 9), max_new_tokens=2)
        options = DRY_OPTIONS if dry_run else {}
        if kind == "stock":
            from torch._inductor import config

            config.coordinate_descent_tuning = True
            self.generate = functools.partial(model.generate, cache_implementation="static")
        elif kind == "bare":
            model.compile(backend="graphsplit", options=options or None)
        elif kind != "eager":
            self.generate = graphsplit.wrap(model, kind, **options).generate

    def times(self, batch: int, lengths: Sequence[int], longer: int, tokens: int) -> list[float]:
        """Return the seconds of one request for each length, with `longer` more tokens."""
        prompts = (prompt_for(self.model, batch, length + longer) for length in lengths)
        request = functools.partial(self.generate, max_new_tokens=tokens)
        return [seconds(functools.partial(request, **prompt)) for prompt in prompts]

    def warm_up_seconds(self, batch: int) -> float:
        return sum(self.times(batch, FIRST_PROMPTS, 0, self.tokens))

    def token_figures(self, batch: int) -> dict[str, float]:
        before, passes = graphsplit.stats(), list[float]()
        while len(passes) < _PASSES and sum(passes) < _MOST_SECONDS:
            passes.append(sum(self.times(batch, PROMPTS, 3 + len(passes), self.tokens)))
        after, steps = graphsplit.stats(), len(PROMPTS) * self.tokens
        row = {"ms": 1000 * statistics.median(passes) / steps}
        if after.calls > before.calls:
            # A graph break makes several calls of a step, and a step that Dynamo skips makes none.
            calls = max(after.calls - before.calls, len(passes) * steps)
            row["replayed"] = (after.replays - before.replays) / calls
            row["compiles"] = after.compiles - before.compiles
        return row

    def first_token_ms(self) -> float:
        short = [length for length in PROMPTS if length < SHORT_PROMPT]
        passes = [self.times(1, short, longer, 1) for longer in range(6, 11)]
        return 1000 * statistics.mean(map(statistics.median, zip(*passes, strict=True)))

    def error_over_eager(self, batch: int) -> float:
        """Return the decode steps' error against float32, over that of eager in bfloat16."""
        prompt, tokens = prompt_for(self.model, batch, 250), _CHECKED_TOKENS
        whole = {"output_logits": True, "return_dict_in_generate": True}
        got = self.generate(**prompt, max_new_tokens=tokens, **whole)
        mask = torch.nn.functional.pad(prompt["attention_mask"], (0, tokens - 1), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        given = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": tokens}
        # `forward` is eager after `compile` too.
        eager, exact = (
            model.forward(got.sequences[:, :-1], **given).logits[:, 1:]
            for model in (self.model, copy.deepcopy(self.model).float())
        )
        ours, theirs = (relative_error(x, exact) for x in (torch.stack(got.logits[1:], 1), eager))
        return ours / max(theirs, 1e-5)


def _warm_up_again(name: str, kind: str, dry_run: bool) -> float:
    return _Contender(name, kind, dry_run).warm_up_seconds(1)


def measure(alone: Alone, name: str, kind: str, dry_run: bool = False) -> Rows:
    contender = _Contender(name, kind, dry_run)
    batches = [*BOUNDS[name]] if kind in ("stock", "compiled") else [1]
    rows: Rows = {str(batch): {} for batch in batches}
    # Breakable mode starts so soon that the other jobs' imports would be most of its time.
    with alone() if kind == "breakable" else nullcontext():
        for batch in batches:
            rows[str(batch)]["warm-up s"] = contender.warm_up_seconds(batch)
            for longer in range(3):  # Each size is recorded on its second call.
                contender.times(batch, PROMPTS, longer, 4)
    if name == IN_EVERY_MODE and kind in ("stock", "compiled", "bare"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows["1"]["warm start s"] = pool.submit(_warm_up_again, name, kind, dry_run).result()
    with alone():
        for batch in batches:
            rows[str(batch)] |= contender.token_figures(batch)
        if name == IN_EVERY_MODE:
            rows["1"]["first token ms"] = contender.first_token_ms()
        for batch in batches if kind not in ("eager", "stock") else ():
            floor = 1000 * bytes_read(contender.model) / bandwidth(contender.model.device)
            rows[str(batch)] |= {"floor ms": floor, "error": contender.error_over_eager(batch)}
    return rows


def comparisons(results: dict[str, Rows]) -> Iterator[tuple[str, int, Any, Any]]:
    """Yield the model, the batch size, our row and stock's, wherever both have been measured."""
    for name, batches in BOUNDS.items():
        stock, ours = (results.get(f"{name}, {kind}", {}) for kind in ("stock", "compiled"))
        for batch in batches if stock and ours else ():
            yield name, batch, ours[str(batch)], stock[str(batch)]


def flat_rows(results: dict[str, Rows]) -> Rows:
    return {f"{job}, batch {n}": row for job, rows in results.items() for n, row in rows.items()}


def targets(results: dict[str, Rows]) -> Iterator[Target]:
    for name, batch, ours, stock in comparisons(results):
        title = f"{name}, batch {batch}: speed,"
        peers = {"stock's": stock["ms"], "the floor": ours["floor ms"]}
        for (peer, ms), bound in zip(peers.items(), BOUNDS[name][batch], strict=True):
            if bound is not None:
                yield f"{title} a token over {peer}", ours["ms"] / ms, "at most", bound
        yield f"{title} warm-up over stock's", ours["warm-up s"] / stock["warm-up s"], "at most", 1
    for title, row in flat_rows(results).items():
        if "error" in row:
            yield f"{title}: error over eager's", row["error"], "at most", MAX_ERROR_OVER_EAGER
            yield f"{title}: replays over calls", row.get("replayed", 0), "at least", 0.9
            if ", bare," not in title:
                yield f"{title}: compiles", row["compiles"], "at most", 0
    yield from _mode_targets(
        {
            kind: rows["1"]
            for name, kind in JOBS
            if name == IN_EVERY_MODE and (rows := results.get(f"{name}, {kind}"))
        }
    )


def _mode_targets(rows: Rows) -> Iterator[Target]:
    if "breakable" in rows:
        yield (
            "breakable: speed of warm-up, over 5 s",
            rows["breakable"]["warm-up s"] / 5,
            "at most",
            1,
        )
    for ours, peer, column, bound in (
        ("breakable", "eager", "ms", 0.25),
        ("bare", "eager", "ms", 0.333),
        ("compiled", "stock", "warm start s", 0.5),
        ("breakable", "eager", "first token ms", 0.6),
        ("compiled", "eager", "first token ms", 0.6),
    ):
        if ours in rows and peer in rows:
            ratio = rows[ours][column] / rows[peer][column]
            yield f"{ours}: speed, {column} over {peer}'s", ratio, "at most", bound
