"""Each request's newest token, drafts and position, kept on the device.

The host queues a step before it has read the previous one. So it knows neither the tokens that a
decode starts from nor, with drafts, their indices. `advance` records them here, and `fill_decodes`
copies them into the next step's inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, tl
from graphsplit_passes.kernels.tiles import at, pdl_wait, read, span, write
from qwen4exp.ops.batch import Batch, slot_and_index
from qwen4exp.ops.bodies import reference_or_triton

_TILES = Tiles(warps=1)


class DecodeState(NamedTuple):
    """Where each slot's decoding stands. All tensors are int32."""

    tokens: Tensor
    """[slots, width]: the newest token, which has not been computed yet, and then the drafts."""
    indices: Tensor
    """[slots]: that token's index."""
    accepted: Tensor
    """[slots]: how many drafts the last step accepted."""

    @classmethod
    def empty(cls, slots: int, width: int, device: torch.device) -> "DecodeState":
        shapes = (slots, width), (slots,), (slots,)
        return cls(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))


def fill_decodes_reference(
    decode_state: DecodeState, ids: Tensor, positions: Tensor, batch: Batch
) -> None:
    """Fill in the decodes' rows, which the host gives relative to the decode state.

    On entry, an id is a column of its slot's `tokens`, and indices and positions are offsets from
    its slot's index.
    """
    rows = slice(batch.decode_rows)
    slots = batch.slots[rows]
    ids[rows] = decode_state.tokens[slots, ids[rows]]
    batch.indices[rows] += decode_state.indices[slots]
    positions[rows] += decode_state.indices[slots, None]


@Kernel
def _fill_decodes(
    tokens: tl.tuple, indices: tl.tuple, ids: tl.tuple, positions: tl.tuple, batch: tl.tuple
) -> None:
    """Fill in one decode row's id, index and positions. This is a plain gather."""
    pdl_wait()
    row, axes = tl.program_id(0), span(3)
    slot, offset = slot_and_index(batch, row)
    index, token = tl.load(at(indices, slot)), tl.load(at(tokens, slot, tl.load(at(ids, row))))
    relative = read(at(positions, row, axes), axes < 3)
    tl.debug_barrier()  # Every thread has read what one of them overwrites.
    tl.store(at(ids, row), token)
    tl.store(at(batch.indices, row), index + offset)
    write(at(positions, row, axes), index + relative, axes < 3)


def fill_decodes_triton(
    decode_state: DecodeState, ids: Tensor, positions: Tensor, batch: Batch
) -> None:
    tokens, indices, _ = decode_state
    _fill_decodes.launch((batch.decode_rows,), _TILES, tokens, indices, ids, positions, batch.views)


def advance_reference(
    decode_state: DecodeState, ids: Tensor, sampled: Tensor, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Verify the drafts, and record each request's newest token.

    `sampled` has the token drawn after each of `rows`: all rows of decodes, and the last row of
    some prefills. A decode's drafts are accepted as long as each equals the token sampled in its
    position. Return, for each request, the number accepted and the row that its newest token
    follows.
    """
    width, end = batch.width, batch.decode_rows
    matches = sampled[:end].view(-1, width)[:, :-1] == ids[:end].view(-1, width)[:, 1:]
    accepted = torch.cat([matches.cumprod(1).sum(1).int(), torch.zeros_like(sampled[end:])])
    places = torch.arange(len(sampled), device=ids.device)
    newest = torch.cat([places[:end:width], places[end:]]) + accepted
    last_rows = rows[newest]
    slots = batch.slots[last_rows]
    decode_state.tokens[slots, 0] = sampled[newest]
    decode_state.indices[slots] = batch.indices[last_rows] + 1
    decode_state.accepted[slots] = accepted
    return accepted, last_rows


@Kernel
def _advance(
    tokens: tl.tuple,
    indices: tl.tuple,
    accepted_by_slot: tl.tuple,
    ids: tl.tuple,
    sampled: tl.tuple,
    rows: tl.tuple,
    accepted: tl.tuple,
    last_rows: tl.tuple,
    batch: tl.tuple,
    decodes: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    """Accept the longest prefix of a request's drafts that matches the sampled tokens.

    This is the verification step for deterministic drafts in speculative decoding: Leviathan,
    Kalman and Matias, "Fast Inference from Transformers via Speculative Decoding" (2022,
    arXiv:2211.17192).
    """
    pdl_wait()
    request, drafts = tl.program_id(0), span(WIDTH)
    first = request + tl.minimum(request, decodes) * (WIDTH - 1)
    is_draft = (request < decodes) & (drafts < WIDTH - 1)
    drafted = read(at(ids, first + drafts + 1), is_draft)
    is_right = is_draft & (drafted == read(at(sampled, first + drafts), is_draft))
    count = tl.min(tl.where(is_right, WIDTH, drafts))
    row = tl.load(at(rows, first + count))
    slot, index = slot_and_index(batch, row)
    tl.store(at(tokens, slot, 0), tl.load(at(sampled, first + count)))
    tl.store(at(indices, slot), index + 1)
    tl.store(at(accepted_by_slot, slot), count)
    tl.store(at(accepted, request), count)
    tl.store(at(last_rows, request), row)


def advance_triton(
    decode_state: DecodeState, ids: Tensor, sampled: Tensor, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    requests = len(sampled) - batch.decode_rows + batch.decodes
    accepted, last_rows = ids.new_empty(requests), ids.new_empty(requests)
    _advance.launch(
        (requests,), _TILES,
        *decode_state, ids, sampled, rows, accepted, last_rows, batch.views, batch.decodes,
        WIDTH=batch.width,
    )  # fmt: skip
    return accepted, last_rows


fill_decodes = reference_or_triton(fill_decodes_reference, fill_decodes_triton)
advance = reference_or_triton(advance_reference, advance_triton)
