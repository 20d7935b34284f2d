"""Each request's newest token, drafts and position, kept on the device.

The host queues a step before it has read the previous one. So it knows neither the tokens that a
decode starts from nor, with drafts, their indices. `advance` records them here, and `fill_rows`
copies them into the next step's inputs.

The host describes a step by its *rows*, an int32 [tokens, `ROW_WIDTH`] tensor with these columns:

    ID          the token. For a decode, its column in `DecodeState.tokens`
    SLOT        the request's state slot
    INDEX       the token's index. For a decode, that minus its slot's `DecodeState.indices`
    POSITIONS   its three MRoPE positions, minus its index
    SETTINGS    the float64 settings of `sampling.sample`, if a token is drawn after it
"""

from typing import NamedTuple

import torch
from torch import Tensor

import graphsplit
from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, tl
from graphsplit_passes.kernels.tiles import at, pdl_wait, read, span, write
from qwen4exp.ops.batch import SCRATCH, Batch, count_of_real_rows, prefill_start, slot_and_index
from qwen4exp.ops.bodies import reference_or_triton

ID, SLOT, INDEX, POSITIONS, SETTINGS, ROW_WIDTH = 0, 1, 2, slice(3, 6), slice(6, 16), 16
TOKEN, LOGPROB, MATCHES, LAST_ROW, RESULT_WIDTH = range(5)
"""The columns of `advance`'s results."""
_TILES = Tiles(32, warps=1)


class DecodeState(NamedTuple):
    """Where each slot's decoding stands. All tensors are int32."""

    tokens: Tensor
    """[slots, 1 + drafts]: the newest token, which has not been computed yet, and the drafts."""
    indices: Tensor
    """[slots]: that token's index."""
    accepted: Tensor
    """[slots]: how many drafts the last step accepted."""

    @classmethod
    def empty(cls, slots: int, width: int, device: torch.device) -> "DecodeState":
        shapes = (slots, width), (slots,), (slots,)
        return cls(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))


