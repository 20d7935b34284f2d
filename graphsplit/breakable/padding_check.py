"""The padding check: run the model once on fake tensors with a symbolic token count."""

import inspect
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.nesting import flat_arguments, map_leaves, tensors_in
from graphsplit.base.source import calling_line, source_of_stack
from graphsplit.base.targets import Target
from graphsplit.base.tensors import padded_layout, storage_ids
from graphsplit.breakable.deferring.fuser import Fuser, Sites
from graphsplit.breakable.deferring.traces import Traces
from graphsplit.breakable.faking import Faking
from graphsplit.breakable.points import SplitPoints, looks_up
from graphsplit.declarations import registry
from graphsplit.declarations.rehearsal import rehearse
from graphsplit.errors import Reason, raise_interrupt_behind, summary_of
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.guards.bytecode import is_logging_at
from graphsplit.guards.flatten import items_of
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.mutations import changes_in, split_off_growth
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.padding.rows import Cut, Rows
from graphsplit.padding.rules import RowChecker
from graphsplit.padding.symbols import (
    MOVE_IT,
    WRITES_TOKENS,
    Guards,
    Tokens,
    UnpaddableError,
    depends_on_count,
)
from graphsplit.watching import diverting, hazards
from graphsplit.watching.diverting import Diversions, can_divert
from graphsplit.watching.paths import Path


@dataclass(frozen=True)
class PlannedCall:
    target: Target | None
    """None for a lookup, such as `x[index]`."""
    cuts: Mapping[int, Cut] | None
    """By position among the flat arguments. None if the call can stay in its graph."""
    results: Sequence[Rows | None]


@dataclass(eq=False)
class PaddingPlan:
    guards: Guards
    refusal: Reason | None = None
    calls: list[PlannedCall] = field(default_factory=list)
    outputs: list[Rows | None] = field(default_factory=list)
    trusts_an_op: bool = False
    notes: FusionNotes = field(default_factory=FusionNotes)
    sites: Sites = field(default_factory=dict)
    traces: Traces = field(default_factory=Traces)
    path: Path = field(default_factory=Path)
    novel_calls: int = 0
    """After so many of the `calls`, each call of a custom op is like an earlier one."""


class Isolation(NamedTuple):
    """The arguments for a run on fake tensors, and the state that is put back after it."""

    args: Any
    kwargs: Any
    states: Sequence[GuardSet]
    memos: Sequence[Any]
    """The run may add to these, as a library does that looks up the type of a tensor."""


def check_padding(
    model: Callable[..., Any],
    isolated: Callable[[Mapping[int, Tensor]], AbstractContextManager[Isolation]],
    token_inputs: Sequence[tuple[Tensor, int]],
    count: int,
    points: SplitPoints,
    fuser: Fuser,
) -> PaddingPlan:
    """`isolated` takes the stand-ins for the `token_inputs`, by id."""
    mode = _torch.symbolic_mode()
    size = _torch.new_size(mode, count)
    tracer = _Tracer(Tokens([size.node.expr]), mode, points)
    plan = PaddingPlan(Guards(()), calls=tracer.calls)
    sharing, fuser = fuser.traces.sharing, replace(fuser, traces=Traces(mode))
    fuser.traces.sharing = sharing
    inputs: dict[int, Tensor] = {}
    with _torch.below_autograd(), _torch.fake_execution(mode):
        for real, dim in token_inputs:
            layout = padded_layout(real, dim, size)
            inputs[id(real)] = torch.empty_strided(*layout, dtype=real.dtype, device=real.device)
            vars(inputs[id(real)]).update(items_of(real, vars(real)))
    try:
        with isolated(inputs) as (args, kwargs, states, memos):
            path = plan.path.followed(inspect.currentframe())
            with _torch.below_autograd(), _torch.fake_execution(mode), path:
                output = tracer.run(fuser.around(model), args, kwargs)
            if storage_ids(list(inputs.values())) & tracer.faking.written:
                raise UnpaddableError(*WRITES_TOKENS)
            for state in states:
                for row in split_off_growth(state, changes_in(state), memos)[0]:
                    raise UnpaddableError(f"it changes `{row.path}`.", "keep state in tensors.")
            existing = {number for state in states for number in state.ids}
            plan.outputs = _rows_of(output, tracer.tokens, existing)
    except UnpaddableError as error:
        tracer.problem = tracer.problem or error
    except Exception as error:
        raise_interrupt_behind(error)
        tracer.problem = tracer.problem or UnpaddableError(
            f"it could not be checked on fake tensors, where it raised {summary_of(error)}",
            f"give each op a fake function, or {MOVE_IT}",
            source_of_stack(traceback.extract_tb(error.__traceback__)),
        )

    guards = tracer.guards()
    plan.refusal = tracer.problem.reason if tracer.problem else None
    plan.trusts_an_op, plan.novel_calls = tracer.trusts_an_op, tracer.count_novel_calls()
    plan.notes, plan.sites, plan.traces = fuser.notes, fuser.sites, fuser.traces
    if size.node.expr.is_number:  # Any other count would fare the same.
        plan.refusal = depends_on_count(guards[-1][1] if guards else None)
    else:
        plan.guards = Guards(tracer.tokens.symbols, guards)
    return plan


def _rows_of(result: Any, tokens: Tokens, existing: Collection[int]) -> list[Rows | None]:
    found = GuardSet({"result": result}, opaque=existing)
    if any(tokens.are_in(e.value) for e in found.guards if not tensors_in(e.value)):
        raise UnpaddableError("the token count is returned.", "read it from a tensor's shape.")
    return [*map(tokens.rows, found.tensors)]


