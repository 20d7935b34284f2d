"""`assert_modes_agree`: step a model until it replays, and compare every mode with eager."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.patching import Patches
from graphsplit.compiled import leaf_calls
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, GraphsplitWarning, counted, summary_of
from graphsplit.frontend.wrap import wrap, wrapped_model_of
from graphsplit.guards.flatten import accelerator_of
from graphsplit.guards.guard_set import state_of
from graphsplit.padding.arguments import TokenArguments
from graphsplit.testing.body_counts import BodyCounts
from graphsplit.testing.comparison import (
    MismatchError,
    Tolerance,
    difference,
    first_difference,
    is_unchanged,
)
from graphsplit.testing.snapshot import StateSnapshot, named_metadata
from graphsplit.testing.steadiness import Activity, tracking_activity
from graphsplit.utils.source import calling_line

__tracebackhide__ = True

_RESULT = "<result>"
_UNSEEN_STATE = "If the call changes state outside the model and its arguments, pass it as `state`."
_FROZEN = "A replay runs no Python but the bodies of split ops, and a full graph not even those."
_PADDED = "The call was padded. An op that is taken to be safe for that may be mixing rows."


StepFunction = Callable[[Callable[..., Any], int], object]

# A size takes two steps to record, or a few more if its first one sets something up.
_MAX_STEPS = 10
_REPLAYS = 2
_UNPADDED_SIZE = 7
# A model's layers each add their own rounding.
_ROUNDINGS = 4


@dataclass
class ModeCall:
    """One call of the model in one mode."""

    mode: str
    graphs: str
    number: int
    tokens: int
    source: str | None
    activity: Activity | None = None
    token_count: int | None = None
    """The token count that padding found in the call."""
    capture_sizes: Sequence[int] = ()

    @property
    def is_padded(self) -> bool:
        count, sizes = self.token_count, self.capture_sizes
        return count is not None and count not in sizes and 1 < count < max(sizes, default=0)

    @property
    def is_replay(self) -> bool:
        return self.activity is not None and not self.activity.departures

    def __str__(self) -> str:
        graphs = "" if self.graphs == "none" else f" with {self.graphs} graphs"
        details = counted(self.tokens, "token") + (", a replay" if self.is_replay else "")
        return f"{self.mode} mode{graphs}, call {self.number} ({details}) at {self.source}"


class Lockstep:
    """Makes each call in every mode, from the same state, and compares the outcomes with eager's.

    The caller goes on from eager's outcome, so rounding does not add up from call to call.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        modes: Sequence[str],
        options: Mapping[str, Any],
        state: Any,
        tolerance: Tolerance,
        patches: Patches,
    ) -> None:
        self._model, self._given, self._state = model, options, state
        # A second eager run tells a fault of the model or the test from the fault of a mode.
        self._modes = dict.fromkeys(["eager", *modes])
        self._tolerance, self._patches = tolerance, patches
        self._options = Options.parse(options)
        self._arguments = TokenArguments(model, self._options)
        self._wrappers: dict[str, Callable[..., Any]] = {}
        self._outputs: list[tuple[ModeCall, str, Tensor, Tensor]] = []
        # These keep every argument alive too, so that a stale address cannot pass for a new one.
        self._starts: list[StateSnapshot] = []
        self._storages: set[int] = set()
        self._last: StateSnapshot | None = None
        self.runs: list[ModeCall] = []
        self.inputs: dict[str, Any] = {}
        """The values that the last call began with."""

    def call(self, tokens: int, /, *args: Any, **kwargs: Any) -> Any:
        roots = state_of(self._model) | self._arguments.named(args, kwargs) | named_metadata()
        roots["<state>"] = self._state
        self._starts.append(before := StateSnapshot(roots, self._last))
        if not self._wrappers:
            self._set_up(accelerator_of([*before.tensors.values()]) or torch.device("cpu"))
        graphs, source = graphs_for_call(self._options), calling_line()
        self._bodies.take(graphs)  # The caller may have run some itself.
        output = self._model(*args, **kwargs)
        wanted_bodies = self._bodies.take(graphs)
        wanted = StateSnapshot(roots | {_RESULT: output}, before)
        # State may be returned too, and then has a second path.
        old = {id(tensor): before.values[path] for path, tensor in before.tensors.items()}
        start = before.values | {p: old[id(x)] for p, x in wanted.tensors.items() if id(x) in old}
        for mode, wrapper in self._wrappers.items():
            before.restore()
            run = ModeCall(
                mode, "none" if mode == "eager" else graphs, len(self._starts), tokens, source
            )
            run.capture_sizes = self._options.capture_sizes
            self.runs.append(run)
            got = StateSnapshot(
                roots | {_RESULT: _run_monitored(run, wrapper, args, kwargs)}, wanted
            )
            problem = first_difference(got.values, wanted.values, start, self._tolerance)
            if problem := problem or _count_difference(self._bodies.take(graphs), wanted_bodies):
                raise MismatchError(_disagreement(run, problem))
            self._keep_outputs(run, got, before)
        wanted.restore()
        self._last, self.inputs = wanted, before.values
        before.release(self._storages)
        self._storages.update(before.memory)
        return output

    def check_outputs(self) -> None:
        """Check that no later call has overwritten an output, which is the caller's to keep."""
        for run, path, tensor, returned in self._outputs:
            if not is_unchanged(tensor, returned):
                raise MismatchError(
                    f"a later call overwrote an output of {run}:\n"
                    f"`{path}` {difference(tensor, returned, None, Tolerance(0)) or 'changed.'}\n"
                    "Return a clone. If it is meant to be a view of state, pass that as `state`."
                )

    def undo(self) -> None:
        for start in reversed(self._starts):
            start.restore()

    def _set_up(self, device: torch.device) -> None:
        options = {"simulate": device.type != "cuda", **self._given}
        self._wrappers = {mode: wrap(self._model, mode, **options) for mode in self._modes}
        self._bodies = BodyCounts(self._patches, self._options, device)

    def _keep_outputs(self, run: ModeCall, got: StateSnapshot, before: StateSnapshot) -> None:
        if self._options.borrow_outputs or run.mode == "eager":
            return
        self._outputs += [
            (run, path, tensor, got.values[path])
            for path, tensor in got.tensors.items()
            if path.startswith(_RESULT) and _torch.storage_id(tensor) not in before.memory
        ]


