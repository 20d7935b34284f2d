"""The time of a token in whole `generate` calls of six models, against stock and the memory floor.

The requests and stock's settings are those of `generation`. Here the jobs warm up side by side, so
that one run holds them all, and then take turns on the card.
"""

import copy
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from rich.table import Table

from benchmarks import cases, generation
from benchmarks.cases import Alone, Target
from benchmarks.generation import FIRST_PROMPTS, PROMPTS, prompt_for, request_ms
from qwen4exp.bench.timers import bandwidth

CONTENDERS = ("stock", "compiled")
# For each model and batch size, the most time that we may take: over stock's, and over the floor.
BOUNDS: dict[str, dict[int, tuple[float | None, float | None]]] = {
    "Llama 3.2 1B": {1: (0.4, 1.7), 8: (0.6, None)},
    "Qwen3 0.6B": {1: (0.5, None)},
    "Gemma3 1B": {1: (0.5, None)},
    "GPT-2": {1: (0.5, None)},
    "Llama 3.1 8B": {1: (None, 1.25)},
    "Qwen3-MoE": {1: (0.5, None)},
}
MAX_ERROR_OVER_EAGER = 1.5
_PASSES, _CHECKED_TOKENS = 3, 33


def measure(alone: Alone, name: str, contender: str, dry_run: bool = False) -> dict[str, Any]:
    model, generate = generation.contender_for(name, contender, dry_run)
    tokens = 12 if dry_run else generation.NEW_TOKENS

    def requests(batch: int, lengths: Any, longer: int, tokens: int) -> list[float]:
        return [request_ms(generate, prompt_for(model, batch, n + longer), tokens) for n in lengths]

    rows: dict[str, Any] = {}
    for batch in BOUNDS[name]:
        rows[str(batch)] = {"warm-up s": sum(requests(batch, FIRST_PROMPTS, 0, tokens)) / 1000}
        for longer in range(3):  # Each size is recorded on its second call.
            requests(batch, PROMPTS, longer, 4)
    with alone():
        for batch in BOUNDS[name]:
            passes = [sum(requests(batch, PROMPTS, 3 + n, tokens)) for n in range(_PASSES)]
            row = rows[str(batch)]
            row["ms"] = statistics.median(passes) / len(PROMPTS) / tokens
            if contender == "compiled":
                row["floor ms"] = 1000 * _bytes_read(model) / bandwidth(model.device)
                row["error"] = _error_over_eager(model, generate, batch)
                torch.cuda.empty_cache()
    return rows


def _bytes_read(model: Any) -> float:
    """Count the weights that one token needs: the head's, and of experts the chosen share."""
    config, head = model.config, model.get_output_embeddings().weight
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)} - {head}
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = (weight for weight in model.parameters() if weight not in tables)
    return sum(weight.nbytes * (share if weight.dim() == 3 else 1) for weight in weights)


def _error_over_eager(model: Any, generate: Any, batch: int) -> float:
    """Return the decode steps' error against float32, over that of eager in the model's dtype."""
    got, eager_pass = generation.logits_of(generate, prompt_for(model, batch, 250), _CHECKED_TOKENS)
    eager, exact = eager_pass(model), eager_pass(copy.deepcopy(model).float())
    ours, theirs = (cases.relative_error(x[:, 1:], exact[:, 1:]) for x in (got, eager))
    return ours / max(theirs, 1e-5)


def comparisons(results: dict[str, Any]) -> Iterator[tuple[str, int, Any, Any]]:
    """Yield the model, the batch size, our row and stock's, wherever both have been measured."""
    for name, batches in BOUNDS.items():
        stock, ours = (results.get(f"{name}, {contender}") for contender in CONTENDERS)
        for batch in batches if stock and ours else ():
            yield name, batch, ours[str(batch)], stock[str(batch)]  # type: ignore[index]


def tables(results: dict[str, Any]) -> Iterator[Table]:
    columns = "floor ms", "stock ms", "ours ms", "error over eager's", "stock s", "ours s"
    table = Table("a token, and the warm-up", "batch", *columns)
    for name, batch, ours, stock in comparisons(results):
        times = ours["floor ms"], stock["ms"], ours["ms"]
        figures = *times, ours["error"], stock["warm-up s"], ours["warm-up s"]
        table.add_row(name, str(batch), *(f"{figure:.3g}" for figure in figures))
    yield table


def targets(results: dict[str, Any]) -> Iterator[Target]:
    for job, rows in results.items():
        if not rows:
            yield f"{job}: ran", 0, "at least", 1
    for name, batch, ours, stock in comparisons(results):
        title, peers = (
            f"{name}, batch {batch}:",
            {"stock's": stock["ms"], "the floor": ours["floor ms"]},
        )
        for (peer, ms), bound in zip(peers.items(), BOUNDS[name][batch], strict=True):
            if bound is not None:
                yield f"{title} speed, a token over {peer}", ours["ms"] / ms, "at most", bound
        warm_up = ours["warm-up s"] / stock["warm-up s"]
        yield f"{title} speed, warm-up over stock's", warm_up, "at most", 1
        yield f"{title} error over eager's", ours["error"], "at most", MAX_ERROR_OVER_EAGER
