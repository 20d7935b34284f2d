"""Choose a projection's tiles from its shape.

The rules come from timing chains of whole layers on an H200, at the widths of eight decoders. What
matters most for one token is that a launch's weights are all under way before its input is ready.
"""

from torch import Tensor

from graphsplit_passes.kernels.launch import Tiles, ceil_div

# A thread loads 16 bytes at a time.
_WARP_BYTES = 32 * 16


def tiles_of(tokens: int, outputs: int, weight: Tensor, products: int, pairs: int) -> Tiles:
    """Return the tiles for `products` weights like this one, with `outputs` columns of results.

    For experts, each of the `pairs` of a token and a choice has programs of its own.
    """
    if tokens == 1:
        return _for_one_token(outputs, weight, products)
    rows = 8 if tokens <= 8 else 16
    if outputs * pairs >= 8192:
        tiles = Tiles(rows, 64, 128, warps=4, stages=4)
    elif products > 1:
        tiles = Tiles(rows, 32, 128, warps=2, stages=5)
    else:  # Narrow tiles give every SM a program, and then its warps share the reduction.
        tiles = Tiles(rows, 16, 512, warps=4, stages=4, splits=4)
    return tiles.fitted(weight)


def _for_one_token(outputs: int, weight: Tensor, products: int) -> Tiles:
    inputs, width = weight.shape[-1], _WARP_BYTES // weight.itemsize
    if weight.stride(-1) != 1:  # Sixteen outputs fill a sector of memory.
        return Tiles(1, 16, 256, warps=8, unroll=2, early=24 // weight.itemsize // products)
    warps = 4 if inputs * products > 12 * width else 2 if inputs > width else 1
    depth = warps * width
    steps = ceil_div(inputs, depth)
    if weight.dim() == 3:  # The experts are not known early.
        return Tiles(1, 4 // products, depth, warps, unroll=min(steps, 4))
    if steps > 6:
        return Tiles(1, 4 // products, depth, warps, unroll=2, early=4)
    if products == 1 and warps < 4 and outputs > inputs:  # More programs would not all be resident.
        return Tiles(1, 4, depth, warps, unroll=2, early=2)
    return Tiles(1, 2, depth, warps, early=steps)
