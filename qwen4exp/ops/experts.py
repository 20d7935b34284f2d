"""The routed experts. No shape depends on the routing, so this op is captured with its piece."""

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.slicing import slices


def tile_by_expert(chosen: Tensor, expert_count: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """Pack the choices into tiles that each serve one expert.

    Returns each choice's row among all tiles, and each tile's expert. There are as many tiles as
    the worst routing would fill, so no token is ever dropped.
    """
    count, device = chosen.numel(), chosen.device
    in_order, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(expert_count + 1, device=device))
    tiles = (bounds.diff() + tile_rows - 1) // tile_rows
    ends = tiles.cumsum(0)
    shift = (ends - tiles) * tile_rows - bounds[:-1]
    rows = torch.arange(count, device=device) + shift[in_order]

    most_tiles = (count + min(count, expert_count) * (tile_rows - 1)) // tile_rows
    owners = torch.searchsorted(ends[:-1], torch.arange(most_tiles, device=device), right=True)
    return rows.scatter(0, order, rows).view(chosen.shape), owners


def experts_reference(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """[tokens, hidden] and [tokens, top_k] -> each chosen expert's output: [tokens, top_k, hidden].

    `gate_up` is [experts, 2 * width, hidden], and `down` [experts, hidden, width].
    """
    tile_rows = max(1, -(-chosen.numel() // len(down)))
    rows, owners = tile_by_expert(chosen, len(down), tile_rows)
    tiles = x.new_zeros(len(owners), tile_rows, x.shape[1])
    tiles.flatten(0, 1)[rows] = x[:, None]
    for some in slices(len(owners), gate_up[0].numel()):
        gate, up = (tiles[some] @ gate_up[owners[some]].mT).chunk(2, -1)
        tiles[some] = (F.silu(gate) * up) @ down[owners[some]].mT
    return tiles.flatten(0, 1)[rows]


experts = torch.library.custom_op("qwen4exp::experts", experts_reference, mutates_args=())
experts.register_fake(lambda x, chosen, *_: x.new_empty(*chosen.shape, x.shape[1]))
graphsplit.allow_padding(experts)
