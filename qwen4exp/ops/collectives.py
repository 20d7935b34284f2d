"""What ranks compute together. `all_reduce` is an op like any other, captured with its piece."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import graphsplit

_group: ContextVar["dist.ProcessGroup | None"] = ContextVar("group", default=None)


@contextmanager
def use_group(group: "dist.ProcessGroup | None") -> Iterator[None]:
    """As an argument, the group would tie compiled code to one process."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def _current_group() -> "dist.ProcessGroup":
    group = _group.get()
    assert group is not None, "a rank's part of the model runs under `use_group`"
    return group


def held_rows(table: Tensor, rows: Tensor, first: int) -> Tensor:
    """A lookup in the part of a table that starts at row `first`. Other ranks' rows are zero."""
    own = (rows - first).clamp(0, len(table) - 1)
    found = F.embedding(own, table)
    return found.where((own + first == rows)[..., None], found.new_zeros(()))


def add_up(x: Tensor) -> None:
    """Over all ranks, in place."""
    dense = x.contiguous()
    dist.all_reduce(dense, group=_current_group())
    if dense is not x:
        x.copy_(dense)


def all_gather(x: Tensor) -> Tensor:
    """[rows, cols] -> [rows, ranks * cols]."""
    group = _current_group()
    parts = x.new_empty(group.size(), *x.shape)
    dist.all_gather([*parts], x.contiguous(), group)
    return parts.transpose(0, 1).flatten(1)


all_reduce = torch.library.custom_op("qwen4exp::all_reduce", add_up, mutates_args=("x",))
graphsplit.allow_padding(all_reduce)
