"""Which request each row of a flat token batch belongs to."""

from typing import NamedTuple

import torch
from torch import Tensor

import graphsplit

SCRATCH = 0
"""The slot, and the page, that no request owns. Writes that must have no effect go there."""

PER_TOKEN = ("slots", "indices")


class Batch(NamedTuple):
    """The metadata of a call, as int32 tensors on the device.

    Requests with one row come first. Each of the others has its rows together and in order.
    """

    slots: Tensor
    """[tokens]: the state slot of each row's request."""
    indices: Tensor
    """[tokens]: how many of its request's tokens precede each row. At 0, no state is read."""
    page_table: Tensor
    """[slots, pages]: the pages of each slot's request. Entries past its end may be stale."""
    prefill_starts: Tensor
    """[prefills + 1]: the first row of each request with several rows, then the row count."""

    @property
    def is_decode(self) -> bool:
        """Every request has one row. That may be a prompt's: a first token shows by its index."""
        return len(self.prefill_starts) == 1

    def prefill_bounds(self) -> list[int]:
        """`prefill_starts` on the host. A decode batch, which is captured whole, does not wait."""
        return [len(self.slots)] if self.is_decode else self.prefill_starts.tolist()


def current_batch() -> Batch:
    """Padding rows become first tokens of the scratch slot, which read and write nothing live."""
    metadata = graphsplit.current_metadata()
    batch = Batch(*(getattr(metadata, name) for name in Batch._fields))
    if (count := graphsplit.token_count()) is None:
        return batch
    is_real = torch.arange(len(batch.slots), device=count.device) < count
    return batch._replace(
        slots=batch.slots.where(is_real, SCRATCH), indices=batch.indices.where(is_real, 0)
    )