class _Tracer(RowChecker):
    def __init__(self, tokens: Tokens, mode: _torch.FakeTensorMode, points: SplitPoints) -> None:
        super().__init__(tokens)
        self.calls: list[PlannedCall] = []
        self.faking = Faking(mode)
        self._mode, self._points = mode, points
        self._in_body = False
        self._novel_calls = self._custom_calls = 0
        self._guard_lines: dict[int, str | None] = {}

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        scope = hazards.Scope(capturing=False, claims_capturing=True)
        with hazards.guarding(), hazards.inside(scope), Diversions() as diversions:
            self._points.divert_functions(diversions, self._on_split_point)
            diversions.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            diversions.add(torch.SymInt.__repr__, self._on_text)
            with self.faking.seeing_ops(), self.seeing_all():
                output = model(*args, **kwargs)
        for reason in scope.found:
            raise UnpaddableError(reason.cause, MOVE_IT, reason.source)
        return output

    def _on_text(self, proceed: Callable[[Any], str], size: Any) -> str:
        """The count's text is a symbol's name here, which only a log message can do with."""
        frame = (frame := inspect.currentframe()) and frame.f_back
        while frame is not None and frame.f_code.co_filename == diverting.__file__:
            frame = frame.f_back
        is_users = frame is not None and origin_of(frame.f_code.co_filename) is Origin.USER
        is_read = frame and is_users and not is_logging_at(frame.f_code, frame.f_lasti)
        if is_read and self.tokens.are_in(size):
            self.refuse(UnpaddableError("it turns the token count into text."))
        return proceed(size)

    def count_novel_calls(self) -> int:
        """Up to the call that is under way or comes next, if anything is new since the last."""
        if self._custom_calls != len(self.faking.custom_calls):
            self._custom_calls = len(self.faking.custom_calls)
            self._novel_calls = len(self.calls) + 1
        return self._novel_calls

    def guards(self) -> list[tuple[Any, str | None]]:
        found = enumerate(_torch.size_guards(self._mode))
        return [(guard, self._guard_lines.get(index, line)) for index, (guard, line) in found]

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.called_by(function):
            return self._on_split_point(target, function, args, kwargs)
        guards, picked = _torch.guard_count(self._mode), self.picked_rows
        result = function(*args, **kwargs)
        for index in range(guards, _torch.guard_count(self._mode)):
            self._guard_lines[index] = calling_line()
        if looks_up(function, args):
            self._note_call(
                None, args, kwargs, result, set() if self.picked_rows > picked else None
            )
        elif self.picked_rows > picked:
            self.refuse(UnpaddableError(*self.why_picked))
        return result

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.run_by(op):
            return self._on_split_point(target, op, args, kwargs)
        if self._points.has_aten_ops and op.namespace == "aten" and _torch.is_composite(op):
            with self.seeing_ops():  # One of the ops that it runs may be a split point.
                return op.decompose(*args, **kwargs)
        return super().on_op(op, args, kwargs)

    def _on_split_point(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_body:
            return function(*args, **kwargs)
        written, self.faking.written, self._in_body = self.faking.written, set(), True
        try:
            with self.unseen(), hazards.inside(None):
                args, kwargs = map_leaves(self.faking.fake, (args, kwargs))
                if can_divert(target.function):
                    result = self._rehearse(target, function, args, kwargs)
                else:
                    result = function(*args, **kwargs)
                self._note_call(target, args, kwargs, result, self.faking.written)
        finally:
            self.faking.written, self._in_body = self.faking.written | written, False
        return result

    def _rehearse(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return rehearse(registry.fakes.get(target, function), args, kwargs, self._mode)
        except ValueError as error:
            fix = "give `graphsplit.split_at` a `fake` for it."
            cause = f"the results of {target.name} are not known: {error}."
            raise UnpaddableError(cause, fix, calling_line()) from None

    def _note_call(
        self, target: Target | None, args: Any, kwargs: Any, result: Any, written: set[int] | None
    ) -> None:
        """`written` is None for a call that can stay in its graph."""
        if target is not None and target.function is not None:
            self.faking.custom_calls.add(object())  # Its body has not been seen.
        self.count_novel_calls()
        if written is None:
            self.calls.append(PlannedCall(target, None, ()))
            return
        try:
            with self.unseen():
                cuts = self._cuts(flat_arguments(args, kwargs), result, written)
                self.calls.append(PlannedCall(target, cuts, _rows_of(result, self.tokens, ())))
        except UnpaddableError as error:
            self.refuse(error)

    def _cuts(self, flat: list[Any], result: Any, written: set[int]) -> dict[int, Cut]:
        given, ids = storage_ids(flat), set(map(id, flat))
        returned = [t for t in tensors_in(result) if storage_ids(t) & given]
        if any(self.tokens.are_in(tensor) and id(tensor) not in ids for tensor in returned):
            raise UnpaddableError("it returns a view of its argument.", "return a clone.")
        cuts = {}
        for position, leaf in enumerate(flat):
            is_written = bool(storage_ids(leaf) & (written | storage_ids(returned)))
            if cut := self.tokens.cut(leaf, written=is_written):
                cuts[position] = cut
                self.note_cut(leaf, cut, is_written=is_written)
            elif not isinstance(leaf, Tensor | torch.nn.Module) and self._hides_tokens(leaf):
                raise UnpaddableError(
                    f"a {type(leaf).__name__} argument has rows for each token inside it.",
                    "pass its tensors directly, or in tuples, lists and dicts.",
                )
        return cuts

    def _hides_tokens(self, value: Any) -> bool:
        return any(self.tokens.are_in(guard.value) for guard in GuardSet({"": value}).guards)
