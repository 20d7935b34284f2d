"""Compile and record every capture size ahead of traffic."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from graphsplit.base.counters import progress
from graphsplit.errors import GraphsplitError
from graphsplit.frontend.wrapping import engine_of, options_of

# A size takes two calls, or a few more if its first one sets something up.
_MAX_CALLS = 8
_NO_FULL_COLLECTIONS = 2**30


def warm_up(
    model: object, step: Callable[[int], Any] | None = None, *, progress_bar: bool = True
) -> None:
    """Record each of `model`'s capture sizes, largest first, and then one token.

    `step(tokens)` must call the model once, as traffic will, but on scratch inputs. The calls are
    real: of what they change, only the random generators are put back. A transformers model needs
    no `step`.
    """
    found, engine = options_of(model), engine_of(model)
    if engine and engine.mode == "eager" and step is None:
        return
    adapter = engine.adapter if engine else None
    if adapter and step is None:
        step = adapter.warm_up_step
    if found is None or not callable(step):
        raise GraphsplitError(
            'warm_up needs a result of `graphsplit.wrap` or `torch.compile(backend="graphsplit")`, '
            "and a function that calls it with a given number of tokens."
        )
    mode, options = found
    if mode == "eager":
        return
    capture_sizes = adapter.warm_up_sizes if adapter else options.capture_sizes
    if not capture_sizes:
        raise GraphsplitError('warm_up has no sizes to record. Set the "capture_sizes" option.')
    sizes = sorted({1, *capture_sizes}, reverse=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        disable=not progress_bar,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _warming_up(), bar, torch.random.fork_rng(devices):
        for size in bar.track(sizes, description="Recording"):
            _settle(step, size, checks_count=adapter is None)
        # Dynamo may have made a graph symbolic only when it met the second size.
        if mode == "compiled":
            _settle(step, sizes[0], checks_count=adapter is None)


@contextmanager
def _warming_up() -> Iterator[None]:
    thresholds = gc.get_threshold()
    try:
        progress.warming_up, progress.learnt = True, {}
        # Tapes pile up, and each time that they have, Python would go through all of torch again.
        gc.set_threshold(*thresholds[:2], _NO_FULL_COLLECTIONS)
        yield
    finally:
        if thresholds[2] != _NO_FULL_COLLECTIONS:  # Or another warm-up will put them back.
            gc.set_threshold(*thresholds)
        progress.warming_up, progress.learnt = False, None


def _settle(step: Callable[[int], Any], size: int, *, checks_count: bool) -> None:
    """A step that generates, or that makes a batch, has calls of other token counts too."""
    for _ in range(_MAX_CALLS):
        trials, calls, progress.token_count = progress.trials, progress.calls, None
        step(size)
        if progress.calls == calls:
            raise GraphsplitError(
                f"warming up, step({size}) did not reach the model's graphs. Have it call the "
                "wrapped or compiled model. If it does, Dynamo has skipped the model: "
                "`graphsplit.explain` shows why."
            )
        if progress.trials == trials:
            break
    if checks_count and progress.token_count not in (None, size):
        raise GraphsplitError(
            f"warming up, step({size}) made a call whose token count is {progress.token_count}. "
            'Have it pass that many tokens, and name their dim in the "token_dims" option.'
        )
