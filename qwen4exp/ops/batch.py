"""Batch metadata: which request each row of a flat token batch belongs to."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import TensorBundle, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import at, read

SCRATCH = 0
"""The slot, and the page, that no request owns. Writes that must have no effect go there."""


class _KernelBatch(NamedTuple):
    """The tensors of a batch that kernels get."""

    slots: Tensor
    indices: Tensor
    page_table: Tensor
    prefill_starts: Tensor


@dataclass(frozen=True)
class Batch:
    """The metadata of a call. Its tensors are int32, on the device.

    Each request has its rows together and in order. *Decodes* come first, with `width` rows each,
    and then *prefills*, with any number. In a full graph, padding rows follow, which may hold
    anything.
    """

    slots: Tensor
    """[tokens]: the state slot of each row's request."""
    indices: Tensor
    """[tokens]: how many of its request's tokens precede each row. At 0, no state is read."""
    page_table: Tensor
    """[slots, pages]: the pages of each slot's request. Entries past its end may be stale."""
    prefill_starts: Tensor
    """[prefills + 1]: the first row of each prefill, then the count of real rows."""
    prefill_rows: int = 0
    """The rows of all prefills together. It sizes launches, which must not wait for the device."""
    prefill_context: int = 0
    """The most tokens that a prefill's request has after this call."""
    width: int = 1
    """The rows of a decode: its newest token, and then drafts, which may be rejected."""
    accepted: Tensor | None = None
    """[slots]: if the engine has drafts, how many of them each slot's last step accepted."""
    snapshot_slots: Tensor | None = None
    """[prefills]: the slot that gets a snapshot of the state after each prefill, or else 0.

    A request's rows are cut into several prefills where it leaves snapshots. So the next prefill
    continues one that has such a slot, and only the last stores to the request's own.
    """

    @cached_property
    def prefills(self) -> int:
        return self.prefill_starts.numel() - 1

    @cached_property
    def decode_rows(self) -> int:
        """The number of decode rows, including padding rows."""
        return self.slots.numel() - self.prefill_rows

    @property
    def decodes(self) -> int:
        """The number of decodes, including as many as fit in the padding rows."""
        return self.decode_rows // self.width

    @property
    def is_decode(self) -> bool:
        return not self.prefill_rows

    def as_metadata(self) -> dict[str, Any]:
        return {"batch": self}

    def of_length(self, tokens: int) -> "Batch":
        """Fit a batch of decodes to a call. Its tensors have room for the largest."""
        if not self.is_decode:
            return self
        return replace(self, slots=self.slots[:tokens], indices=self.indices[:tokens])

    def prefills_on_host(self) -> Iterator[tuple[int, range, int]]:
        """Yield each prefill's request's first row, its own rows, and its snapshot's slot.

        A decode batch is captured, so it does not sync.
        """
        if self.is_decode:
            return
        bounds, slots = self.prefill_starts.tolist(), self.snapshot_slots
        snapshots, first = [0] * self.prefills if slots is None else slots.tolist(), bounds[0]
        for (start, end), snapshot in zip(itertools.pairwise(bounds), snapshots, strict=True):
            yield first, range(start, end), snapshot
            first = first if snapshot else end

    def without_padding(self) -> "Batch":
        """Turn padding rows into first tokens of the scratch slot, which touch no live state."""
        is_real = torch.arange(len(self.slots), device=self.slots.device) < self.prefill_starts[-1]
        return replace(
            self, slots=self.slots.where(is_real, SCRATCH), indices=self.indices.where(is_real, 0)
        )

    def pages_in_reach(self, rows: slice, page_tokens: int) -> int:
        """Return a bound on the pages of these rows, which are all decodes or all prefills.

        The bound for decodes is fixed, since a graph may hold it.
        """
        if rows.start < self.decode_rows:
            return self.page_table.shape[1]
        # Workspaces that grew with every chunk of a long prompt would pile up in torch's cache.
        return 1 << (ceil_div(self.prefill_context, page_tokens) - 1).bit_length()

    @cached_property
    def views(self) -> TensorBundle:
        return TensorBundle(
            _KernelBatch(self.slots, self.indices, self.page_table, self.prefill_starts)
        )

    def work_items(self, rows: int) -> int:
        """Return how many tiles of `rows` rows cover the prefills. See `work_item`."""
        return self.prefill_rows // rows + self.prefills


def current_batch(tokens: int) -> Batch:
    return graphsplit.current_metadata().batch.of_length(tokens)


def count_of_real_rows(like: Tensor) -> tuple[Tensor, int]:
    """Return `graphsplit.token_count()` for a kernel, and 1 if it is to be read, or else 0.

    Any int32 address will do for a count that is not read, and saves a second compilation.
    """
    count = graphsplit.token_count()
    return (like.new_empty((), dtype=torch.int32), 0) if count is None else (count, 1)


@device_function
def prefill_start(batch: tl.tuple, prefill: tl.tensor) -> tl.tensor:
    """Return a prefill's first row.

    The decodes end where the first prefill starts, and the real rows where one past the last would.
    """
    return tl.load(at(batch.prefill_starts, prefill))


@device_function
def final_slot(snapshot_slots: tl.tuple, prefill: tl.tensor, own: tl.tensor) -> tl.tensor:
    """Return the slot that gets the state after a prefill: a snapshot's, or the request's `own`."""
    if snapshot_slots is not None:
        snapshot = tl.load(at(snapshot_slots, prefill))
        own = tl.where(snapshot > 0, snapshot, own)
    return own


@device_function
def request_end(snapshot_slots: tl.tuple, prefill: tl.tensor) -> tl.tensor:
    """Return the end of the prefills of the request that starts with this one.

    If this one continues another, the range is empty. So one program takes a request's in order.
    """
    end = prefill + 1
    if snapshot_slots is not None:
        while tl.load(at(snapshot_slots, end - 1)) > 0:
            end += 1
        end = tl.where(read(at(snapshot_slots, prefill - 1), prefill > 0, 0) > 0, prefill, end)
    return end


@device_function
def slot_and_index(batch: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a row's state slot, and its token index within its request."""
    return tl.load(at(batch.slots, row)), tl.load(at(batch.indices, row))


@device_function
def is_inside_request(
    batch: tl.tuple, first: tl.tensor, end: tl.tensor, BEFORE: tl.constexpr
) -> tl.tensor:
    """Whether these real rows, and the `BEFORE` rows before them, all belong to one request."""
    earliest = read(at(batch.slots, first - BEFORE), first >= BEFORE, -1)
    return earliest == tl.load(at(batch.slots, end - 1))


@device_function
def first_item(
    batch: tl.tuple, prefill: tl.tensor, start: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Return the first `work_item` of a prefill, which begins at the row `start`."""
    return (start - prefill_start(batch, 0)) // ROWS + prefill


@device_function
def work_item(
    batch: tl.tuple, prefills: tl.tensor, item: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row and the end of a tile, which lies in one prefill and may be empty.

    Prefill `p` has the items from `rows before it // ROWS + p` on. That wastes at most one item for
    each prefill, and needs no prefix sum, so a program finds its own by binary search.
    """
    low, high, start = prefills * 0, prefills, prefill_start(batch, 0)
    while high - low > 1:
        middle = (low + high) // 2
        its_start = prefill_start(batch, middle)
        if first_item(batch, middle, its_start, ROWS) <= item:
            low, start = middle, its_start
        else:
            high = middle
    first = start + (item - first_item(batch, low, start, ROWS)) * ROWS
    return first, tl.minimum(first + ROWS, prefill_start(batch, low + 1))
