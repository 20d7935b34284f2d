"""Passes without a compiler: put off the torch calls of a marked function until it returns.

Its Python runs on every call, so nothing that it reads can go stale. Each result is a stand-in with
no memory. The calls are then rewritten and made, and each stand-in that anything still refers to
turns into its real tensor. A call that cannot be put off, such as `.item()`, brings that forward.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch, registry
from graphsplit.arguments import Slot
from graphsplit.breakable.points import SplitPoints
from graphsplit.diverting import Diversions
from graphsplit.errors import GraphsplitError, Reason
from graphsplit.fusing import marks
from graphsplit.fusing.discovery import Passes
from graphsplit.fusing.notes import Notes
from graphsplit.fusing.traces import Script, Step
from graphsplit.intercepting import Interceptor
from graphsplit.modes import Modes, settings_key
from graphsplit.options import Options
from graphsplit.source import calling_line
from graphsplit.targets import aten_name, sole_overload
from graphsplit.tensors import SYMBOLIC, is_ordinary, map_leaves

_MAX_STEPS = 16384
_CONSTANTS = {bool, int, float, complex, str, type(None), type(...)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# A stand-in can answer these.
_QUERIES = {"__len__", "dim", "element_size", "is_contiguous", "is_floating_point", "is_complex"}
_QUERIES |= {"ndimension", "numel", "size", "stride", "device", "dtype", "grad_fn", "is_cpu"}
_QUERIES |= {"is_cuda", "is_meta", "itemsize", "layout", "ndim", "requires_grad", "shape"}
_UNMARK = "move that out of the function marked with `@graphsplit.fusible`."


class Traces:
    """What one model's marked functions have done so far."""

    def __init__(self, mode: _torch.FakeTensorMode | None = None) -> None:
        """With a `mode`, the model itself runs on its fake tensors."""
        self._mode = mode
        self._starts: dict[Hashable, Step] = {}
        self.step_count = 0

    @property
    def mode(self) -> _torch.FakeTensorMode:
        self._mode = self._mode or _torch.symbolic_mode()
        return self._mode

    def start(self, key: Hashable) -> Step:
        if self.step_count > _MAX_STEPS:
            self._starts, self.step_count = {}, 0
        return self._starts.get(key) or self._starts.setdefault(key, Step())


class Fuser:
    """Handles the marked functions during one call of a model."""

    def __init__(
        self, traces: Traces, passes: Passes, options: Options, device: torch.device
    ) -> None:
        self.traces, self.passes, self.options, self.device = traces, passes, options, device
        self.notes = Notes()
        self.seen_to_the_end: set[str] = set()
        """The ops whose every user in a marked function the passes could see."""

    def only(self, names: Collection[str]) -> "Fuser":
        passes = {name: run for name, run in self.passes.items() if name in names}
        return Fuser(self.traces, passes, self.options, self.device)

    def on_fakes(self, mode: _torch.FakeTensorMode) -> "Fuser":
        return Fuser(Traces(mode), self.passes, self.options, self.device)

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def fusing(*args: Any, **kwargs: Any) -> Any:
            with _handled_by(self if self.passes else None):
                return model(*args, **kwargs)

        return fusing

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        deferral = _Deferral(self, function)
        with Diversions() as diversions, _handled_by(deferral), deferral.seeing_functions():
            SplitPoints(self.options).divert_functions(diversions, deferral.on_plain_split_point)
            diversions.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            try:
                return function(*args, **kwargs)
            finally:
                deferral.catch_up(returning=True)

    def catch_up(self) -> None:
        pass


@contextmanager
def _handled_by(handler: marks.Handler | None) -> Iterator[None]:
    token = marks.handler.set(handler)
    try:
        yield
    finally:
        marks.handler.reset(token)


class _StandIn(Tensor):
    number: int

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        cause = "it gives a tensor that is not computed yet to native code or another thread."
        raise GraphsplitError(Reason(cause, _UNMARK, calling_line()).message("cannot fuse"))


class _CannotDeferError(Exception):
    pass


