"""`assert_modes_agree`: choose calls that reach replays, and make them in every mode."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from graphsplit import _torch
from graphsplit.compiled import opaque
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, GraphsplitWarning, counted
from graphsplit.frontend.wrapping import engine_of
from graphsplit.testing.basics import MismatchError
from graphsplit.testing.comparing import Tolerance, is_unchanged
from graphsplit.testing.lockstep import Lockstep, Run
from graphsplit.watching.diverting import Diversions

__tracebackhide__ = True

Step = Callable[[Callable[..., Any], int], object]

# A size takes two steps to record, or a few more if its first one sets something up.
_MAX_STEPS = 10
_REPLAYS = 2
_UNPADDED_SIZE = 7
# A model's layers each add their own rounding.
_ROUNDINGS = 4


def assert_modes_agree(
    model: Callable[..., Any],
    step: Step,
    *,
    options: Mapping[str, Any] | None = None,
    modes: Collection[str] = ("compiled", "breakable"),
    sizes: Collection[int] | None = None,
    state: Any = None,
    tolerance: float | None = None,
) -> None:
    """Check that `model` gives eager's results and side effects in each mode, replays included.

    `step(call, tokens)` must use `call` as it would the model, with new values and that many
    tokens. It is repeated at each of `sizes` until every mode has replayed twice. `state` holds
    what the calls change besides the model, its arguments and the metadata. All is put back.
    """
    if not callable(model) or not callable(step):
        raise GraphsplitError(
            "assert_modes_agree needs a model, and a function that makes one call of it, such as "
            "`lambda call, tokens: call(torch.randn(tokens, 8))`."
        )
    if isinstance(modes, str) or not isinstance(modes, Collection) or set(modes) <= {"eager"}:
        raise GraphsplitError(f'modes must list "compiled", "breakable" or both, not {modes!r}.')
    model, own_options = _unwrapped(model)
    options = own_options if options is None else options
    parsed = Options.parse(options)
    counts = _default_sizes(parsed) if sizes is None else _checked_sizes(sizes, parsed)
    bound = Tolerance(tolerance, _ROUNDINGS)
    with torch.no_grad(), Diversions() as diversions, _holding_warnings() as said:
        lockstep = Lockstep(model, [*modes], options or {}, state, bound, diversions)
        try:
            have_varied = [_reach_replays(lockstep, step, n, parsed, said) for n in counts]
            # Recordings share memory, so each must still be right after the others are made.
            for tokens in counts if counts[1:] else ():
                _take_step(lockstep, step, tokens)
            lockstep.check_outputs()
        finally:
            lockstep.undo()
    if not any(have_varied):
        raise GraphsplitError(
            "step gives the model the same values every time, so a replay that reads stale ones "
            "would pass. Have it make new ones, with `torch.randn` for example."
        )


def _unwrapped(model: Any) -> tuple[Callable[..., Any], Any]:
    """The plain model, and the options that it was wrapped or compiled with."""
    if engine := engine_of(model):
        return engine.model, engine.given
    plain, backend, options = _torch.uncompiled(model)
    if plain is model and backend is not None:
        raise GraphsplitError(
            "this module was compiled in place, so there is no eager model to compare it with. "
            "Give the module as it was before, and its options."
        )
    return plain, options if opaque.serves(backend) else None


def _default_sizes(options: Options) -> list[int]:
    """No padding, the most padding, one row of it, and the one token that is never padded."""
    if not (sizes := options.capture_sizes):
        return [_UNPADDED_SIZE]
    most_padded = sizes[-2] + 1 if sizes[1:] else 2
    return sorted({sizes[-1], min(most_padded, sizes[-1]), max(sizes[0] - 1, 1), 1}, reverse=True)


def _checked_sizes(sizes: Any, options: Options) -> list[int]:
    if not (
        isinstance(sizes, Collection) and sizes and all(type(n) is int and n > 0 for n in sizes)
    ):
        raise GraphsplitError(f"sizes must be a list of positive token counts, not {sizes!r}.")
    if all(_is_too_large(tokens, options) for tokens in sizes):
        raise GraphsplitError(
            "all of the sizes are over the largest capture size, so nothing would replay. "
            f"Add one of up to {options.capture_sizes[-1]}."
        )
    return [*sizes]


def _is_too_large(tokens: int, options: Options) -> bool:
    return bool(options.capture_sizes) and options.padded_size(tokens) is None


def _reach_replays(
    lockstep: Lockstep,
    step: Step,
    tokens: int,
    options: Options,
    said: Sequence[warnings.WarningMessage],
) -> bool:
    """Returns whether the steps began with different values."""
    replays, has_varied, late = 0, False, None
    for index in range(_MAX_STEPS):
        last = lockstep.inputs
        runs = _take_step(lockstep, step, tokens)
        if index and not has_varied:
            has_varied = not all(is_unchanged(x, last.get(k)) for k, x in lockstep.inputs.items())
        missed = [run for run in runs if run.graphs != "none" and not run.is_replay]
        if missed and not _is_too_large(tokens, options):
            late = missed[0]
        elif (replays := replays + 1) == _REPLAYS:
            return has_varied
    assert late is not None
    assert late.activity is not None
    causes = [str(each.message) for each in said if each.category is GraphsplitWarning]
    advice = (
        "Keep shapes, Python arguments and the addresses of state the same from step to step. "
        "`graphsplit.explain` shows what cannot be captured."
    )
    headline = (
        f"{counted(_MAX_STEPS, 'step')} did not reach {_REPLAYS} replays, so graphs are untested. "
        f"In {late}, it {' and '.join(late.activity.departures)}."
    )
    raise MismatchError("\n".join([headline, *dict.fromkeys(causes or [advice])]))


def _take_step(lockstep: Lockstep, step: Step, tokens: int) -> list[Run]:
    first = len(lockstep.runs)
    step(functools.partial(lockstep.call, tokens), tokens)
    if not (runs := lockstep.runs[first:]):
        raise GraphsplitError(
            "step did not call its first argument. Have it call that in place of the model."
        )
    counts = {run.token_count for run in runs} - {None}
    if counts and tokens not in counts:
        raise GraphsplitError(
            f"step was asked for {counted(tokens, 'token')}, and made a call whose token count is "
            f'{counts.pop()}. Have it pass that many, and name their dim in "token_dims".'
        )
    return runs


@contextmanager
def _holding_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """They explain a failure. If there is none, they are given afterwards."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", GraphsplitWarning)
        yield said
    for each in said:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
