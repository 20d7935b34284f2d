"""Make the padding plan of an uncompiled model, by running it once on fake tensors."""

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards, patching
from graphsplit.analysis.patching import Patches
from graphsplit.breakable.call_sites import (
    TorchCall,
    TorchCalls,
    call_model,
    is_in_compiled_code,
    line_in_model,
)
from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.fake_ops import CachedFakeOps
from graphsplit.breakable.lazy.region import LazyFuser
from graphsplit.breakable.lazy.traces import TraceTree
from graphsplit.breakable.plans import DIFFERENT_PATH, ModelPaddingPlan
from graphsplit.breakable.results import ObservedResult, SiteFacts
from graphsplit.breakable.split_points import (
    AutomaticCut,
    SplitPoints,
    is_python_code,
    needs_observing,
)
from graphsplit.declarations import registry
from graphsplit.declarations.infer_outputs import infer_outputs
from graphsplit.errors import Reason, raise_interrupt_behind, summary_of
from graphsplit.guards.bytecode import is_logging_at
from graphsplit.guards.flatten import items_of, objects_in
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.mutations import changes_in, split_off_growth
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.padding.analysis import WRITTEN_VIEW, PaddingAnalysis
from graphsplit.padding.attention import attention_over_real_keys, axis_of_keys
from graphsplit.padding.plan import (
    MOVE_TO_SPLIT_OP,
    WRITES_TOKENS,
    CallPadding,
    Counts,
    PaddedDims,
    depends_on_count,
)
from graphsplit.padding.symbols import TokenSymbols, UnpaddableError
from graphsplit.utils.nesting import flat_arguments, map_leaves, tensors_in
from graphsplit.utils.source import calling_line, source_of_stack
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import SYMBOLIC, memory_order, padded_layout, storage_ids


def copying_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a cut so that it returns a copy of each view, whose address varies with the count."""

    def copying(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        storages, ids = storage_ids(given), {*map(id, given)}

        def copy(leaf: Any) -> Any:
            is_view = isinstance(leaf, Tensor) and _torch.storage_id(leaf) in storages
            return leaf.clone() if is_view and id(leaf) not in ids else leaf

        return map_leaves(copy, function(*args, **kwargs))

    return copying


class Isolation(NamedTuple):
    """The arguments for a run on fake tensors, and the state that is put back after it."""

    args: Any
    kwargs: Any
    states: Sequence[GuardSet]
    memos: Sequence[Any]
    """Caches that the run may add to, as a library does when it looks up a tensor's type."""


