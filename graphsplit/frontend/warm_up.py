"""Compile and record every capture size ahead of traffic."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from graphsplit.declarations.context import warming_up
from graphsplit.errors import GraphsplitError
from graphsplit.events import CallStarted, CutsMoved, Event, WarmupStarted, call_and_collect
from graphsplit.frontend.wrap import options_of, wrapped_model_of
from graphsplit.padding.plan import Counts

# A size takes two calls, or more if its first one sets something up, or if cuts are placed.
_MAX_CALLS = 24
_NO_FULL_COLLECTIONS = 2**30


def warm_up(
    model: object, step: Callable[..., Any] | None = None, *, progress_bar: bool = True
) -> None:
    """Record each of `model`'s capture sizes, largest first, and then one token.

    `step(tokens)` must call the model once, as traffic will, but on scratch inputs. The calls are
    real: of what they change, only the random generators are put back. A transformers model needs
    no `step`. With two padded dims, it is called as `step(batch, length)`.
    """
    found, wrapped = options_of(model), wrapped_model_of(model)
    if wrapped and wrapped.mode == "eager" and step is None:
        return
    adapter = wrapped.adapter if wrapped else None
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
    sizes = wrapped.warm_up_sizes if wrapped else options.buckets
    if not sizes:
        raise GraphsplitError('warm_up has no sizes to record. Set the "capture_sizes" option.')
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        disable=not progress_bar,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with warming_up(), _no_full_collections(), bar, torch.random.fork_rng(devices):
        # Dynamo may make a graph symbolic only when it meets the second size.
        stale = int(mode == "compiled")
        for index, size in enumerate(bar.track(sizes, description="Recording")):
            if _record_size(step, size, checks_count=adapter is None):
                stale = max(stale, index)
        for size in sizes[:stale]:
            _record_size(step, size, checks_count=adapter is None)


@contextmanager
def _no_full_collections() -> Iterator[None]:
    """Put off full garbage collections, which new tapes would trigger again and again.

    Each one goes through all of torch's objects.
    """
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], _NO_FULL_COLLECTIONS)
        yield
    finally:
        if thresholds[2] != _NO_FULL_COLLECTIONS:  # Otherwise another warm-up restores them.
            gc.set_threshold(*thresholds)


def _record_size(step: Callable[..., Any], bucket: Counts, *, checks_count: bool) -> bool:
    """Call `step` until it needs no warm-up run. Return whether new cuts have dropped other sizes.

    A step that generates, or that makes a batch, has calls of other token counts too.
    """
    size, shown = math.prod(bucket), ", ".join(map(str, bucket))
    have_cuts_moved = False
    for _ in range(_MAX_CALLS):
        events: list[Event] = []
        call_and_collect(events, step, bucket, {})
        counts = [event.token_count for event in events if isinstance(event, CallStarted)]
        had_warmup_run = any(isinstance(event, WarmupStarted | CutsMoved) for event in events)
        have_cuts_moved |= any(isinstance(event, CutsMoved) for event in events)
        events.clear()
        if not counts:
            raise GraphsplitError(
                f"warming up, step({shown}) did not reach the model's graphs. Have it call the "
                "wrapped or compiled model. If it does, Dynamo has skipped the model: "
                "`graphsplit.explain` shows why."
            )
        if not had_warmup_run:
            break
    count = next((each for each in reversed(counts) if each is not None), size)
    if checks_count and count != size:
        raise GraphsplitError(
            f"warming up, step({shown}) made a call whose token count is {count}. "
            'Have it pass that many tokens, and name their dim in the "token_dims" option.'
        )
    return have_cuts_moved