def _run_monitored(run: ModeCall, wrapper: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        with tracking_activity() as activity:
            output = wrapper(*args, **kwargs)
    except Exception as error:
        raise MismatchError(_disagreement(run, f"it raises {summary_of(error)}")) from error
    run.activity, run.token_count = activity, activity.token_count
    return output


def _count_difference(got: Counter[str], wanted: Counter[str]) -> str | None:
    name = next((name for name in got | wanted if got[name] != wanted[name]), None)
    return name and (
        f"the body of {name} runs {counted(got[name], 'time')}, and should run "
        f"{counted(wanted[name], 'time')}."
    )


def _disagreement(run: ModeCall, problem: str) -> str:
    if run.mode == "eager":
        headline = f"there is no sound result to compare with in {run}"
        return f"{headline}:\n{problem}\nEager must repeat itself, with no NaN. {_UNSEEN_STATE}"
    hints = [_PADDED] * run.is_padded + [_FROZEN] * run.is_replay
    return "\n".join([f"{run} disagrees with eager:", problem, *hints])


def assert_modes_agree(
    model: Callable[..., Any],
    step: StepFunction,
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
    with torch.no_grad(), Patches() as patches, _lazy_warnings() as caught:
        lockstep = Lockstep(model, [*modes], options or {}, state, bound, patches)
        try:
            have_varied = [_reach_replays(lockstep, step, n, parsed, caught) for n in counts]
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
    """Return the plain model, and the options that it was wrapped or compiled with."""
    if engine := wrapped_model_of(model):
        return engine.model, engine.given_options
    plain, backend, options = _torch.uncompiled(model)
    if plain is model and backend is not None:
        raise GraphsplitError(
            "this module was compiled in place, so there is no eager model to compare it with. "
            "Give the module as it was before, and its options."
        )
    return plain, options if leaf_calls.is_our_backend(backend) else None


def _default_sizes(options: Options) -> list[int]:
    """Return sizes with no padding, the most padding and one row of it, and a single token.

    A single token is never padded.
    """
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
    return bool(options.capture_sizes) and options.bucket_for((tokens,)) is None


def _reach_replays(
    lockstep: Lockstep,
    step: StepFunction,
    tokens: int,
    options: Options,
    caught: Sequence[warnings.WarningMessage],
) -> bool:
    """Step until every mode has replayed twice. Return whether the steps' inputs varied."""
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
    causes = [str(each.message) for each in caught if each.category is GraphsplitWarning]
    advice = (
        "Keep shapes, Python arguments and the addresses of state the same from step to step. "
        "`graphsplit.explain` shows what cannot be captured."
    )
    headline = (
        f"{counted(_MAX_STEPS, 'step')} did not reach {_REPLAYS} replays, so graphs are untested. "
        f"In {late}, it {' and '.join(late.activity.departures)}."
    )
    raise MismatchError("\n".join([headline, *dict.fromkeys(causes or [advice])]))


def _take_step(lockstep: Lockstep, step: StepFunction, tokens: int) -> list[ModeCall]:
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
def _lazy_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Hold warnings back, so that they can explain a failure. If none occurs, issue them after."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GraphsplitWarning)
        yield caught
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
