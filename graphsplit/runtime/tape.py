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
from graphsplit.runtime.kept_memory import RetentionCheck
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
    """Return an entry that copies a value into a larger buffer, and fills the padding rows."""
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
    """A tape entry that copies one of the caller's tensors to the address that graphs read."""

    def __init__(self, copy: TapeEntry, slot: int) -> None:
        self._copy, self._slot = copy, slot
        self._writes: int | None = None

    def __call__(self, slots: list[Any]) -> None:
        self._copy(slots)
        source = slots[self._slot]
        # An inference tensor does not count its writes.
        self._writes = None if source.is_inference() else _torch.write_count(source)

    def refresh(self, slots: list[Any]) -> None:
        """Copy the tensor again if an op body may have written to it since the last copy."""
        if self._writes is None or self._writes != _torch.write_count(slots[self._slot]):
            self(slots)


def call_entry(
    body: Body, retention: RetentionCheck, outputs: Sequence[int], static: set[int]
) -> TapeEntry:
    """Return an entry that calls `body`, and stores its results in the `outputs` slots.

    A result in one of the `static` storages is cloned, because graphs reuse that memory.
    """

    def clone_if_static(result: Any) -> Any:
        if isinstance(result, Tensor) and result.layout is torch.strided:
            # The same as `storage_address`, without making a storage object.
            address = result.data_ptr() - result.storage_offset() * result.itemsize
            if address in static:
                return clone_strided(result)
        return result

    def call(slots: list[Any]) -> None:
        args, kwargs = retention.arguments.constant or retention.arguments.filled(slots)
        for index, result in zip(outputs, body(*args, **kwargs), strict=True):
            slots[index] = clone_if_static(result)

    return call


def call_and_copy_entry(body: Body, retention: RetentionCheck, buffer: Tensor) -> TapeEntry:
    """Return a `call_entry` fused with the `copy_entry` of its one result, the commonest pair."""
    copy = buffer.copy_

    def entry(slots: list[Any]) -> None:
        args, kwargs = retention.arguments.constant or retention.arguments.filled(slots)
        copy(*body(*args, **kwargs))

    return entry


@dataclass(eq=False)
class Tape:
    """The entries of one recorded call, and where its outputs are found."""

    entries: list[TapeEntry]
    spare_slots: list[None]
    """The empty slots that follow those of the inputs."""
    outputs: list[Any]
    """A `Slot` for each per-call output, and the value itself for each static one."""
    borrow_outputs: bool

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        slots = [*inputs, *self.spare_slots]
        for entry in self.entries:
            entry(slots)
        return [
            slots[out.index] if type(out) is Slot else self.output_for_caller(out)
            for out in self.outputs
        ]

    def output_for_caller(self, static: Any) -> Any:
        """Return a static output as the caller gets it: cloned, unless outputs are borrowed."""
        if not isinstance(static, Tensor):
            return static
        return static.detach() if self.borrow_outputs else clone_strided(static)