def check_padding(
    model: Callable[..., Any],
    isolated: Callable[[Mapping[int, Tensor]], AbstractContextManager[Isolation]],
    token_inputs: Sequence[tuple[Tensor, Mapping[int, int]]],
    counts: Counts,
    fuser: LazyFuser,
    learned: LearnedCuts,
    observed: Sequence[ObservedResult],
) -> ModelPaddingPlan:
    """Run the model on fake tensors with a symbolic token count, and return its plan.

    `token_inputs` has each tensor to pad, with the axis of each dim. `isolated` takes their fake
    replacements, by id, and undoes the run's changes to Python state. `observed` has the results
    of the real run that came before, from the bodies that must not run again.
    """
    mode = _torch.symbolic_mode()
    sizes = [_torch.new_size(mode, count) if count > 1 else count for count in counts]
    symbolic = {axis: size for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    tokens = TokenSymbols({size.node.expr: axis for axis, size in symbolic.items()})
    analysis = _ModelAnalysis(tokens, mode, fuser.points, learned, observed, [*symbolic.values()])
    plan = ModelPaddingPlan(calls=analysis.calls, cuts=analysis.cuts, attention=analysis.attention)
    sharing, fuser = fuser.traces.sharing, replace(fuser, traces=TraceTree(mode))
    fuser.traces.sharing = sharing
    inputs: dict[int, Tensor] = {}
    with _torch.below_autograd(), _torch.fake_execution(mode):
        for real, axes in token_inputs:
            layout = padded_layout(real, axes, sizes)
            inputs[id(real)] = torch.empty_strided(*layout, dtype=real.dtype, device=real.device)
            vars(inputs[id(real)]).update(items_of(real, vars(real)))
    try:
        with isolated(inputs) as (args, kwargs, states, memos):
            path = plan.path.recording(inspect.currentframe())
            with _torch.below_autograd(), _torch.fake_execution(mode), path:
                output = analysis.run(fuser.around(model), args, kwargs)
            if storage_ids(list(inputs.values())) & analysis.fake_ops.written:
                raise UnpaddableError(*WRITES_TOKENS)
            for state in states:
                for guard in split_off_growth(state, changes_in(state), memos)[0]:
                    raise UnpaddableError(f"it changes `{guard.path}`.", "keep state in tensors.")
            existing = {object_id for state in states for object_id in state.ids}
            plan.outputs = _padded_dims_in(output, tokens, existing)
            returned = GuardSet({"": output}, opaque=existing).tensors
            analysis.check_returned_views(storage_ids(returned), storage_ids([*inputs.values()]))
    except UnpaddableError as error:
        analysis.problem = analysis.problem or error
    except Exception as error:
        raise_interrupt_behind(error)
        analysis.problem = analysis.problem or UnpaddableError(
            f"it could not be checked on fake tensors, where it raised {summary_of(error)}",
            f"give each op a fake function, or {MOVE_TO_SPLIT_OP}",
            source_of_stack(traceback.extract_tb(error.__traceback__)),
        )

    guards = analysis.guards()
    plan.refusal = analysis.problem.reason if analysis.problem else None
    plan.trusts_an_op, plan.masks_keys = analysis.trusts_an_op, bool(plan.attention)
    plan.has_guesses = bool(observed)
    plan.calls_until_repeats = analysis.update_calls_until_repeats()
    plan.notes, plan.sites, plan.traces = fuser.notes, fuser.sites, fuser.traces
    if {size.node.expr for size in symbolic.values()} != tokens.symbols.keys():
        # A count has become a number, or the other count. Any other call would fare the same.
        plan.refusal = depends_on_count(guards[-1][1] if guards else None)
    else:
        plan.symbols, plan.guards = analysis.tokens.symbols, guards
    return plan


def _padded_dims_in(
    result: Any, tokens: TokenSymbols, existing: Collection[int], loose: Sequence[Tensor] = ()
) -> list[PaddedDims | None]:
    """Return the padded dims of each tensor in `result`, without looking into `existing` ids."""
    found, unpadded = GuardSet({"result": result}, opaque=existing), {*map(id, loose)}
    if any(tokens.are_in(guard.value) for guard in found.guards if not tensors_in(guard.value)):
        raise UnpaddableError("the token count is returned.", "read it from a tensor's shape.")
    return [None if id(x) in unpadded else tokens.padded_dims(x) for x in found.tensors]


def _writing_copies_back(call: CallPadding) -> CallPadding:
    """A body gets a copy of rows that have gaps, and a later call of it may write to that."""
    unpads = {
        position: replace(x, refills=True) if isinstance(x, PaddedDims) and x.has_gaps else x
        for position, x in call.unpads.items()
    }
    return replace(call, unpads=unpads)


class _ModelAnalysis(PaddingAnalysis):
    """Checks the ops of an uncompiled model, and plans its calls between graphs."""

    def __init__(
        self,
        tokens: TokenSymbols,
        mode: _torch.FakeTensorMode,
        points: SplitPoints,
        learned: LearnedCuts,
        observed: Sequence[ObservedResult],
        counts: Sequence[torch.SymInt],
    ) -> None:
        super().__init__(tokens)
        self._learned, self._observed, self._counts = learned, iter(observed), counts
        self._loose: dict[int, Tensor] = {}
        """The results that no graph reads, by id. They have no padding rows."""
        self.fake_ops = CachedFakeOps(mode)
        self._mode, self._points = mode, points
        self._in_body = False
        self._calls_until_repeats = self._custom_call_count = 0
        self._guard_lines: dict[int, str | None] = {}
        self.cuts: dict[TorchCall, Reason] = {}
        self.attention: dict[TorchCall, tuple[int, Sequence[int]]] = {}
        self._torch_calls = TorchCalls()
        self._copied_views: list[tuple[Tensor, Tensor, str | None]] = []
        """Each view that a cut takes, with the copy that the model gets, and its line."""

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        scope = hazards.CaptureScope(capturing=False, claims_capturing=True)
        with hazards.patching_torch(), hazards.inside(scope), Patches() as patches:
            self._points.patch_functions(patches, self._on_split_point)
            patches.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            patches.add(torch.SymInt.__repr__, self._on_repr)
            with self.fake_ops.intercept_ops(), self.intercept_all():
                output = call_model(model, args, kwargs)
        self._check_nothing_needs_a_cut()
        for reason in scope.found:
            raise UnpaddableError(reason.cause, MOVE_TO_SPLIT_OP, reason.source)
        return output

    def _on_repr(self, proceed: Callable[[Any], str], size: Any) -> str:
        """Refuse a model that turns the token count into text, other than for a log message.

        In this run, that text would be the name of a symbol.
        """
        frame = (frame := inspect.currentframe()) and frame.f_back
        while frame is not None and frame.f_code.co_filename == patching.__file__:
            frame = frame.f_back
        is_user_code = frame is not None and origin_of(frame.f_code.co_filename) is Origin.USER
        is_read = frame and is_user_code and not is_logging_at(frame.f_code, frame.f_lasti)
        if is_read and self.tokens.are_in(size):
            self.refuse(UnpaddableError("it turns the token count into text."))
        return proceed(size)

    def update_calls_until_repeats(self) -> int:
        """Update and return `calls_until_repeats`.

        If a custom op has had a new kind of call since the last update, the number grows to include
        the planned call that is under way or comes next.
        """
        if self._custom_call_count != len(self.fake_ops.custom_calls):
            self._custom_call_count = len(self.fake_ops.custom_calls)
            self._calls_until_repeats = len(self.calls) + 1
        return self._calls_until_repeats

    def guards(self) -> list[tuple[Any, str | None]]:
        """Return the guards on sizes, each with the user's line that caused it."""
        found = enumerate(_torch.size_guards(self._mode))
        return [(guard, self._guard_lines.get(index, line)) for index, (guard, line) in found]

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.called_by(function) or self._points.cut_at(function):
            return self._on_split_point(target, function, args, kwargs)
        call, guards_before = self._torch_calls.add(function), _torch.guard_count(self._mode)
        axis = axis_of_keys(self.tokens, function, args, kwargs)
        if axis is not None and not is_in_compiled_code():
            result = self._attend(call, axis, args, kwargs)
        else:
            self._check_nothing_needs_a_cut()
            with self._noting_writes() as written:
                result = function(*args, **kwargs)
            if reason := self.take_cut():
                result = self._cut_at(call, reason, args, kwargs, result, written)
        for index in range(guards_before, _torch.guard_count(self._mode)):
            self._guard_lines[index] = calling_line()
        return result

    def _attend(self, call: TorchCall, axis: int, args: Any, kwargs: Any) -> Tensor:
        """Plan an attention call that stays in its graph, and masks its padding keys."""
        with self.suspended():
            with _torch.without_guards(self._mode):
                like = call.function(*args, **kwargs)
            self.attention[call] = axis, (order := memory_order(like))
            length = like.new_empty((), dtype=torch.int32)
            self.taint(result := attention_over_real_keys(length, order, *args, **kwargs))
        return result

    def _cut_at(
        self,
        call: TorchCall,
        reason: Reason,
        args: Any,
        kwargs: Any,
        result: Any,
        written: set[int],
    ) -> Any:
        """Plan a torch call that mixes rows, and return its result as a padded run has it."""
        if is_in_compiled_code():
            self.refuse(UnpaddableError(reason.cause, source=reason.source))
            return result
        self.cuts[call] = reason
        with self.suspended():
            try:
                self.check_copied_views(result, (args, kwargs))
            except UnpaddableError as error:
                self.refuse(error)
            copied = copying_views(lambda *args, **kwargs: result)(*args, **kwargs)
            pairs = zip(tensors_in(result), tensors_in(copied), strict=True)
            self._copied_views += [(x, y, reason.source) for x, y in pairs if x is not y]
        self._note_call(None, args, kwargs, copied, written)
        return copied

    def _check_nothing_needs_a_cut(self) -> None:
        """Refuse if an op mixes rows outside any torch call, as one from TorchScript can."""
        if reason := self.take_cut():
            self.refuse(UnpaddableError(reason.cause, source=reason.source))

    @contextmanager
    def _noting_writes(self) -> Iterator[set[int]]:
        """Yield the storages that this block writes to. None may be that of a copied view."""
        earlier, self.fake_ops.written = self.fake_ops.written, set()
        try:
            yield (written := self.fake_ops.written)
        finally:
            earlier |= written
            self.fake_ops.written = earlier
        for view, copy, source in self._copied_views if written else ():
            if written & storage_ids((view, copy)):
                self.refuse(UnpaddableError(WRITTEN_VIEW, source=source))

    def check_returned_views(self, outputs: set[int], inputs: set[int]) -> None:
        """Raise UnpaddableError if the caller gets the copy of a view, and has its base too."""
        for view, copy, source in self._copied_views:
            if storage_ids(copy) & outputs and storage_ids(view) & (outputs | inputs):
                cause = "it returns a view across the tokens, whose base the caller has too."
                raise UnpaddableError(cause, source=source)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.run_by(op):
            return self._on_split_point(target, op, args, kwargs)
        if self._points.has_aten_ops and op.namespace == "aten" and _torch.is_composite(op):
            with self.intercept_ops():  # One of the ops that it runs may be a split point.
                return op.decompose(*args, **kwargs)
        return super().on_op(op, args, kwargs)

    def _on_split_point(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_body:
            return function(*args, **kwargs)
        self._in_body = True
        try:
            with self.suspended(), hazards.inside(None), self._noting_writes() as written:
                args, kwargs = map_leaves(self.fake_ops.to_fake, (args, kwargs))
                facts = self._learned.facts_of((target.name, line_in_model()))
                if needs_observing(target, self._learned.hidden is not None):
                    result = self._as_observed(target, facts, tensors_in((args, kwargs)), written)
                elif is_python_code(target):
                    result = self._infer_outputs(target, function, args, kwargs)
                else:
                    result = function(*args, **kwargs)
                self._note_call(target, args, kwargs, result, written, facts.is_loose)
        finally:
            self._in_body = False
        return result

    def _as_observed(
        self, target: Target, facts: SiteFacts, given: Sequence[Tensor], written: set[int]
    ) -> Any:
        """Return a result like the real run's, and add what that call wrote to `written`."""
        if (observed := next(self._observed, None)) is None or observed.target != target:
            raise UnpaddableError(DIFFERENT_PATH, source=calling_line())
        written |= storage_ids([given[index] for index in observed.written])
        try:
            return observed.fake(given, self._counts, may_copy=not facts.is_written)
        except ValueError as error:
            raise UnpaddableError(f"{error}.", "return a clone.", calling_line()) from None

    def _infer_outputs(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return infer_outputs(registry.fakes.get(target, function), args, kwargs, self._mode)
        except ValueError as error:
            fix = "give `graphsplit.split_at` a `fake` for it."
            cause = f"the results of {target.name} are not known: {error}."
            raise UnpaddableError(cause, fix, calling_line()) from None

    def _note_call(
        self,
        target: Target | None,
        args: Any,
        kwargs: Any,
        result: Any,
        written: set[int],
        is_loose: Callable[[int], bool] = lambda _: False,
    ) -> None:
        """Plan a call that writes to these storages. A cut for padding has no `target`."""
        if target is not None and target.function is not None:
            self.fake_ops.custom_calls.add(object())  # Its body has not been seen.
        self.update_calls_until_repeats()
        try:
            with self.suspended():
                given = [None if id(x) in self._loose else x for x in flat_arguments(args, kwargs)]
                written = written | self._returned_arguments(given, result)
                objects, in_graphs = {*map(id, objects_in(given))}, storage_ids(given)
                loose = {
                    position: tensor
                    for position, tensor in enumerate(
                        GuardSet({"": result}, opaque=objects).tensors
                    )
                    if is_loose(position) and not storage_ids(tensor) & in_graphs
                }
                self._loose |= {id(tensor): tensor for tensor in loose.values()}
                outputs = _padded_dims_in(result, self.tokens, objects, [*loose.values()])
                call = self.plan_call(given, written, outputs, target, unplaced={*loose})
                if isinstance(target, AutomaticCut) and is_python_code(target):
                    self.calls[-1] = _writing_copies_back(call)
        except UnpaddableError as error:
            self.refuse(error)

    def _returned_arguments(self, arguments: list[Any], result: Any) -> set[int]:
        """Return the storages of the arguments that the call returns.

        Raise UnpaddableError if the call could not be given real rows only.
        """
        given, ids = storage_ids(arguments), set(map(id, arguments))
        returned = [t for t in tensors_in(result) if storage_ids(t) & given]
        if any(self.tokens.are_in(tensor) and id(tensor) not in ids for tensor in returned):
            raise UnpaddableError("it returns a view of its argument.", "return a clone.")
        for leaf in arguments:
            is_object = not isinstance(leaf, (Tensor, torch.nn.Module, torch.Size, *SYMBOLIC))
            if is_object and self._holds_tokens(leaf):
                raise UnpaddableError(
                    f"a {type(leaf).__name__} argument has rows for each token inside it.",
                    "pass its tensors directly, or in tuples, lists and dicts.",
                )
        return storage_ids(returned)

    def _holds_tokens(self, value: Any) -> bool:
        """Whether anything inside the object `value` depends on the token count."""
        return any(
            self.tokens.are_in(guard.value)
            for guard in GuardSet({"": value}, hidden=self._learned.hidden).guards
        )
