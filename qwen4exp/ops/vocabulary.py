"""The embedding and the head. With tensor parallelism, a rank holds the rows from `first` on."""

import torch.nn.functional as F
from torch import Tensor

from qwen4exp.ops.collectives import all_gather, all_reduce, sharded_embedding
from qwen4exp.ops.linear import project


def embed(ids: Tensor, table: Tensor, first: int | None) -> Tensor:
    if first is None:
        return F.embedding(ids, table)
    x = sharded_embedding(table, ids, first)
    all_reduce(x)
    return x


def write_logits(hidden: Tensor, head: Tensor, first: int | None, out: Tensor) -> Tensor:
    """Fill `out`, [rows, vocabulary], and return it."""
    if first is None:
        return project(hidden, head, out)
    return all_gather(project(hidden, head), out)