class _Deferral(Interceptor):
    """One call of a marked function."""

    def __init__(self, fuser: Fuser, function: Callable[..., Any]) -> None:
        self._fuser, self._code = fuser, getattr(function, "__code__", function)
        self._step: Step | None = None
        self._inputs: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        """Of the inputs, by id."""
        self._stand_ins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._settings: Hashable = None
        self._modes = Modes()
        self._is_examining = False

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A marked function inside another is just a part of it."""
        return function(*args, **kwargs)

    def on_plain_split_point(self, _: Any, proceed: Any, args: Any, kwargs: Any) -> Any:
        if self._is_examining:
            raise _CannotDeferError
        self.catch_up()
        with self.unseen(), _handled_by(None):
            return proceed(*args, **kwargs)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, called = getattr(function, "__name__", ""), (function, args, kwargs)
        if name == "__get__":
            name = function.__self__.__name__
            called = getattr, (*args, name), {}
        if name in _QUERIES and sole_overload(function) is None:
            with _torch.without_function_modes():
                return function(*args, **kwargs)
        if self._step is not None and settings_key() != self._settings:
            self.catch_up()
        try:
            with _torch.without_function_modes():
                return self._defer(*called)
        except _CannotDeferError as error:
            if not error.args:
                self.catch_up()
        with _handled_by(None):
            return function(*args, **kwargs)

    def catch_up(self, returning: bool = False) -> None:
        step, inputs, stand_ins = self._step, self._inputs, dict(self._stand_ins)
        if step is None:
            return
        self._step, self._inputs, self._numbers = None, [], {}
        self._stand_ins.clear()
        is_as_before = settings_key() == self._settings
        modes = Modes() if is_as_before else self._modes.since(Modes.current())
        with self.unseen(), _handled_by(None), modes.entered():
            if not is_as_before and settings_key() != self._settings:
                cause = "it changes a global setting, such as TF32, between its torch calls."
                raise GraphsplitError(Reason(cause, _UNMARK, step.source).message("cannot fuse"))
            script = self._script(step, inputs, tuple(stand_ins))
            self._fuser.seen_to_the_end.update(script.ops if returning else ())
            results = script.run(inputs)
        with _torch.without_modes(lambda _: True):
            for stand_in, result in zip(stand_ins.values(), results, strict=True):
                _check_fake(stand_in, result, step)
                _torch.turn_into(stand_in, result)

    def _script(self, step: Step, inputs: list[Tensor], outputs: tuple[int, ...]) -> Script:
        fuser = self._fuser
        split_points = registry.split_points(fuser.options)
        script = step.script(outputs, fuser.passes, split_points)
        with _torch.without_function_modes():
            holds = script.notes.hold_for(inputs)
        if not holds:
            fuser.notes.near_misses += script.notes.given_up()
            return step.script(outputs, {}, split_points)
        fuser.notes.fusions += script.notes.fusions
        fuser.notes.near_misses += script.notes.near_misses
        return script

    def _defer(self, function: Any, args: Any, kwargs: Any) -> Any:
        traces, step = self._fuser.traces, self._step
        if step is None:
            self._settings, self._modes = settings_key(), Modes.current()
            step = traces.start((self._code, self._settings, self._fuser.device, registry.version))
        given: dict[int, Tensor] = {}
        new: dict[int, int] = {}
        key: list[Any] = [function]

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if type(leaf) is _StandIn and self._stand_ins.get(leaf.number) is leaf:
                number = leaf.number
            elif (number := self._numbers.get(id(leaf), new.get(id(leaf), -1))) < 0:
                number = new[id(leaf)] = len(step.fakes) + len(new)
                key.append(self._layout_of(leaf))
            given[number] = leaf
            return Slot(number)

        arguments = map_leaves(slot, (args, kwargs))
        if not given and not (aten_name(function) or sole_overload(function)):
            raise _CannotDeferError("It reads no tensor, so it need not wait for the others.")
        if "out" in kwargs or function is Tensor.data_ptr:
            raise _CannotDeferError
        whole_key, new_inputs = (*key, _hashable(arguments)), [given[n] for n in new.values()]
        if whole_key not in step.following:
            self._is_examining, traces.step_count = True, traces.step_count + 1
            try:
                step.following[whole_key] = step.examine(
                    function, arguments, new_inputs, traces.mode, self._fuser.device
                )
            finally:
                self._is_examining = False
        if (following := step.following[whole_key]) is None:
            raise _CannotDeferError
        self._step = following
        self._inputs += new_inputs
        self._numbers |= new

        def tensor(slot: Slot | None) -> Tensor | None:
            if slot is not None and slot.index not in given:
                made = given[slot.index] = _torch.hollow_like(following.fakes[slot.index], _StandIn)
                made.number, self._stand_ins[slot.index] = slot.index, made
            return None if slot is None else given[slot.index]

        return map_leaves(tensor, following.result)

    def _layout_of(self, tensor: Tensor) -> Hashable:
        is_usual = is_ordinary(tensor) or type(tensor) is _torch.FakeTensor
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        if not is_usual or needs_grad or tensor.device != self._fuser.device:
            raise _CannotDeferError
        return _hashable((*tensor.shape, *tensor.stride())), tensor.dtype


def _hashable(value: Any) -> Any:
    kind = type(value)
    if kind is Slot or kind is int:
        return value
    if kind in _CONSTANTS:
        return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0.
    if isinstance(value, SYMBOLIC):
        return kind, value.node.expr
    if isinstance(value, tuple | list):
        return kind, *map(_hashable, value)
    if kind is dict:
        return kind, _hashable([*value.items()])
    if kind is slice:
        return kind, _hashable((value.start, value.stop, value.step))
    raise _CannotDeferError


def _check_fake(stand_in: Tensor, result: Tensor, step: Step) -> None:
    """The function's Python has gone by the stand-in's sizes."""
    found: Sequence[str] = [f"{x.dtype}{[*x.shape]}" for x in (result, stand_in)]
    if found[0] != found[1]:
        reason = Reason(
            f"a result is {found[0]}, where a fake function promised {found[1]}. State may be "
            "partly updated.",
            "correct the fake function of the custom op that it comes from.",
            step.source,
        )
        raise GraphsplitError(reason.message("cannot go on after"))
