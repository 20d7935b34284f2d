"""Learn what a plain Python function returns by running it on fake tensors.

The function was not written for this, so it runs on copies of the state that it names, and any
other state that it changes is restored. When it reads a value from a tensor, it gets a guess.
"""

import copy
import inspect
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from graphsplit import _torch
from graphsplit.declarations.context import current_metadata, metadata
from graphsplit.errors import raise_interrupt_behind, summary_of
from graphsplit.guards.guard_set import Guard
from graphsplit.guards.mutations import changes_in, reachable_from, undoing
from graphsplit.guards.read_set import ReadSet
from graphsplit.utils.nesting import leaves, map_leaves, outline, tensors_in
from graphsplit.utils.tensors import storage_ids

# A loop that waits for a tensor's value to change would otherwise never end.
_MAX_GUESSES = 10_000


class Guesses(_torch.TorchDispatchMode):
    """A mode that answers each read of a scalar with a guess, and notes each new tensor."""

    def __init__(self, truth: bool = True, integer: int = 1, real: float = 1.0) -> None:
        super().__init__()
        self._truth, self._integer, self._real = truth, integer, real
        self.count = 0
        self.computed: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not _torch.READ_SCALAR:
            result = op(*args, **(kwargs or {}))
            self._note_new_tensors(op, tensors_in((args, kwargs)), result)
            return result
        self.count += 1
        if self.count > _MAX_GUESSES:
            raise RuntimeError("it keeps reading values from tensors")
        if args[0].dtype == torch.bool:
            return self._truth
        return self._real if args[0].is_floating_point() else self._integer

    def _note_new_tensors(self, op: Any, arguments: list[Tensor], result: Any) -> None:
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...)
            arguments = []
        elif op.is_view and not isinstance(arguments[0], _torch.FakeTensor):
            return
        argument_storages = storage_ids(arguments)
        self.computed += [
            t for t in tensors_in(result) if _torch.storage_id(t) not in argument_storages
        ]


class FakeCall:
    """A call that is ready to run on fake tensors, and on copies of its objects and other state."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        mode: _torch.FakeTensorMode,
        copies: dict[int, Any],
        objects: Collection[Any],
    ) -> None:
        """Copy the arguments in `objects`. Calls that share `copies` see each other's changes."""
        self._mode, self._copies, ids = mode, copies, {*map(id, objects)}
        self._arguments = map_leaves(lambda x: self._copy(x) if id(x) in ids else x, (args, kwargs))
        self._function = _with_copied_state(function, self._copy)
        self._metadata = _copied_metadata()
        self.reads = self._reachable()

    def run(self, guesses: Guesses) -> tuple[Any, set[int]]:
        """Return the result, and the storages that the run has made. Call it inside `undoing`."""
        before, (args, kwargs) = outline(self._arguments), self._arguments
        try:
            with metadata(**self._metadata), _torch.fake_execution(self._mode), guesses:
                result = self._function(*args, **kwargs)
        except Exception as error:
            raise_interrupt_behind(error)
            summary = summary_of(error).rstrip(".")
            raise ValueError(f"on fake tensors it raised {summary}") from error
        if outline(self._arguments) != before:
            raise ValueError("it changes a list or dict argument")
        _check_holds_only_tensors(result)
        return result, storage_ids(guesses.computed)

    def may_change_state(self) -> bool:
        """Whether its code stores to an attribute that it can reach, or changes one's items."""
        names = self.reads.used.stores.keys() | self.reads.used.mutations.keys()
        return any(guard.key in names for guard in self.reads.guards)

    def changes(self) -> list[Guard]:
        """Return what the runs so far have changed."""
        with _torch.without_function_modes():
            return changes_in(self.reads, of_tensors=False)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """On exit, restore all state but the copies."""
        try:
            with undoing([], self.reads.caches):
                yield
        finally:
            copied = {*map(id, self._copies.values())}
            self.reads.restore(x for x in self.changes() if id(x.group.owner) not in copied)

    @contextmanager
    def trying_again(self) -> Iterator[ReadSet]:
        """Yield the state as it is now, and restore all of it on exit."""
        with undoing([state := self._reachable()], ()):
            yield state

    def _reachable(self) -> ReadSet:
        values = [*leaves(self._arguments), *self._metadata.values()]
        return reachable_from(self._function, values=values)

    def _copy(self, value: Any) -> Any:
        """Return a deep copy with fake tensors, or `value` itself if it cannot be copied."""
        try:
            result = _torch.copy_with_fake_tensors(value, self._mode, copies := dict(self._copies))
        except Exception:
            return value  # A Python module, a lock or a file.
        self._copies.update(copies)
        return result


def infer_outputs(
    function: Callable[..., Any], args: Any, kwargs: Any, mode: _torch.FakeTensorMode
) -> Any:
    """Return the fake result of the call. Raise ValueError unless that has one shape for good."""
    modules = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.nn.Module)]

    def run(guesses: Guesses) -> Any:
        call = FakeCall(function, args, kwargs, mode, {}, modules)
        with call.undoing():
            result, computed = call.run(guesses)
        not_new = storage_ids(result) - computed
        if not_new - storage_ids((args, kwargs)):
            raise ValueError("it returns a tensor that it neither computed nor was given")
        if not_new and guesses.count:
            raise ValueError("whether it returns its own argument may depend on a tensor's values")
        return result

    result = run(guesses := Guesses())
    if free_unbacked_symbols(leaves(result)) or (
        guesses.count and _shapes(run(Guesses(False, 2, 0.5))) != _shapes(result)
    ):
        raise ValueError("the shape of its result depends on the values in a tensor")
    return result


def _check_holds_only_tensors(result: Any) -> None:
    if isinstance(result, tuple | list):
        for item in result:
            _check_holds_only_tensors(item)
    elif not isinstance(result, Tensor | None):
        raise ValueError(f"it returns a value of type {type(result).__name__}")


def _shapes(result: Any) -> list[object]:
    return [(str(t.shape), t.dtype) if isinstance(t, Tensor) else t for t in leaves(result)]


class _SharingTensors(TorchFunctionMode):
    """Under this mode, a deep copy copies no tensor's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func in (Tensor.__deepcopy__, Tensor.clone)
        return args[0] if is_copy else func(*args, **(kwargs or {}))


def _copied_metadata() -> dict[str, Any]:
    """Copy the metadata. Its tensors stay real, since they often hold lengths to slice by."""
    fields = {}
    for name, value in vars(current_metadata()).items():
        with suppress(Exception), _SharingTensors():
            fields[name] = copy.deepcopy(value)
    return fields


def _with_copied_state(function: Any, copy_of: Callable[[Any], Any]) -> Any:
    """Return the same function, over copies of the globals and closure variables it names."""
    if not inspect.isfunction(function):
        return function

    def copy_cell(cell: types.CellType) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:
            return types.CellType()
        if value is getattr(function, "__wrapped__", None):
            return types.CellType(_with_copied_state(value, copy_of))
        return types.CellType(copy_of(value))

    namespace = dict(function.__globals__)
    for name in namespace.keys() & function.__code__.co_names:
        namespace[name] = copy_of(namespace[name])
    cells = tuple(map(copy_cell, function.__closure__ or ()))
    stand_in = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    stand_in.__kwdefaults__ = function.__kwdefaults__
    return stand_in
