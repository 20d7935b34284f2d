"""Where each request's decoding has got to, kept on the device.

The host queues a step before it has read the one before. So it knows neither the tokens that a
decode starts from, nor, with drafts, their indices. `advance` notes them here, and `place` puts
them into the next step's inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.ops.batch import Batch, place_of
from qwen4exp.ops.kernel import Kernel, Tiles, either, tl
from qwen4exp.ops.tiles import at, read, span, take_turn, write

_TILES = Tiles(warps=1)


class Frontier(NamedTuple):
    """All int32."""

    tokens: Tensor
    """[slots, width]: the newest token, which has not been computed yet, and then the drafts."""
    indices: Tensor
    """[slots]: that token's index."""
    accepted: Tensor
    """[slots]: how many drafts the last step accepted."""

    @classmethod
    def empty(cls, slots: int, width: int, device: torch.device) -> "Frontier":
        shapes = (slots, width), (slots,), (slots,)
        return cls(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))


def place_reference(frontier: Frontier, ids: Tensor, positions: Tensor, batch: Batch) -> None:
    """Fill in the rows of the decodes, which the host gives relative to the frontier.

    An id becomes that one of its slot's tokens. Indices and positions are counted from its index.
    """
    rows = slice(batch.decode_rows)
    slots = batch.slots[rows]
    ids[rows] = frontier.tokens[slots, ids[rows]]
    batch.indices[rows] += frontier.indices[slots]
    positions[rows] += frontier.indices[slots, None]


@Kernel
def _place(
    tokens: tl.tuple, indices: tl.tuple, ids: tl.tuple, positions: tl.tuple, batch: tl.tuple
) -> None:
    take_turn()
    row, axes = tl.program_id(0), span(3)
    slot, offset = place_of(batch, row)
    index, token = tl.load(at(indices, slot)), tl.load(at(tokens, slot, tl.load(at(ids, row))))
    relative = read(at(positions, row, axes), axes < 3)
    tl.debug_barrier()  # Every thread has read what one of them overwrites.
    tl.store(at(ids, row), token)
    tl.store(at(batch.indices, row), index + offset)
    write(at(positions, row, axes), index + relative, axes < 3)


def place_triton(frontier: Frontier, ids: Tensor, positions: Tensor, batch: Batch) -> None:
    _place((batch.decode_rows,), _TILES, *frontier[:2], ids, positions, batch.views)


def advance_reference(
    frontier: Frontier, ids: Tensor, chosen: Tensor, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The tokens `chosen` after these `rows`: all those of decodes, and the last of some prefills.

    A decode's drafts are accepted as long as each is the token that was chosen for its place.
    Returns, for each request, how many were, and the row that its newest token follows.
    """
    width, end = batch.width, batch.decode_rows
    matches = chosen[:end].view(-1, width)[:, :-1] == ids[:end].view(-1, width)[:, 1:]
    accepted = torch.cat([matches.cumprod(1).sum(1).int(), torch.zeros_like(chosen[end:])])
    places = torch.arange(len(chosen), device=ids.device)
    newest = torch.cat([places[:end:width], places[end:]]) + accepted
    last_rows = rows[newest]
    slots = batch.slots[last_rows]
    frontier.tokens[slots, 0] = chosen[newest]
    frontier.indices[slots] = batch.indices[last_rows] + 1
    frontier.accepted[slots] = accepted
    return accepted, last_rows


@Kernel
def _advance(
    tokens: tl.tuple,
    indices: tl.tuple,
    accepted_by_slot: tl.tuple,
    ids: tl.tuple,
    chosen: tl.tuple,
    rows: tl.tuple,
    accepted: tl.tuple,
    last_rows: tl.tuple,
    batch: tl.tuple,
    decodes: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    take_turn()
    request, drafts = tl.program_id(0), span(WIDTH)
    first = request + tl.minimum(request, decodes) * (WIDTH - 1)
    is_draft = (request < decodes) & (drafts < WIDTH - 1)
    drafted = read(at(ids, first + drafts + 1), is_draft)
    is_right = is_draft & (drafted == read(at(chosen, first + drafts), is_draft))
    count = tl.min(tl.where(is_right, WIDTH, drafts))
    row = tl.load(at(rows, first + count))
    slot, index = place_of(batch, row)
    tl.store(at(tokens, slot, 0), tl.load(at(chosen, first + count)))
    tl.store(at(indices, slot), index + 1)
    tl.store(at(accepted_by_slot, slot), count)
    tl.store(at(accepted, request), count)
    tl.store(at(last_rows, request), row)


def advance_triton(
    frontier: Frontier, ids: Tensor, chosen: Tensor, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    requests = len(chosen) - batch.decode_rows + batch.decodes
    results = ids.new_empty(requests), ids.new_empty(requests)
    tensors = *frontier, ids, chosen, rows, *results
    _advance((requests,), _TILES, *tensors, batch.views, batch.decodes, batch.width)
    return results


place = either(place_reference, place_triton)
advance = either(advance_reference, advance_triton)
