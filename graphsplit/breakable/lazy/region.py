"""Defer the torch calls of a marked function until it returns, so that passes can rewrite them.

Its Python runs on every call, so nothing that it reads can go stale. Each result is a lazy tensor,
which has no memory. A flush makes the calls, and turns each lazy tensor that anything still refers
to into its real tensor. A call that cannot be deferred, such as `.item()`, causes an early flush.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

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

# A lazy tensor can answer these. Its strides are only those of a fake tensor, which may be off.
_QUERIES = {"__len__", "dim", "element_size", "is_floating_point", "is_complex", "ndimension"}
_QUERIES |= {"numel", "size", "device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_meta"}
_QUERIES |= {"itemsize", "layout", "ndim", "requires_grad", "shape"}
_UNMARK = "move that out of the function marked with `@graphsplit.fusible`."
_BYPASSES_REGION = Reason(
    "it gives a tensor that is not computed yet to native code, a transform or another thread.",
    _UNMARK,
)


class _LazyTensor(Tensor):
    """The result of a deferred call. An op that reaches it raises, since it has no memory."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        failures = (vars(tensor).get("graphsplit_failure") for tensor in tensors_in((args, kwargs)))
        reason = next(filter(None, failures), _BYPASSES_REGION)
        raise GraphsplitError(
            Reason(reason.cause, reason.fix, calling_line()).message("cannot run")
        )


