"""Projections. A few tokens get a kernel that streams the weights, and more go to cuBLAS."""

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.decode.projection import project_triton
from graphsplit_passes.kernels.launch import Tiles, tiles_for
from qwen4exp.ops.bodies import reference_or_triton

# These were timed between this model's other kernels.
# The keys are the most tokens, and then the most elements of the weight.
_TILES = {
    1: {
        2**23: Tiles(1, 2, 512, 2, early=5),
        2**24: Tiles(1, 2, 1024, 4, unroll=3, early=3),
        2**26: Tiles(1, 2, 512, 2, early=3, registers=64),
        torch.inf: Tiles(1, 2, 512, 2),
    },
    16: {
        2**23: Tiles(16, 16, 512, 4, 4, splits=4, prefetches=5),
        2**24: Tiles(16, 16, 512, 2, 4, prefetches=4),
        2**26: Tiles(16, 128, 128, 8, 5),
        torch.inf: Tiles(16, 64, 128, 4, 4),
    },
}


def linear_reference(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Map x, [tokens, inputs], by a weight, [outputs, inputs], to [tokens, outputs]."""
    return torch.mm(x, weight.T, out=out)


def linear_triton(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    table = next((table for most, table in _TILES.items() if tokens <= most), None)
    if table is None:
        return linear_reference(x, weight, out)
    tiles, outs = tiles_for(table, outputs * inputs, x), None if out is None else [out]
    return project_triton(x, [weight], [], [("product", 0)], tiles=tiles, outs=outs)[0]


project = reference_or_triton(linear_reference, linear_triton)
"""The op's body, for callers that give it an `out`, or that would pay for the dispatcher."""


@graphsplit.allow_padding
@torch.library.custom_op("qwen4exp::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return project(x, weight)


linear.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
