"""End one graph and begin the next at each split point, while the model runs."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.analysis.accesses import RepeatedCalls
from graphsplit.analysis.tracker import OpTracker
from graphsplit.breakable.breaks import Breaks
from graphsplit.breakable.call_sites import TorchCalls, call_model
from graphsplit.breakable.describe import StepLog, call_name
from graphsplit.breakable.padding_check import copying_views
from graphsplit.breakable.plans import ModelPaddingPlan
from graphsplit.breakable.split_points import AutomaticCut, SplitPoints, is_python_code
from graphsplit.declarations import registry
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.flatten import FlatInputs
from graphsplit.padding.attention import attention_over_real_keys
from graphsplit.padding.plan import CallPadding
from graphsplit.runtime.executor import CheckedRun
from graphsplit.runtime.full_graph import joins_full_graph
from graphsplit.utils.global_modes import settings_key
from graphsplit.utils.nesting import map_distinct_leaves, tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import Target, is_random
from graphsplit.utils.tensors import have_same_bits, is_ordinary, storage_address

_DIFFERENT_PATH = (
    "it takes another path than it did on fake tensors, when it was checked for padding."
)
_AS_STRIDED = torch.ops.aten.as_strided.default
NO_PADDING = 'leave out "capture_sizes".'
_WRITES_CONSTANT = "a split op writes to a tensor that the model has made on the CPU."
_RETURN_IT = "have the op make that tensor, and return it."


def _launched(executor: CheckedRun, breaks: Breaks, log: StepLog | None, *launch: Any) -> None:
    executor.launched(*launch)
    breaks.launched(*launch)
    if log:
        log.launched(*launch)


class Splitter(OpTracker):
    """Sees each torch call of the model, and lets it into the open graph or breaks the graph."""

    def __init__(
        self,
        executor: CheckedRun,
        points: SplitPoints,
        breaks: Breaks,
        copied: Collection[int],
        plan: ModelPaddingPlan | None,
        repeats: RepeatedCalls | None,
        on_fast_forward: Callable[[], None] | None,
    ) -> None:
        """`copied` has the storages of the inputs that a replay would copy.

        With `on_fast_forward`, the run stops tracking ops once the rest of the plan only repeats
        earlier calls.
        """
        self.log = StepLog(executor) if executor.events.is_detailed else None
        launched = functools.partial(_launched, executor, breaks, self.log)
        super().__init__(executor.device.device, executor.accesses, launched, repeats)
        self._executor, self._points, self._breaks, self._copied = executor, points, breaks, copied
        self._plan, self._planned = plan, iter(plan.calls) if plan else None
        self._torch_calls = TorchCalls()
        self._on_fast_forward = on_fast_forward
        self._calls_until_repeats = plan.calls_until_repeats if plan else 0
        self._fast_forward: ExitStack | None = None
        self._in_body = False
        self._host_randomness = HostRandomness(self._device)
        self.sees_every_op = points.has_aten_ops

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the model, with a graph open everywhere but at its breaks, and return its output."""
        settings = settings_key()
        if reason := self._points.undetectable_split_point():
            self._executor.scope.note(reason)
        with self.tracking() as patches:
            self._points.patch_functions(patches, self._on_split_point)
            with self.suspended():
                self._executor.begin()
            try:
                output = call_model(model, args, kwargs)
            except BaseException:
                with self.suspended():
                    self._executor.abort()
                raise
            finally:
                if self._fast_forward is not None:
                    self._fast_forward.close()
            with self.suspended():
                self._executor.end()
        self._breaks.finish(output, self._copied)
        if reason := self._host_randomness.hazard_if_alive():
            self._executor.scope.note(reason)
        if self._planned and next(self._planned, None):
            raise CaptureError(Reason(_DIFFERENT_PATH, NO_PADDING))
        if settings_key() != settings:
            self._executor.scope.note(hazards.LEAVES_MODE)
        return output

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._check_host_randomness(args, kwargs)
        target = self._points.called_by(function)
        if target := target or (None if self._depth else self._points.cut_at(function)):
            return self._on_split_point(target, function, args, kwargs)
        if self._fast_forward is not None:
            return self._call_untracked(function, args, kwargs)
        if (plan := self._plan) and not self._depth and function in plan.changed_functions:
            call = self._torch_calls.add(function)
            if reason := plan.cuts.get(call):
                name, planned = call_name(function), self._next_planned(None)
                return self._break(
                    name, None, reason, copying_views(function), args, kwargs, planned
                )
            if found := plan.attention.get(call):
                (axis, order), counts = found, self._executor.scope.token_count
                assert counts is not None
                return attention_over_real_keys(counts.view(-1)[axis], order, *args, **kwargs)
        survey, prefix = self._breaks.survey, self._breaks.prefix
        start = len(survey.sightings) if survey else 0
        self._breaks.results.note_reads(args, kwargs)
        if prefix and function is Tensor.data_ptr:
            prefix.escaped(args[0])
        result = super().on_function(function, args, kwargs)
        if survey and len(survey.sightings) > start and not self._depth:
            survey.note_torch_call(start, function, args, kwargs, result)
        return result

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not self._depth and (target := self._points.run_by(op)):
            return self._on_split_point(target, op, args, kwargs)
        if self._fast_forward is not None:
            return op(*args, **kwargs)
        self._breaks.results.note_reads(args, kwargs)
        if op is _AS_STRIDED and storage_address(args[0]) in self._copied:
            hazards.report(*hazards.REACHES_OUTSIDE)
        if not self._depth and self._host_randomness.is_draw(op, args, kwargs):
            return self._draw_on_host(op, args, kwargs)
        return super().on_op(op, args, kwargs)

    def _draw_on_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op that draws random numbers on the host, and track its result."""
        self._host_randomness.add(result := op(*args, **kwargs))
        made = set(map(storage_address, tensors_in(result)))
        self._accesses.own |= made
        # A freed constant may have had the same address, and these numbers are no constant.
        self._constants.note_op(op, set(), made, on_host=False)
        return result

    def _check_host_randomness(self, *given: Any) -> None:
        """Note a hazard if a call is given host random numbers. It may read them with no op."""
        if self._host_randomness.hazard_if_alive():
            with self.suspended():
                reason = self._host_randomness.hazard_in(FlatInputs(given).tensors)
            if reason:
                self._executor.scope.note(reason)

    def on_inductor_code(self, proceed: Any, compiled: Any, inputs: list[Any]) -> Any:
        self._check_host_randomness(inputs)
        self._breaks.results.note_reads(inputs)
        return super().on_inductor_code(proceed, compiled, inputs)

    def as_one_launch(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, tracked: bool = True
    ) -> Any:
        if self.log and not self._depth:
            self.log.calling(function)
        return super().as_one_launch(function, args, kwargs, tracked=tracked)

    def _on_split_point(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_body:
            self._executor.split_points.add(target)
            return function(*args, **kwargs)
        self._check_host_randomness(args, kwargs)
        executor, is_plain = self._executor, is_python_code(target)
        if isinstance(target, AutomaticCut):
            if self._depth:
                return function(*args, **kwargs)
            planned = self._next_planned(target)
            return self._break(target.name, target, target.reason, function, args, kwargs, planned)
        executor.split_points.add(target)
        is_captured = executor.is_full_graph and registry.is_capturable(target)
        if not self._depth and self._try_fast_forward():
            if is_captured and registry.is_padding_safe(target):
                return self._call_untracked(function, args, kwargs)
            with hazards.inside(None):
                return self._call_untracked(function, args, kwargs)
        if self._depth:
            if not is_captured:
                hazards.report(hazards.nested_split_point(target.name))
            if is_plain:
                return function(*args, **kwargs)
            return super().on_function(function, args, kwargs)
        planned = self._next_planned(target)
        is_padded, source = planned is not None, calling_line()
        if is_captured:  # A loose result has no buffer, and no padding rows.
            given = tensors_in((args, kwargs))
            takes_one = any(map(self._breaks.results.is_out_of_reach, given))
            is_captured = not takes_one and not (planned and planned.unplaced)
        joins = is_captured and joins_full_graph(target, source, is_padded=is_padded)
        if isinstance(joins, Reason):
            executor.left_out.append(joins)
        elif joins:
            if self.log:
                self.log.split_point(target.name, source, is_captured=True)
            return self._capture_split_point(function, args, kwargs)
        return self._break(target.name, target, None, function, args, kwargs, planned)

    def _capture_split_point(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._breaks.results.note_reads(args, kwargs)
        with hazards.inside(self._executor.scope, None, hazards.KEEP_OUT_OF_FULL_GRAPHS):
            survey = self._breaks.survey
            with survey.inside_a_split_point() if survey else nullcontext():
                return self.as_one_launch(function, args, kwargs)

    def _try_fast_forward(self) -> bool:
        """Start to fast-forward if the run may, and return whether it does.

        That can begin only at a split point. The rest of the run then goes untracked.
        """
        only_repeats_remain = (
            self._calls_until_repeats <= 0 and self._repeats and self._repeats.are_steady
        )
        if self._fast_forward is None and self._on_fast_forward and only_repeats_remain:
            with self.suspended():
                self._executor.end()
            self._planned, self._fast_forward = None, ExitStack()
            # The rest still counts as captured, but only the recording reports its hazards.
            self._fast_forward.enter_context(
                hazards.inside(replace(self._executor.scope, found=[]))
            )
            self._on_fast_forward()
        return self._fast_forward is not None

    def _call_untracked(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self.suspended():
            if not torch.is_grad_enabled():
                function = self._bodies.of(function, args, kwargs)
            return function(*args, **kwargs)

    def _next_planned(self, target: Target | None) -> CallPadding | None:
        """Return the plan's next call, which must be of `target`, or None in an unpadded run."""
        if self._planned is None:
            return None
        planned = next(self._planned, None)
        self._calls_until_repeats -= 1
        if planned is None or planned.target != target:
            raise CaptureError(Reason(_DIFFERENT_PATH, NO_PADDING, calling_line()))
        return planned

    def _break(
        self,
        name: str,
        target: Target | None,
        reason: Reason | None,
        function: Any,
        args: Any,
        kwargs: Any,
        planned: CallPadding | None,
    ) -> Any:
        """End the graph, make the call, and begin the next.

        An automatic cut has a `reason`. One that only padding needs has no `target`.
        """
        with self.suspended():
            self._executor.end()
            self._in_body, source = True, calling_line()
            if self.log and reason:
                self.log.automatic_cut(name, reason)
            elif self.log:
                self.log.split_point(name, source, is_captured=False)
            try:
                if self._executor.records and self._constants.storages:
                    args, kwargs = map_distinct_leaves(self._as_it_is_now, (args, kwargs))
                with self._checking_constants(tensors_in((args, kwargs))):
                    call = name, source, target, function, args, kwargs, planned
                    result = self._breaks.call(*call)
                if self.log:
                    self.log.returned(name, function, args, kwargs, result)
                return result
            finally:
                self._in_body = False
                self._executor.begin()

    def _is_host_constant(self, value: Any) -> bool:
        is_on_host = isinstance(value, Tensor) and value.device != self._device
        return is_on_host and self._constants.holds(value)

    def _as_it_is_now(self, value: Any) -> Any:
        """Copy a host constant for a tape, since the model may go on to change it."""
        if not self._is_host_constant(value):
            return value
        self._constants.storages.add(address := storage_address(copy := value.clone()))
        self._accesses.own.add(address)
        return copy

    @contextmanager
    def _checking_constants(self, given: Iterable[Tensor]) -> Iterator[None]:
        """Note a hazard if this block changes a host constant, which a replay does not remake."""
        constants = [(x, x.clone()) for x in given if self._is_host_constant(x)]
        yield
        if not all(have_same_bits(*pair) for pair in constants):
            self._executor.scope.note(Reason(_WRITES_CONSTANT, _RETURN_IT, calling_line()))