def fill_rows_reference(
    decode_state: DecodeState, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return the ids and the [tokens, 3] positions, and write the batch's slots and indices.

    For a batch of decodes, it also writes the count of real rows.
    """
    decodes, slots = slice(batch.decode_rows), rows[: batch.decode_rows, SLOT]
    ids = rows[:, ID].clone(memory_format=torch.contiguous_format)
    ids[decodes] = decode_state.tokens[slots, ids[decodes]]
    batch.slots.copy_(rows[:, SLOT])
    batch.indices.copy_(rows[:, INDEX])
    batch.indices[decodes] += decode_state.indices[slots]
    if batch.is_decode:
        count = graphsplit.token_count()
        batch.prefill_starts.fill_((len(rows) if count is None else count) // batch.width)
        batch.prefill_starts.mul_(batch.width)
    return ids, (rows[:, POSITIONS] + batch.indices[:, None]).contiguous()


_ID, _SLOT, _INDEX, _POSITIONS = map(tl.constexpr, (ID, SLOT, INDEX, POSITIONS.start))
_TOKEN, _LOGPROB, _MATCHES, _LAST_ROW = map(tl.constexpr, (TOKEN, LOGPROB, MATCHES, LAST_ROW))


@Kernel
def _fill_rows(
    tokens: tl.tuple,
    indices: tl.tuple,
    rows: tl.tuple,
    count: tl.tuple,
    ids: tl.tuple,
    positions: tl.tuple,
    batch: tl.tuple,
    is_padded: tl.int32,
    decode_rows: tl.int32,
    all_rows: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Fill in some rows' ids, slots, indices and positions. This is a plain gather."""
    pdl_wait()
    each = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, is_decode = each < all_rows, each < decode_rows
    token, slot = read(at(rows, each, _ID), is_row), read(at(rows, each, _SLOT), is_row)
    index = read(at(rows, each, _INDEX), is_row) + read(at(indices, slot), is_decode)
    token = tl.where(is_decode, read(at(tokens, slot, token), is_decode), token)
    axes, is_axis = span(3)[None, :], is_row[:, None] & (span(3) < 3)
    shifts = read(at(rows, each[:, None], axes + _POSITIONS), is_axis)
    real = read(count[0], is_padded != 0, all_rows)
    write(at(ids, each), token, is_row)
    write(at(batch.slots, each), slot, is_row)
    write(at(batch.indices, each), index, is_row)
    write(at(positions, each[:, None], axes), index[:, None] + shifts, is_axis)
    write(at(batch.prefill_starts, 0), real // width * width, decode_rows == all_rows)


def fill_rows_triton(
    decode_state: DecodeState, rows: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    (tokens, indices, _), length = decode_state, len(rows)
    ids, positions = rows.new_empty(length), rows.new_empty(length, 3)
    count, is_padded = count_of_real_rows(rows)
    _fill_rows.launch(
        (ceil_div(length, _TILES.rows),), _TILES,
        tokens, indices, rows, count, ids, positions, batch.views,
        is_padded, batch.decode_rows, length, batch.width,
    )  # fmt: skip
    return ids, positions


def advance_reference(
    decode_state: DecodeState,
    sampled: Tensor,
    logprobs: Tensor,
    logits_indices: Tensor,
    results: Tensor,
    batch: Batch,
) -> None:
    """Verify the drafts, record each request's newest token, and write what the host downloads.

    `sampled` has the token drawn after each row at `logits_indices`: all rows of decodes, and the
    last row of some prefills. A decode's drafts are accepted as long as each equals the token
    sampled in its position. `results` is float64, with each `TOKEN` and its `LOGPROB`. For each
    request it gets the `LAST_ROW`, which its newest token follows, and its `MATCHES`. Those count
    one more than were accepted if the next draft, which has no row, is right too.

    A second call, with other tokens, replaces all that the first did.
    """
    batch, width, decodes = batch.without_padding(), batch.width, batch.decodes
    end, places = decodes * width, torch.arange(len(sampled), device=logits_indices.device)
    drafts = decode_state.tokens[batch.slots[:end:width], 1 : 1 + width]
    is_right = sampled[:end].view(decodes, width)[:, : drafts.shape[1]] == drafts
    firsts = torch.cat([places[:end:width], places[batch.decode_rows :]])
    matches = torch.nn.functional.pad(is_right.cumprod(1).sum(1), (0, len(firsts) - decodes))
    accepted = matches.clamp(max=width - 1)
    last_rows = logits_indices[firsts + accepted]
    slots = batch.slots[last_rows]
    decode_state.tokens[slots, 0] = sampled[firsts + accepted]
    decode_state.indices[slots] = (batch.indices[last_rows] + 1).masked_fill(slots == SCRATCH, 0)
    decode_state.accepted[slots] = accepted.int()
    results[:, TOKEN], results[:, LOGPROB] = sampled, logprobs
    results[: len(firsts), MATCHES], results[: len(firsts), LAST_ROW] = matches, last_rows


@Kernel
def _advance(
    tokens: tl.tuple,
    indices: tl.tuple,
    accepted: tl.tuple,
    sampled: tl.tuple,
    logprobs: tl.tuple,
    logits_indices: tl.tuple,
    results: tl.tuple,
    batch: tl.tuple,
    decodes: tl.int32,
    width: tl.int32,
    DRAFTS: tl.constexpr,
) -> None:
    """Accept the longest prefix of a request's drafts that matches the sampled tokens.

    This is the verification step for deterministic drafts in speculative decoding: Leviathan,
    Kalman and Matias, "Fast Inference from Transformers via Speculative Decoding" (2022,
    arXiv:2211.17192).
    """
    pdl_wait()
    request, steps = tl.program_id(0), span(DRAFTS + 1)
    first, is_decode = request + tl.minimum(request, decodes) * (width - 1), request < decodes
    first_row, is_own = tl.load(at(logits_indices, first)), steps < tl.where(is_decode, width, 1)
    drawn = read(at(sampled, first + steps), is_own)
    likelihoods = read(at(logprobs, first + steps), is_own)
    if is_decode & (first >= prefill_start(batch, 0)):
        return
    slot, index = slot_and_index(batch, first_row)
    is_draft = is_decode & is_own & (steps < DRAFTS)
    is_right = is_draft & (drawn == read(at(tokens, slot, steps + 1), is_draft))
    matches = tl.min(tl.where(is_right, DRAFTS, steps))
    count = tl.minimum(matches, width - 1)
    tl.store(at(tokens, slot, 0), tl.sum(tl.where(steps == count, drawn, 0)))
    tl.store(at(indices, slot), tl.where(slot > 0, index + count + 1, 0))
    tl.store(at(accepted, slot), count)
    write(at(results, first + steps, _TOKEN), drawn.to(tl.float64), is_own)
    write(at(results, first + steps, _LOGPROB), likelihoods.to(tl.float64), is_own)
    tl.store(at(results, request, _MATCHES), matches.to(tl.float64))
    tl.store(at(results, request, _LAST_ROW), (first_row + count).to(tl.float64))


def advance_triton(
    decode_state: DecodeState,
    sampled: Tensor,
    logprobs: Tensor,
    logits_indices: Tensor,
    results: Tensor,
    batch: Batch,
) -> None:
    _advance.launch(
        (len(sampled) - batch.decode_rows + batch.decodes,), _TILES,
        *decode_state, sampled, logprobs, logits_indices, results, batch.views,
        batch.decodes, batch.width,
        DRAFTS=decode_state.tokens.shape[1] - 1,
    )  # fmt: skip


fill_rows = reference_or_triton(fill_rows_reference, fill_rows_triton)
advance = reference_or_triton(advance_reference, advance_triton)
