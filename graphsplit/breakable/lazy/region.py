"""Put off the torch calls of a marked function until it returns, so that passes can rewrite them.

Its Python runs on every call, so nothing that it reads can go stale. Each result is a stand-in with
no memory. Catching up makes the calls, and turns each stand-in that anything still refers to into
its real tensor. A call that cannot be put off, such as `.item()`, brings that forward.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.analysis.patching import Patches
from graphsplit.breakable.lazy.traces import (
    CannotDeferError,
    LazySchedule,
    TraceNode,
    TraceTree,
    call_key,
)
from graphsplit.breakable.split_points import SplitPoints
from graphsplit.debug.dump import reporting_passes
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, Reason, summary_of
from graphsplit.events import EventStream
from graphsplit.fusion.discovery import Passes, handled_by
from graphsplit.fusion.rewrite import FusionNotes, FusionSite
from graphsplit.guards.mutations import kernels_of, reachable_from, shared_stores
from graphsplit.guards.read_set import ReadSet
from graphsplit.utils.global_modes import Modes, settings_beyond_autograd, settings_key
from graphsplit.utils.nesting import Slot, map_leaves, tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import aten_name, is_custom_op, sole_overload
from graphsplit.utils.tensors import is_ordinary

# A stand-in can answer these. Its strides are only those of a fake tensor, which may be off.
_QUERIES = {"__len__", "dim", "element_size", "is_floating_point", "is_complex", "ndimension"}
_QUERIES |= {"numel", "size", "device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_meta"}
_QUERIES |= {"itemsize", "layout", "ndim", "requires_grad", "shape"}
_UNMARK = "move that out of the function marked with `@graphsplit.fusible`."
_OUT_OF_SIGHT = Reason(
    "it gives a tensor that is not computed yet to native code, a transform or another thread.",
    _UNMARK,
)


class _LazyTensor(Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        failures = (vars(tensor).get("graphsplit_failure") for tensor in tensors_in((args, kwargs)))
        reason = next(filter(None, failures), _OUT_OF_SIGHT)
        raise GraphsplitError(
            Reason(reason.cause, reason.fix, calling_line()).message("cannot run")
        )


class ScheduleSource(Protocol):
    """What the deferrals of one call of the model share."""

    traces: TraceTree
    device: torch.device
    ops: dict[str, Reason | None]

    def script_for(
        self,
        code: Hashable,
        step: TraceNode,
        inputs: Sequence[Tensor],
        outputs: tuple[int, ...],
        interruption: Reason | None,
    ) -> LazySchedule: ...


class LazyRegion(Interceptor):
    """One call of a marked function."""

    def __init__(self, scripter: ScheduleSource, function: Callable[..., Any], args: Any) -> None:
        self._scripter, self._function, self._args = scripter, function, args
        self._code = getattr(function, "__code__", function)
        self._step: TraceNode | None = None
        self._inputs: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        """By id: of the inputs, and of the stand-ins, which may since have died."""
        self._stand_ins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._input_numbers: set[int] = set()
        self._settings: Hashable = None
        self._modes = Modes()
        self._is_examining = False

    @contextmanager
    def seeing_both(self) -> Iterator[None]:
        with self.seeing_functions(), self.seeing_ops():
            yield

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A marked function inside another is just a part of it."""
        return function(*args, **kwargs)

    def on_plain_split_point(self, target: Any, proceed: Any, args: Any, kwargs: Any) -> Any:
        if self._is_examining:
            raise CannotDeferError
        self.flush_deferred(f"the split point {target.name}")
        return self._call_now(proceed, args, kwargs)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, called = getattr(function, "__name__", ""), (function, args, kwargs)
        if name == "__get__":
            name = function.__self__.__name__
            called = getattr, (*args, name), {}
        op = sole_overload(function)
        if name in _QUERIES and op is None:
            with _torch.without_function_modes():
                return function(*args, **kwargs)
        if not (op or tensors_in((args, kwargs)) or aten_name(function)):
            return self._call_now(function, args, kwargs)  # It cannot tell what has been put off.
        if self._step is not None and settings_key() != self._settings:
            self.flush_deferred("a change of autocast or grad mode")
        try:
            with _torch.without_function_modes():
                return self._defer(*called)
        except CannotDeferError as error:
            why = str(error) or f"`{name.removesuffix('.default')}`"
        self.flush_deferred(why)
        if op is not None:
            self._scripter.ops.setdefault(op.name(), _interruption(why))
        return self._call_now(function, args, kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Only code that no function mode sees gets here, such as TorchScript."""
        if not isinstance(op, _torch.OpOverload) or op.namespace == "prim":
            return op(*args, **kwargs)
        if self._step is not None and not torch.overrides.has_torch_function_unary(None):
            # Split points are seen by a function mode too, so now is no time to make the calls.
            raise GraphsplitError(
                Reason(_OUT_OF_SIGHT.cause, _UNMARK, calling_line()).message("cannot run")
            )
        self.flush_deferred("native code")
        return self._call_now(lambda: _torch.call_past_function_modes(op, args, kwargs), (), {})

    def flush_deferred(self, why: str | None) -> None:
        """`why` is what cannot wait, or None at the function's end."""
        step, inputs, stand_ins = self._step, self._inputs, dict(self._stand_ins)
        if step is None:
            return
        self._step, self._inputs, self._numbers, self._input_numbers = None, [], {}, set()
        self._stand_ins.clear()
        results: dict[int, Tensor] = {}
        try:
            with self.unseen(), handled_by(None), self._earlier_modes(step):
                interruption = None if why is None else _interruption(why)
                script = self._scripter.script_for(
                    self._code, step, inputs, (*stand_ins,), interruption
                )
                script.run(inputs, results)
        except BaseException as error:
            cause = f"this tensor was never computed: an earlier call raised {summary_of(error)}"
            for stand_in in stand_ins.values():
                vars(stand_in)["graphsplit_failure"] = Reason(
                    cause, "make the state that holds it anew."
                )
            raise
        finally:
            with _torch.without_modes(lambda _: True):
                for position, stand_in in enumerate(stand_ins.values()):
                    if position in results:
                        _materialize(stand_in, results[position], step)

    @contextmanager
    def _earlier_modes(self, step: TraceNode) -> Iterator[None]:
        if settings_key() == self._settings:
            yield
            return
        with self._modes.since(Modes.current()).entered():
            if settings_key() != self._settings:
                cause = "it changes a global setting, such as TF32, between its torch calls."
                raise GraphsplitError(Reason(cause, _UNMARK, step.source).message("cannot run"))
            yield

    def _call_now(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.unseen(), handled_by(None):
            return function(*args, **kwargs)

    def _shares_state(self, op: _torch.OpOverload) -> bool:
        """Then the body must run where it is called, between the function's stores and reads."""
        known = self._scripter.traces.sharing
        if (self._code, op) not in known:
            ours, its = self._reads, reachable_from(*kernels_of(op))
            known[self._code, op] = any((*shared_stores(ours, its), *shared_stores(its, ours)))
        return known[self._code, op]

    @functools.cached_property
    def _reads(self) -> ReadSet:
        modules = [arg for arg in self._args if isinstance(arg, torch.nn.Module)]
        return reachable_from(self._function, *modules, values=self._args)

    def _defer(self, function: Any, args: Any, kwargs: Any) -> Any:
        if "out" in kwargs or function is Tensor.data_ptr:
            raise CannotDeferError
        if (op := sole_overload(function)) and is_custom_op(op) and self._shares_state(op):
            raise CannotDeferError("Python state that the function and the op's body share")
        traces, device, step = self._scripter.traces, self._scripter.device, self._step
        if step is None:
            self._settings, self._modes = settings_key(), Modes.current()
            # Calls are examined without gradients, whatever the caller's mode.
            step = traces.start((self._code, settings_beyond_autograd(), device, registry.version))
        given: dict[int, Tensor] = {}
        new: dict[int, int] = {}

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            number = self._numbers.get(id(leaf), -1)
            if number not in self._input_numbers and self._stand_ins.get(number) is not leaf:
                number = new.setdefault(id(leaf), len(step.fakes) + len(new))
            given[number] = leaf
            return Slot(number)

        arguments = map_leaves(slot, (args, kwargs))
        new_inputs = [given[number] for number in new.values()]
        for new_input in new_inputs:
            _check_input(new_input, device)
        key = call_key(function, arguments, new_inputs)
        if key not in step.following:
            self._is_examining = True
            try:
                step.following[key] = traces.examine(step, function, arguments, new_inputs, device)
            finally:
                self._is_examining = False
        if (following := step.following[key]) is None:
            raise CannotDeferError
        self._step = following
        self._inputs += new_inputs
        self._numbers |= new
        self._input_numbers.update(new.values())

        def tensor(slot: Slot | None) -> Tensor | None:
            if slot is not None and slot.index not in given:
                made = given[slot.index] = _torch.hollow_like(
                    following.fakes[slot.index], _LazyTensor
                )
                self._numbers[id(made)], self._stand_ins[slot.index] = slot.index, made
            return None if slot is None else given[slot.index]

        return map_leaves(tensor, following.result)


def _interruption(why: str) -> Reason:
    return Reason(
        f"The marked function's calls were made early, because of {why}.",
        "Nothing is fused across that, and a variable that still holds a tensor then is a user.",
        calling_line(),
    )


def _check_input(tensor: Tensor, device: torch.device) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise CannotDeferError("gradients, which `torch.no_grad()` turns off")
    if not (is_ordinary(tensor) or type(tensor) is _torch.FakeTensor) or tensor.device != device:
        raise CannotDeferError("an unusual tensor, or one on another device")
    # Such memory is lent, as by numpy, whose writes no mode sees.
    if tensor.is_cpu and type(tensor) is Tensor and not tensor.untyped_storage().resizable():
        raise CannotDeferError("a tensor that shares memory with an array")


def _materialize(stand_in: Tensor, result: Tensor, step: TraceNode) -> None:
    found, promised = (f"{x.dtype}{[*x.shape]}" for x in (result, stand_in))
    vars(stand_in).pop("graphsplit_failure", None)
    _torch.turn_into(stand_in, result)
    if found != promised:  # The function's Python has gone by the promise.
        reason = Reason(
            f"a result is {found}, where a fake function promised {promised}. State may be partly "
            "updated.",
            "correct the fake function of the custom op that it comes from.",
            step.source,
        )
        raise GraphsplitError(reason.message("cannot go on after"))


FusionSites = Mapping[Hashable, Collection[FusionSite]]
"""For each run of calls: by its function, and by how many of that function's came before it."""


@dataclass(eq=False)
class LazyFuser:
    traces: TraceTree
    passes: Passes
    options: Options
    device: torch.device
    events: EventStream
    allowed: FusionSites | None = None
    """The only places at which to fuse."""
    notes: FusionNotes = field(init=False, default_factory=FusionNotes)
    sites: dict[Hashable, Collection[FusionSite]] = field(init=False, default_factory=dict)
    """Those at which it has fused."""
    ops: dict[str, Reason | None] = field(init=False, default_factory=dict)
    """The ops that marked functions ran, each with what kept the passes from seeing its users."""
    _runs: Counter[Hashable] = field(init=False, default_factory=Counter)

    @cached_property
    def _points(self) -> SplitPoints:
        return SplitPoints(self.options)

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with handled_by(self if self.passes else None):
                return model(*args, **kwargs)

        return run

    def stop(self) -> None:
        """Let marked functions run as they are from now on."""
        self.passes = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.passes:
            return function(*args, **kwargs)
        deferral = LazyRegion(self, function, args)
        with Patches() as patches, handled_by(deferral), deferral.seeing_both():
            self._points.patch_functions(patches, deferral.on_plain_split_point)
            patches.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            try:
                return function(*args, **kwargs)
            finally:
                deferral.flush_deferred(None)

    def flush_deferred(self, why: str | None) -> None:
        """Outside a marked function, nothing is put off."""

    def script_for(
        self,
        code: Hashable,
        step: TraceNode,
        inputs: Sequence[Tensor],
        outputs: tuple[int, ...],
        interruption: Reason | None,
    ) -> LazySchedule:
        """For the run that ends in `step`: at the function's end, or else at an `interruption`."""
        run, split_points = (code, self._runs[code]), self._points.targets
        self._runs[code] += 1
        allowed = None if self.allowed is None else frozenset(self.allowed.get(run, ()))
        scope = getattr(code, "co_qualname", "a marked function")
        passes = reporting_passes(self.passes, scope, self.events)
        script = step.script(outputs, passes, split_points, allowed)
        notes = script.notes
        with _torch.without_function_modes():
            if not notes.hold_for(inputs):
                script, notes = step.script(outputs, {}, split_points, None), notes.unfused()
        hint = f" {interruption.cause} {interruption.fix}" if interruption else ""
        self.notes.fusions += notes.fusions
        self.notes.near_misses += [replace(x, reason=x.reason + hint) for x in notes.near_misses]
        self.sites[run] = notes.sites
        self.ops = dict.fromkeys(script.ops, interruption) | self.ops
        return script
