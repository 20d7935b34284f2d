"""Collectives for tensor parallelism. `all_reduce` is an ordinary op, captured with its piece."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import graphsplit


class TensorParallelGroup(NamedTuple):
    backend: Any
    capture_sizes: Sequence[int]


_group: ContextVar[TensorParallelGroup] = ContextVar("group")


@contextmanager
def use_group(group: TensorParallelGroup) -> Iterator[None]:
    """Set the group for the block. As an argument, it would tie compiled code to one process."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def sharded_embedding(table: Tensor, rows: Tensor, first: int) -> Tensor:
    """Look up rows in the shard of a table that starts at `first`. Other ranks' rows are zero."""
    own = (rows - first).clamp(0, len(table) - 1)
    found = F.embedding(own, table)
    return found.where((own + first == rows)[..., None], found.new_zeros(()))


def padded_all_reduce(x: Tensor) -> None:
    """Sum a [tokens, ...] tensor over all ranks, in place.

    One rank may run a call uncaptured, and so unpadded, while the others replay it. NCCL would not
    notice that their sizes differ. So more than one token is always padded to its capture size.
    """
    group, tokens = _group.get(), len(x)
    size = min((size for size in group.capture_sizes if size >= tokens > 1), default=tokens)
    sent = x
    if size > tokens or not x.is_contiguous():
        sent = x.new_zeros(size, *x.shape[1:])
        sent[:tokens] = x
    dist.all_reduce(sent, group=group.backend)
    if sent is not x:
        x.copy_(sent[:tokens])


def all_gather(x: Tensor) -> Tensor:
    """Gather [rows, cols] into [rows, ranks * cols]. This is for code outside graphs."""
    group = _group.get()
    parts = x.new_empty(group.backend.size(), *x.shape)
    dist.all_gather([*parts], x.contiguous(), group.backend)
    return parts.transpose(0, 1).flatten(1)


all_reduce = torch.library.custom_op("qwen4exp::all_reduce", padded_all_reduce, mutates_args=("x",))
graphsplit.allow_padding(all_reduce)
