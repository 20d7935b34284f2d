"""A recorded call: a flat list of entries, replayed by one loop.

Values that differ from call to call (the caller's inputs, and what op bodies return) live in a
list of slots. Everything else was frozen into the entries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphsplit.runtime.executor import Body
from graphsplit.tensors import clone_strided, copy_into, leaves, map_leaves

Entry = Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Slot:
    index: int


class Arguments:
    """A call's arguments, some of which are slots."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = list(args), dict(kwargs)
        self._positional = [(i, arg) for i, arg in enumerate(args) if _is_variable(arg)]
        self._named = [(name, arg) for name, arg in kwargs.items() if _is_variable(arg)]
        self.slots = tuple(a.index for a in leaves((args, kwargs)) if isinstance(a, Slot))

    def filled(self, slots: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._args, self._kwargs
        if self._positional:
            args = args.copy()
            for position, arg in self._positional:
                args[position] = slots[arg.index] if type(arg) is Slot else _fill(arg, slots)
        if self._named:
            kwargs = kwargs | {name: _fill(arg, slots) for name, arg in self._named}
        return args, kwargs


def _is_variable(argument: Any) -> bool:
    # Lists and dicts are rebuilt even without a slot, since a body may change them.
    return isinstance(argument, list | dict) or any(type(a) is Slot for a in leaves(argument))


def _fill(argument: Any, slots: list[Any]) -> Any:
    return map_leaves(lambda leaf: slots[leaf.index] if type(leaf) is Slot else leaf, argument)


def graph_entry(replay: Callable[[], Any]) -> Entry:
    return lambda slots: replay()


def copy_entry(buffer: Tensor, slot: int) -> Entry:
    """Bring a value to the address that the next graph reads."""
    if 0 in buffer.stride():
        return lambda slots: copy_into(buffer, slots[slot])
    copy = buffer.copy_
    return lambda slots: copy(slots[slot])


def call_entry(body: Body, arguments: Arguments, outputs: Sequence[int], frozen: set[int]) -> Entry:
    """A result at one of the `frozen` storage addresses is copied: that memory is not its own."""
    filled = arguments.filled

    def entry(slots: list[Any]) -> None:
        args, kwargs = filled(slots)
        for index, result in zip(outputs, body(*args, **kwargs), strict=True):
            if isinstance(result, Tensor) and result.untyped_storage().data_ptr() in frozen:
                result = clone_strided(result)
            slots[index] = result

    return entry


@dataclass(frozen=True)
class Tape:
    entries: list[Entry]
    spare_slots: list[None]
    outputs: list[Any]
    borrow_outputs: bool

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        slots = [*inputs, *self.spare_slots]
        for entry in self.entries:
            entry(slots)
        return [
            slots[out.index] if type(out) is Slot else self.hand_over(out) for out in self.outputs
        ]

    def hand_over(self, frozen: Any) -> Any:
        if not isinstance(frozen, Tensor):
            return frozen
        return frozen.detach() if self.borrow_outputs else clone_strided(frozen)
