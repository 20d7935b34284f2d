"""Process logits into the scores that are sampled from: biases, penalties and grammar masks.

The host queues a step before it has read the last one, so each request's token counts stay on the
device. A decode's row also counts the drafts before it, as if they had been accepted. If they are
not, nothing is taken from that row, so drafts change no result.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, tl
from graphsplit_passes.kernels.tiles import at, pdl_wait, read, write
from qwen4exp.memory import slices
from qwen4exp.ops.bodies import reference_or_triton

IN_PROMPT, IS_STOP, ONCE = 1, 2, 4
"""An entry of `counts` sums the two flags, and `ONCE` for each time the token was generated."""
MASK_BITS = 32
_BANNED = torch.finfo(torch.float32).min
"""A finite score, so that a stop token can still be drawn if a grammar allows nothing else."""
_TILES = Tiles(cols=2048)


def process_logits_reference(
    logits: Tensor,
    settings: Tensor,
    ids: Tensor | None,
    indices: Tensor,
    counts: Tensor,
    biases: Tensor,
    masks: Tensor,
    width: int,
) -> Tensor:
    """Return float32 [rows, vocabulary] scores. The order is bias, repetition, frequency, presence.

    `counts` and `biases` are [slots, vocabulary]. `masks` has a set bit for each allowed token.
    The `ids` are needed if a decode's `width` can be more than 1. `settings` is float64 [rows, 8]:

    0. the slot, or 0 if the request has no counts
    1. how many drafts the row follows, which are its own id and those just before it
    2. the row of `masks`, or -1
    3. whether the slot has biases
    4. the index of the first row after which a stop token may be drawn
    5. to 7. the repetition, presence and frequency penalties
    """
    scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    places = torch.arange(len(logits), device=logits.device)
    for rows in slices(len(logits), 8 * logits.shape[1]):
        slots, drafts, mask, has_biases, first_stop = settings[rows, :5].long().T
        repetition, presence, frequency = settings[rows, 5:].float().split(1, dim=1)
        entries = counts[slots].where(slots[:, None] > 0, 0)
        for back in range(width - 1):
            assert ids is not None
            drafted = ids[(places[rows] - back).clamp(min=0)].where(back < drafts, -1)
            entries = entries + ONCE * (tokens == drafted[:, None])
        times = entries // ONCE
        x = scores[rows] + biases[slots].where(has_biases[:, None] > 0, 0)
        is_seen = (times > 0) | (entries & IN_PROMPT > 0)
        x = torch.where(x > 0, x / repetition, x * repetition).where(is_seen, x)
        x = x - frequency * times - presence * (times > 0)
        x = x.masked_fill((entries & IS_STOP > 0) & (indices[rows] < first_stop)[:, None], _BANNED)
        bits = masks[mask][:, tokens // MASK_BITS] >> (tokens % MASK_BITS)
        scores[rows] = x.masked_fill((mask[:, None] >= 0) & (bits & 1 == 0), -torch.inf)
    return scores


_IN_PROMPT, _IS_STOP, _ONCE, _BITS, _LEAST = map(
    tl.constexpr, (IN_PROMPT, IS_STOP, ONCE, MASK_BITS, _BANNED)
)


@Kernel
def _process_logits(
    logits: tl.tuple,
    settings: tl.tuple,
    ids: tl.tuple,
    indices: tl.tuple,
    counts: tl.tuple,
    biases: tl.tuple,
    masks: tl.tuple,
    scores: tl.tuple,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Apply the biases, penalties and grammar mask in one pass, as a plain elementwise fusion.

    Repetition penalty: Keskar et al., "CTRL: A Conditional Transformer Language Model for
    Controllable Generation" (2019, arXiv:1909.05858).
    """
    pdl_wait()
    row, tokens = tl.program_id(0), tl.program_id(1) * COLS + tl.arange(0, COLS)
    slot = tl.load(at(settings, row, 0)).to(tl.int32)
    drafts = tl.load(at(settings, row, 1)).to(tl.int32)
    mask = tl.load(at(settings, row, 2)).to(tl.int32)
    has_biases = tl.load(at(settings, row, 3)).to(tl.int32) > 0
    is_early = tl.load(at(indices, row)) < tl.load(at(settings, row, 4)).to(tl.int32)
    repetition = tl.load(at(settings, row, 5)).to(tl.float32)
    presence = tl.load(at(settings, row, 6)).to(tl.float32)
    frequency = tl.load(at(settings, row, 7)).to(tl.float32)

    is_token = tokens < VOCABULARY
    entries = read(at(counts, slot, tokens), is_token & (slot > 0), 0)
    for back in tl.static_range(WIDTH - 1):
        drafted = read(at(ids, row - back), back < drafts, -1)
        entries += tl.where(tokens == drafted, _ONCE, 0)
    times = entries // _ONCE
    x = read(at(logits, row, tokens), is_token).to(tl.float32)
    x += read(at(biases, slot, tokens), is_token & has_biases)
    is_seen = (times > 0) | (entries & _IN_PROMPT > 0)
    x = tl.where(is_seen, tl.where(x > 0, x / repetition, x * repetition), x)
    x = x - frequency * times - tl.where(times > 0, presence, 0.0)
    x = tl.where((entries & _IS_STOP > 0) & is_early, _LEAST, x)
    bits = read(at(masks, mask, tokens // _BITS), is_token & (mask >= 0), -1) >> (tokens % _BITS)
    write(at(scores, row, tokens), tl.where(bits & 1 > 0, x, float("-inf")), is_token)


def process_logits_triton(
    logits: Tensor,
    settings: Tensor,
    ids: Tensor | None,
    indices: Tensor,
    counts: Tensor,
    biases: Tensor,
    masks: Tensor,
    width: int,
) -> Tensor:
    rows, vocabulary = logits.shape
    scores = logits.new_empty(logits.shape, dtype=torch.float32)
    _process_logits.launch(
        (rows, ceil_div(vocabulary, _TILES.cols)), _TILES,
        logits, settings, ids, indices, counts, biases, masks, scores,
        WIDTH=width, VOCABULARY=vocabulary,
    )  # fmt: skip
    return scores


def count_tokens_reference(
    counts: Tensor, settings: Tensor, sampled: Tensor, accepted: Tensor
) -> None:
    """Count the token that was `sampled` after each row, unless the row follows a rejected draft.

    `accepted` is `DecodeState.accepted`, which is indexed by slot.
    """
    slots, drafts = settings[:, :2].long().T
    is_kept = (drafts <= accepted[slots]) & (slots > 0)
    counts.index_put_((slots, sampled), ONCE * is_kept.int(), accumulate=True)


@Kernel
def _count_tokens(
    counts: tl.tuple, settings: tl.tuple, sampled: tl.tuple, accepted: tl.tuple
) -> None:
    """Add one row's token to its request's counts. This is a plain atomic scatter-add."""
    pdl_wait()
    row = tl.program_id(0)
    slot = tl.load(at(settings, row, 0)).to(tl.int32)
    if (slot > 0) & (tl.load(at(settings, row, 1)) <= tl.load(at(accepted, slot))):
        # Two rows of one decode may have chosen the same token.
        tl.atomic_add(at(counts, slot, tl.load(at(sampled, row))), _ONCE)


def count_tokens_triton(
    counts: Tensor, settings: Tensor, sampled: Tensor, accepted: Tensor
) -> None:
    _count_tokens.launch((len(sampled),), Tiles(warps=1), counts, settings, sampled, accepted)


process_logits = reference_or_triton(process_logits_reference, process_logits_triton)
count_tokens = reference_or_triton(count_tokens_reference, count_tokens_triton)
