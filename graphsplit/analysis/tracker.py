"""Track uncompiled code that is meant for a graph: report its hazards, and note its accesses."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsplit import _torch
from graphsplit._torch.inductor import inductor_entry, inductor_writes
from graphsplit.analysis import hazards
from graphsplit.analysis.accesses import RepeatedCalls, StorageAccesses, signature_of
from graphsplit.analysis.capturability import DispatchedOp, HostConstants, kind_of
from graphsplit.analysis.frozen_bodies import run_body
from graphsplit.analysis.intercept import Interceptor
from graphsplit.analysis.patching import Patches
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.op_bodies import DirectBodies
from graphsplit.utils.targets import is_custom_op, sole_overload, written_by
from graphsplit.utils.tensors import is_dense, is_ordinary, storage_address

Launched = Callable[[Callable[..., Any], Any, Any, Any], None]
"""A callback that takes a function, its args, its kwargs and its result."""

# These read a tensor's values. On the CPU they run no op, so only a function mode sees them.
_HOST_READS = {Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.__array__, Tensor.__repr__}
_FROM_PYTHON_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# These launch nothing and never copy, so their ops have nothing to add.
_VIEWS = {Tensor.split, Tensor.chunk, Tensor.unbind, Tensor.unflatten, Tensor.unsqueeze}
_VIEWS |= {Tensor.transpose, Tensor.permute}
_LIFT = torch.ops.aten.lift_fresh.default
_MAX_FILLED_ELEMENTS = 16
_is_tracked: ContextVar[bool] = ContextVar("is_tracked", default=False)


class OpTracker(Interceptor):
    """Checks that a graph can hold each call, and notes the storages that the call accesses."""

    sees_every_op = False
    """Whether to look inside common composites and views too, as aten split points require."""

    def __init__(
        self,
        device: torch.device,
        accesses: StorageAccesses,
        launched: Launched | None,
        repeats: RepeatedCalls | None = None,
    ) -> None:
        """The callback `launched` gets the outermost calls that make work for the device."""
        self._device, self._accesses, self._launched = device, accesses, launched
        self._repeats = repeats
        self._bodies = DirectBodies()
        self._depth = self._fill_count = 0
        self._in_inductor = False
        self._constants = HostConstants(device)

    @contextmanager
    def tracking(self) -> Iterator[Patches]:
        """Track the code in this block. The caller may add to the patches that this yields."""
        token = _is_tracked.set(True)
        try:
            with Patches() as patches, self.intercept_all():
                self._patch_inductor(patches)
                patches.add(_torch.frame_compiler(), functools.partial(self._on_compile, patches))
                yield patches
        finally:
            _is_tracked.reset(token)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_inductor and not _is_custom(function):
            return function(*args, **kwargs)
        if function in _HOST_READS and not self._constants.holds(args[0]):
            hazards.report(hazards.HOST_SYNC)
        elif function is Tensor.data_ptr:
            self._accesses.escaped.add(storage_address(args[0]))
        elif function in _FROM_PYTHON_DATA and hazards.current_scope():
            if (filled := self._build_with_fills(function, args, kwargs)) is not None:
                return filled
        elif function is F.one_hot and max(args[1:2] or [kwargs.get("num_classes", 0)]) > 0:
            # It checks its values only on the CPU, which must not count as a sync.
            return self.as_one_launch(function, args, kwargs, tracked=False)
        elif _is_custom(function):
            return self.as_one_launch(function, args, kwargs)
        elif function in _VIEWS and self._has_one_checked_tensor(args, kwargs):
            with self.suspended():
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.grad_fn is not None and torch.is_grad_enabled():
            hazards.report(hazards.GRADIENTS.cause, hazards.GRADIENTS.fix)
        return result

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._in_inductor:
            return op(*args, **kwargs)
        kind = kind_of(op)
        if kind.is_composite and (self.sees_every_op or not kind.is_common):
            with self.intercept_ops():
                return _torch.call_composite(op, args, kwargs)
        given = tensors_in((*args, *kwargs.values()))
        if kind.is_higher_order or not all(map(is_dense, given)):
            hazards.report("it uses a higher-order op, or a sparse, nested or subclassed tensor.")
            return op(*args, **kwargs)
        if op is _LIFT:
            return self._note_constant(args[0])
        is_on_device = {tensor.device for tensor in given} == {self._device}
        needs_check = not is_on_device or not kind.is_harmless
        if needs_check and (
            hazard := self._constants.hazard_of(DispatchedOp(op, args, kwargs), given)
        ):
            hazards.report(*hazard)
        used = self._accesses.note_used(given)
        try:
            if kind.is_custom:
                result = _torch.call_past_function_modes(op, args, kwargs)
            else:
                result = op(*args, **kwargs)
        except Exception as error:
            hazards.note_error(error) if not self._depth else None
            raise
        if not all(map(is_dense, tensors_in(result))):
            hazards.report(hazards.UNUSUAL_RESULT)
        elif kind.launches:
            self._note_launch(op, args, kwargs, result, used)
        return result

    def _note_launch(self, op: Any, args: Any, kwargs: Any, result: Any, used: set[int]) -> None:
        """Note what an op has written to and allocated. `used` has its arguments' storages."""
        written = [*map(storage_address, written_by(op, args, kwargs))]
        results = tensors_in(result)
        new = set(map(storage_address, results)) - used
        self._accesses.writes += written
        self._accesses.own |= new
        if self._accesses.allocated is not None:
            self._accesses.allocated.update(
                t.untyped_storage() for t in results if storage_address(t) in new
            )
        on_host = not results or results[0].device != self._device
        self._constants.note_op(op, used, new.union(written), on_host=on_host)
        if new or written or not results:
            self._report_launch(op, args, kwargs, result)

    def as_one_launch(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, tracked: bool = True
    ) -> Any:
        """Call something that a simulated graph repeats as a whole, such as a custom op.

        The ops inside it are checked for hazards only if it is `tracked`.
        """
        with self.suspended():
            op, given = sole_overload(function), tensors_in((args, kwargs))
            body = self._bodies.of(function, args, kwargs)
            if not self._in_inductor:
                self._accesses.note_used(given)
            else:
                self._accesses.own.update(map(storage_address, given))
            if op:
                self._accesses.note_op(op, args, kwargs)
            run = body
            if isinstance(body, _torch.OpOverload | _torch.OpOverloadPacket) and op:
                run = lambda *args, **kwargs: _torch.call_past_function_modes(op, args, kwargs)  # noqa: E731
            call = functools.partial(run_body, run, *args, **kwargs)
            repeats = self._repeats if op and not self._depth else None
            with self._nested(in_inductor=False):
                if not tracked:
                    result = call()
                    self._accesses.own.update(map(storage_address, tensors_in(result)))
                elif repeats:
                    signature = signature_of(args, kwargs)
                    result = self._track_unless_repeat(repeats, op, signature, call, given)
                else:
                    with self.intercept_all():
                        result = call()
            self._report_launch(functools.partial(run_body, body), args, kwargs, result)
        return result

    def _track_unless_repeat(
        self,
        repeats: RepeatedCalls,
        op: Hashable,
        signature: Hashable,
        call: Callable[[], Any],
        given: list[Tensor],
    ) -> Any:
        """Make the call, and track it unless `repeats` knows what it accesses."""
        accesses = self._accesses
        # Which host memory is constant can only be tracked op by op.
        if not self._constants.storages and (known := repeats.known(op, signature)):
            result = call()
            accesses.writes += [storage_address(given[index]) for index in known.written]
            accesses.escaped.update([storage_address(given[index]) for index in known.escaped])
            accesses.own.update(map(storage_address, tensors_in(result)))
            return result
        storages, fill_count = [*map(storage_address, given)], self._fill_count
        self._accesses = inner = StorageAccesses(
            custom_ops=accesses.custom_ops, allocated=weakref.WeakSet()
        )
        try:
            with self.intercept_all():
                result = call()
        finally:
            self._accesses = accesses
            accesses.add(inner)
        # To stand for other calls, it must return what it has allocated, and keep nothing else.
        results = tensors_in(result)
        is_repeatable = (
            signature is not None
            and fill_count == self._fill_count
            and all(map(is_ordinary, results))
            and {*map(storage_address, results)} == {x.data_ptr() for x in inner.allocated or ()}
        )
        repeats.note(op, signature, inner.pattern_for(storages) if is_repeatable else None)
        return result

    @contextmanager
    def _nested(self, *, in_inductor: bool) -> Iterator[None]:
        """Mark the calls in this block as parts of one outer launch."""
        was_in_inductor, self._in_inductor = self._in_inductor, in_inductor
        self._depth += 1
        try:
            yield
        except Exception as error:
            hazards.note_error(error) if self._depth == 1 else None
            raise
        finally:
            self._depth -= 1
            self._in_inductor = was_in_inductor

    def _report_launch(
        self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> None:
        """Pass a launch to the `launched` callback, unless it is part of another."""
        if self._launched is not None and not self._depth:
            self._launched(function, args, kwargs, result)

    def _has_one_checked_tensor(self, args: Any, kwargs: Any) -> bool:
        """Whether a call's only tensor is one that has passed every check."""
        first, *others = tensors_in((args, kwargs))
        return (
            not (others or self.sees_every_op or first.requires_grad)
            and is_ordinary(first)
            and first.device == self._device
            and storage_address(first) in self._accesses.own
        )

    def _note_constant(self, tensor: Tensor) -> Tensor:
        """Note the tensor that torch has made from Python data. On a device, that is a hazard."""
        self._accesses.own.add(storage_address(tensor))
        if tensor.device.type != "cpu":
            hazards.report(*hazards.UPLOAD)
            return tensor
        self._constants.storages.add(storage_address(tensor))
        with self.suspended():  # Each call starts from the same values.
            self._report_launch(tensor.clone().clone, (), {}, tensor)
        return tensor

    def _build_with_fills(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Make a small `torch.tensor(numbers, device=...)` with fills, which a graph can hold.

        Return None if the call cannot be replaced in that way.
        """
        like, data = (args[0], args[1:]) if function is Tensor.new_tensor else (None, args)
        device = kwargs.get("device") or (like.device if like is not None else None)
        if device is None or len(data) != 1 or not isinstance(data[0], int | float | list | tuple):
            return None
        if tensors_in(data) or kwargs.keys() - {"device", "dtype"}:
            return None
        with self.suspended():
            values = function(*args, **(kwargs | {"device": "cpu"}))
            numbers = values.flatten().tolist()
        if len(numbers) > _MAX_FILLED_ELEMENTS:
            hazards.report(*hazards.UPLOAD)
            return None
        self._fill_count += 1
        result = torch.empty(values.shape, dtype=values.dtype, device=device)
        for index, number in enumerate(numbers):
            result.view(-1)[index].fill_(number)
        return result

    def _on_compile(self, patches: Patches, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compile a frame. That may import Inductor, which can then be patched."""
        result = proceed(*args, **kwargs)
        self._patch_inductor(patches)
        return result

    def _patch_inductor(self, patches: Patches) -> None:
        if entry := inductor_entry():
            patches.add(entry, self.on_inductor_code)

    def on_inductor_code(self, proceed: Any, compiled: Any, inputs: list[Any]) -> Any:
        """Run code from Inductor as one launch. Its kernels and allocations skip the dispatcher."""
        if hazards.current_scope() is None:
            return proceed(compiled, inputs)
        given = list(inputs)
        with self.suspended():
            self._accesses.note_used(tensors_in(given))
            written = [given[index] for index in inductor_writes(compiled)]
            self._accesses.writes += map(storage_address, written)
            with self._nested(in_inductor=True), self.intercept_functions():
                result = proceed(compiled, inputs)
            made = set(map(storage_address, tensors_in(result)))
            self._accesses.own |= made.difference(map(storage_address, tensors_in(given)))
            self._report_launch(lambda *given: compiled(list(given)), given, {}, result)
        return result


class _CustomOpsOnly(Interceptor):
    """Tracks the bodies of custom ops, and nothing around them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if _is_tracked.get() or not _is_custom(function):
            return function(*args, **kwargs)
        with OpTracker(self._device, StorageAccesses(), None).tracking():
            return function(*args, **kwargs)


class _CustomOpsAsBodies(Interceptor):
    """Calls each custom op through `run_body`."""

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if _is_custom(function):
            return run_body(function, *args, **kwargs)
        return function(*args, **kwargs)


def custom_ops_as_bodies() -> AbstractContextManager[Any]:
    """Return a mode in which a piece calls custom ops through `run_body`, as when it is tracked."""
    return _CustomOpsAsBodies().intercept_functions()


def tracking_custom_ops(device: torch.device) -> AbstractContextManager[Any]:
    """Return a mode that tracks the custom ops of a compiled piece.

    Its other ops need no tracking, because partitioning has left their hazards out of the piece.
    """
    return nullcontext() if _is_tracked.get() else _CustomOpsOnly(device).intercept_functions()


def _is_custom(function: Any) -> bool:
    op = sole_overload(function)
    return op is not None and is_custom_op(op) and op.namespace not in ("inductor", "profiler")
