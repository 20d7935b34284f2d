"""A recorded call: a flat list of entries, replayed by one loop.

Values that differ from call to call (the caller's inputs, and what op bodies return) live in a
list of slots. Everything else is static, and is held by the entries themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.runtime.executor import Body
from graphsplit.runtime.kept_memory import RetentionGuard
from graphsplit.utils.nesting import Slot
from graphsplit.utils.tensors import clone_strided, copy_into, copy_padded

TapeEntry = Callable[[list[Any]], Any]


def graph_entry(replay: Callable[[], Any]) -> TapeEntry:
    return lambda slots: replay()


def copy_entry(buffer: Tensor, slot: int) -> TapeEntry:
    """Return an entry that copies a value to the address that the next graph reads."""
    if 0 in buffer.stride():
        return lambda slots: copy_into(buffer, slots[slot])
    copy = buffer.copy_
    return lambda slots: copy(slots[slot])


def padding_entry(buffer: Tensor, slot: int) -> TapeEntry:
    return lambda slots: copy_padded(buffer, slots[slot])


def write_back_entry(buffers: dict[int, Tensor]) -> TapeEntry:
    """Return an entry that copies `buffers` back to the inputs in their slots."""

    def entry(slots: list[Any]) -> None:
        originals, copies = [], []
        with torch.inference_mode():
            for slot, buffer in buffers.items():
                original = slots[slot].data
                if buffer.shape != original.shape:
                    buffer = buffer[tuple(map(slice, original.shape))]
                if 0 in original.stride():
                    copy_into(original, buffer)
                else:
                    originals.append(original)
                    copies.append(buffer)
            _torch.copy_together(originals, copies)

    return entry


class InputCopy:
    """Copies one of the caller's tensors, and does so again if an op body has written to it."""

    def __init__(self, copy: TapeEntry, slot: int) -> None:
        self._copy, self._slot = copy, slot
        self._writes: int | None = None

    def __call__(self, slots: list[Any]) -> None:
        self._copy(slots)
        source = slots[self._slot]
        # An inference tensor does not count its writes.
        self._writes = None if source.is_inference() else _torch.write_count(source)

    def refresh(self, slots: list[Any]) -> None:
        if self._writes is None or self._writes != _torch.write_count(slots[self._slot]):
            self(slots)


def call_entry(
    body: Body, guard: RetentionGuard, outputs: Sequence[int], static: set[int]
) -> TapeEntry:
    """Return an entry that calls `body`. It clones a result in a `static` storage, which is reused."""

    def own(result: Any) -> Any:
        if isinstance(result, Tensor) and result.layout is torch.strided:
            # The same as `storage_address`, without making a storage object.
            address = result.data_ptr() - result.storage_offset() * result.itemsize
            if address in static:
                return clone_strided(result)
        return result

    def call(slots: list[Any]) -> None:
        args, kwargs = guard.arguments.filled(slots)
        for index, result in zip(outputs, body(*args, **kwargs), strict=True):
            slots[index] = own(result)

    return call


def placing_entry(body: Body, guard: RetentionGuard, buffer: Tensor) -> TapeEntry:
    """Return a `call_entry` fused with the `copy_entry` of its one result, the commonest pair."""
    copy = buffer.copy_

    def entry(slots: list[Any]) -> None:
        args, kwargs = guard.arguments.filled(slots)
        copy(*body(*args, **kwargs))

    return entry


@dataclass(eq=False)
class Tape:
    entries: list[TapeEntry]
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

    def hand_over(self, static: Any) -> Any:
        if not isinstance(static, Tensor):
            return static
        return static.detach() if self.borrow_outputs else clone_strided(static)
