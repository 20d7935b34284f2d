"""The cosines and sines of multimodal RoPE, which all layers of a step share."""

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, tl
from graphsplit_passes.kernels.tiles import at, cast_like, pdl_wait, read, span, write
from qwen4exp.ops.bodies import reference_or_triton

_TILES = Tiles(4)


def rope_table_reference(
    positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Return [tokens, 2 * pairs]. `layers.RotaryEmbedding` has the equations."""
    angles = positions.index_select(1, axes) * frequencies
    return (torch.cat([angles.cos(), angles.sin()], 1) * scale).to(dtype)


@Kernel
def _rope_table(
    positions: tl.tuple,
    axes: tl.tuple,
    frequencies: tl.tuple,
    out: tl.tuple,
    tokens: tl.int32,
    PAIRS: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Compute some rows of the table, as a plain elementwise fusion."""
    pdl_wait()
    rows, pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], span(PAIRS)[None, :]
    mask = (rows < tokens) & (pairs < PAIRS)
    position = read(at(positions, rows, read(at(axes, pairs), pairs < PAIRS)), mask)
    angles = position.to(tl.float32) * read(at(frequencies, pairs), pairs < PAIRS)
    write(at(out, rows, pairs), cast_like(tl.cos(angles) * SCALE, out), mask)
    write(at(out, rows, PAIRS + pairs), cast_like(tl.sin(angles) * SCALE, out), mask)


def rope_table_triton(
    positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    out, tokens = _fake(positions, axes, frequencies, scale, dtype), len(positions)
    _rope_table.launch(
        (ceil_div(tokens, _TILES.rows),), _TILES, positions, axes, frequencies, out, tokens,
        PAIRS=len(axes), SCALE=scale,
    )  # fmt: skip
    return out


def _fake(
    positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    return positions.new_empty(positions.shape[0], 2 * axes.shape[0], dtype=dtype)


rope_table = torch.library.custom_op(
    "qwen4exp::rope_table",
    reference_or_triton(rope_table_reference, rope_table_triton),
    mutates_args=(),
)
rope_table.register_fake(_fake)
graphsplit.allow_padding(rope_table)