class HostRandomness:
    """Tracks random numbers that are drawn off the device, as LayerDrop's are even in eval mode.

    A replay draws none. That is harmless only if none is passed to a call or outlives the model's
    call.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive = weakref.WeakKeyDictionary[torch.UntypedStorage, Reason]()

    def is_draw(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Whether the op draws on another device, from the default generator and no tensor."""
        target = kwargs.get("device")
        return (
            target is not None
            and torch.device(target).type != self._device.type
            and isinstance(op, _torch.OpOverload)
            and is_random(op)
            and kwargs.get("generator") is None
            and not tensors_in((args, kwargs))
        )

    def add(self, result: Any) -> None:
        """Track the tensors in `result` for as long as their memory is alive."""
        for tensor in tensors_in(result):
            self._alive[tensor.untyped_storage()] = Reason(
                f"it draws random numbers on {tensor.device}, which a replay would not do.",
                f"draw them on {self._device}.",
                calling_line(),
            )

    def hazard_if_alive(self) -> Reason | None:
        """Return the hazard of any random numbers that are still alive."""
        return next(self._alive.values(), None)

    def hazard_in(self, tensors: Iterable[Tensor]) -> Reason | None:
        """Return the hazard of any random numbers that are in `tensors`."""
        storages = (tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor))
        return next(filter(None, map(self._alive.get, storages)), None)
