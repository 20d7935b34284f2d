"""Choose a projection's tiles from its shape."""

from torch import Tensor

from graphsplit_passes.kernels.launch import Tiles


def tiles_of(tokens: int, outputs: int, weight: Tensor, products: int, pairs: int) -> Tiles:
    if tokens == 1:
        if weight.stride(-1) != 1:
            return Tiles(1, 16, 256, 4, early=3)
        return Tiles(1, 2, 512, 2, early=4 // products)
    return Tiles(16, 16, 256, 4, 4, splits=4, prefetches=8).fitted(weight)