class LazyRegion(Interceptor):
    """Defers the torch calls of one call of a marked function."""

    def __init__(self, fuser: "LazyFuser", function: Callable[..., Any], args: Any) -> None:
        self._fuser, self._function, self._args = fuser, function, args
        self._code = getattr(function, "__code__", function)
        self._node: TraceNode | None = None
        """The last deferred call, or None if nothing is deferred."""
        self._inputs: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        """The number in the trace of each input and lazy tensor, by id. The latter may be dead."""
        self._lazy_tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._input_numbers: set[int] = set()
        self._settings: Hashable = None
        self._modes = Modes()
        self._is_tracing = False

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Enter both modes. Unlike `intercept_all`, this has no active ones to take off first."""
        with self.intercept_functions(), self.intercept_ops():
            yield

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a marked function inside this one, as a part of the same region."""
        return function(*args, **kwargs)

    def on_plain_split_point(self, target: Any, proceed: Any, args: Any, kwargs: Any) -> Any:
        """Flush, and then call a split point that is a plain Python function."""
        if self._is_tracing:
            raise CannotDeferError
        self.flush_deferred(f"the split point {target.name}")
        return self._call_now(proceed, args, kwargs)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, call = getattr(function, "__name__", ""), (function, args, kwargs)
        if name == "__get__":
            name = function.__self__.__name__
            call = getattr, (*args, name), {}
        op = sole_overload(function)
        if name in _QUERIES and op is None:
            self._fuser.on_read(args)
            with _torch.without_function_modes():
                return function(*args, **kwargs)
        if not (op or tensors_in((args, kwargs)) or aten_name(function)):
            return self._call_now(function, args, kwargs)  # It cannot observe deferred calls.
        if self._node is not None and settings_key() != self._settings:
            self.flush_deferred("a change of autocast or grad mode")
        try:
            with _torch.without_function_modes():
                return self._defer(*call)
        except CannotDeferError as error:
            why = str(error) or f"`{name.removesuffix('.default')}`"
        self.flush_deferred(why)
        if op is not None:
            self._fuser.ops.setdefault(op.name(), _early_flush_reason(why))
        return self._call_now(function, args, kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Flush, and run an op that no function mode has seen, such as one from TorchScript."""
        if not isinstance(op, _torch.OpOverload) or op.namespace == "prim":
            return op(*args, **kwargs)
        if self._node is not None and not torch.overrides.has_torch_function_unary(None):
            # Function modes are off here, so a flush would hide its split points from the splitter.
            raise GraphsplitError(
                Reason(_BYPASSES_REGION.cause, _UNMARK, calling_line()).message("cannot run")
            )
        self.flush_deferred("native code")
        return self._call_now(lambda: _torch.call_past_function_modes(op, args, kwargs), (), {})

    def flush_deferred(self, why: str | None) -> None:
        """Make the deferred calls. `why` is what cannot wait, or None at the function's end."""
        node, inputs, lazy_tensors = self._node, self._inputs, dict(self._lazy_tensors)
        if node is None:
            return
        self._node, self._inputs, self._numbers, self._input_numbers = None, [], {}, set()
        self._lazy_tensors.clear()
        results: dict[int, Tensor] = {}
        try:
            with self.suspended(), handled_by(None), self._deferred_modes(node):
                flush_reason = None if why is None else _early_flush_reason(why)
                schedule = self._fuser.schedule_for(
                    self._code, node, inputs, (*lazy_tensors,), flush_reason
                )
                schedule.run(inputs, results)
        except BaseException as error:
            cause = f"this tensor was never computed: an earlier call raised {summary_of(error)}"
            for lazy in lazy_tensors.values():
                vars(lazy)["graphsplit_failure"] = Reason(
                    cause, "make the state that holds it anew."
                )
            raise
        finally:
            with _torch.without_modes(lambda _: True):
                for position, lazy in enumerate(lazy_tensors.values()):
                    if position in results:
                        self._fuser.on_read(results[position])
                        _materialize(lazy, results[position], node)

    @contextmanager
    def _deferred_modes(self, node: TraceNode) -> Iterator[None]:
        """Restore the global modes under which the calls were deferred."""
        if settings_key() == self._settings:
            yield
            return
        with self._modes.since(Modes.current()).entered():
            if settings_key() != self._settings:
                cause = "it changes a global setting, such as TF32, between its torch calls."
                raise GraphsplitError(Reason(cause, _UNMARK, node.source).message("cannot run"))
            yield

    def _call_now(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.suspended(), handled_by(None):
            return function(*args, **kwargs)

    def _shares_state(self, op: _torch.OpOverload) -> bool:
        """Whether the marked function or the op's body stores to state that the other reads.

        If so, the body must run where it is called, between the function's stores and reads.
        """
        known = self._fuser.traces.sharing
        if (self._code, op) not in known:
            marked, body = self._reads, reachable_from(*kernels_of(op))
            known[self._code, op] = any(
                (*shared_stores(marked, body), *shared_stores(body, marked))
            )
        return known[self._code, op]

    @functools.cached_property
    def _reads(self) -> ReadSet:
        modules = [arg for arg in self._args if isinstance(arg, torch.nn.Module)]
        return reachable_from(self._function, *modules, values=self._args)

    def _defer(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Add a call to the trace, and return its lazy result, or raise CannotDeferError."""
        if "out" in kwargs or function is Tensor.data_ptr or self._fuser.points.cut_at(function):
            raise CannotDeferError
        if (op := sole_overload(function)) and is_custom_op(op) and self._shares_state(op):
            raise CannotDeferError("Python state that the function and the op's body share")
        traces, device, node = self._fuser.traces, self._fuser.device, self._node
        if node is None:
            self._settings, self._modes = settings_key(), Modes.current()
            # Calls are traced without gradients, whatever the caller's mode.
            node = traces.root_for(
                (self._code, settings_beyond_autograd(), device, registry.version)
            )
        given: dict[int, Tensor] = {}
        new: dict[int, int] = {}

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            number = self._numbers.get(id(leaf), -1)
            if number not in self._input_numbers and self._lazy_tensors.get(number) is not leaf:
                number = new.setdefault(id(leaf), len(node.fakes) + len(new))
            given[number] = leaf
            return Slot(number)

        arguments = map_leaves(slot, (args, kwargs))
        new_inputs = [given[number] for number in new.values()]
        for new_input in new_inputs:
            _check_input(new_input, device)
        self._fuser.on_read(new_inputs)
        key = call_key(function, arguments, new_inputs)
        if key not in node.children:
            self._is_tracing = True
            try:
                node.children[key] = traces.trace_call(
                    node, function, arguments, new_inputs, device
                )
            finally:
                self._is_tracing = False
        if (child := node.children[key]) is None:
            raise CannotDeferError
        self._node = child
        self._inputs += new_inputs
        self._numbers |= new
        self._input_numbers.update(new.values())

        def tensor(slot: Slot | None) -> Tensor | None:
            if slot is not None and slot.index not in given:
                lazy = given[slot.index] = _torch.hollow_like(child.fakes[slot.index], _LazyTensor)
                self._numbers[id(lazy)], self._lazy_tensors[slot.index] = slot.index, lazy
            return None if slot is None else given[slot.index]

        return map_leaves(tensor, child.result)


def _early_flush_reason(why: str) -> Reason:
    """Return the explanation of an early flush, for near misses."""
    return Reason(
        f"The marked function's calls were made early, because of {why}.",
        "Nothing is fused across that, and a variable that still holds a tensor then is a user.",
        calling_line(),
    )


def _check_input(tensor: Tensor, device: torch.device) -> None:
    """Raise CannotDeferError unless a deferred call can take the real `tensor`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise CannotDeferError("gradients, which `torch.no_grad()` turns off")
    if not (is_ordinary(tensor) or type(tensor) is _torch.FakeTensor) or tensor.device != device:
        raise CannotDeferError("an unusual tensor, or one on another device")
    # Such memory is borrowed, as from numpy, whose writes no mode sees.
    if tensor.is_cpu and type(tensor) is Tensor and not tensor.untyped_storage().resizable():
        raise CannotDeferError("a tensor that shares memory with an array")


def _materialize(lazy: Tensor, result: Tensor, node: TraceNode) -> None:
    """Turn `lazy` into `result` in place, and check that its dtype and shape were right."""
    found, promised = (f"{x.dtype}{[*x.shape]}" for x in (result, lazy))
    vars(lazy).pop("graphsplit_failure", None)
    _torch.turn_into(lazy, result)
    if found != promised:  # The function's Python has relied on the promised ones.
        reason = Reason(
            f"a result is {found}, where a fake function promised {promised}. State may be partly "
            "updated.",
            "correct the fake function of the custom op that it comes from.",
            node.source,
        )
        raise GraphsplitError(reason.message("cannot go on after"))


FusionSites = Mapping[Hashable, Collection[FusionSite]]
"""The sites of each flush, by its function's code and its index among that function's flushes."""


def ignore_reads(tensors: Any) -> None:
    """Stand for `LazyFuser.on_read` outside a warm-up run or a recording."""


@dataclass(eq=False)
class LazyFuser:
    """Runs the passes on the marked functions that one call of an uncompiled model reaches."""

    traces: TraceTree
    passes: Passes
    points: SplitPoints
    device: torch.device
    events: EventStream
    allowed: FusionSites | None = None
    """The only sites at which to fuse, or None for no limit."""
    on_read: Callable[[Any], None] = ignore_reads
    """Gets the tensors that a marked function's Python learns of, with no call that others see."""
    notes: FusionNotes = field(init=False, default_factory=FusionNotes)
    sites: dict[Hashable, Collection[FusionSite]] = field(init=False, default_factory=dict)
    """The sites at which it has fused."""
    ops: dict[str, Reason | None] = field(init=False, default_factory=dict)
    """The ops that marked functions ran, each with what kept the passes from seeing its users."""
    _flush_counts: Counter[Hashable] = field(init=False, default_factory=Counter)

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `model` so that the marked functions which it reaches come to this fuser."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with handled_by(self if self.passes else None):
                return model(*args, **kwargs)

        return run

    def stop(self) -> None:
        """Let marked functions run as they are from now on."""
        self.passes = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a marked function in a new region."""
        if not self.passes:
            return function(*args, **kwargs)
        region = LazyRegion(self, function, args)
        with Patches() as patches, handled_by(region), region.intercepting():
            self.points.patch_functions(patches, region.on_plain_split_point)
            patches.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            try:
                return function(*args, **kwargs)
            finally:
                region.flush_deferred(None)

    def flush_deferred(self, why: str | None) -> None:
        """Do nothing, because nothing is deferred outside a marked function."""

    def schedule_for(
        self,
        code: Hashable,
        node: TraceNode,
        inputs: Sequence[Tensor],
        outputs: tuple[int, ...],
        flush_reason: Reason | None,
    ) -> LazySchedule:
        """Return the schedule of the trace that ends in `node`, and note its fusions.

        `flush_reason` is None at the function's end. Otherwise it says why the flush is early.
        """
        flush, split_points = (code, self._flush_counts[code]), self.points.targets
        self._flush_counts[code] += 1
        allowed = None if self.allowed is None else frozenset(self.allowed.get(flush, ()))
        scope = getattr(code, "co_qualname", "a marked function")
        passes = reporting_passes(self.passes, scope, self.events)
        schedule = node.schedule(outputs, passes, split_points, allowed)
        notes = schedule.notes
        with _torch.without_function_modes():
            if not notes.hold_for(inputs):
                schedule, notes = node.schedule(outputs, {}, split_points, None), notes.unfused()
        hint = f" {flush_reason.cause} {flush_reason.fix}" if flush_reason else ""
        self.notes.fusions += notes.fusions
        self.notes.near_misses += [replace(x, reason=x.reason + hint) for x in notes.near_misses]
        self.sites[flush] = notes.sites
        self.ops = dict.fromkeys(schedule.ops, flush_reason) | self.ops
        return schedule
