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


def _padded(x: Tensor) -> Tensor:
    """Return a [tokens, ...] tensor, or a copy, in the form in which it travels.

    One rank may run a call uncaptured, and so unpadded, while the others replay it. NCCL would not
    notice that their sizes differ. So more than one token is always padded to its capture size.
    """
    sizes, tokens = _group.get().capture_sizes, len(x)
    size = min((size for size in sizes if size >= tokens > 1), default=tokens)
    if size == tokens and x.is_contiguous():
        return x
    sent = x.new_zeros(size, *x.shape[1:])
    sent[:tokens] = x
    return sent


def padded_all_reduce(x: Tensor) -> None:
    """Sum a [tokens, ...] tensor over all ranks, in place."""
    dist.all_reduce(sent := _padded(x), group=_group.get().backend)
    if sent is not x:
        x.copy_(sent[: len(x)])


def all_gather(x: Tensor, out: Tensor) -> Tensor:
    """Gather [rows, cols] into `out`, [rows, ranks * cols], and return that."""
    backend, sent = _group.get().backend, _padded(x)
    parts = sent.new_empty(backend.size(), *sent.shape)
    dist.all_gather([*parts], sent, backend)
    out.unflatten(1, (len(parts), -1)).copy_(parts[:, : len(x)].transpose(0, 1))
    return out


all_reduce = torch.library.custom_op("qwen4exp::all_reduce", padded_all_reduce, mutates_args=("x",))
graphsplit.allow_padding(all_reduce)
