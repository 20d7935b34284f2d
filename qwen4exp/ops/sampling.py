"""Draw each row's token, by the inverse of the cumulative distribution: one random number a token.

That number is a hash of the request's seed and the row's index. So it depends neither on the batch
nor on how many drafts were accepted, which only the device knows in time.

With a small top-k nothing is sorted. One launch finds the best of each block of the vocabulary, and
a second takes the likeliest tokens one by one, from whichever block is then the best.
"""

import torch
from torch import Tensor

from qwen4exp.ops.launching import Kernel, Tiles, ceil_div, either, inline, tl
from qwen4exp.ops.tiles import LOWEST, at, from_ordered, ordered, read, span, take_turn, write
from qwen4exp.slicing import slices

_BLOCKS = Tiles(4, 512)
_DRAW = Tiles(cols=512, depth=64, warps=1)
"""Its depth is the largest top-k."""
# Of SplitMix64, as int64s.
_STRIDE, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
SEED_BITS = 53
"""What a float64 holds."""


def uniform_numbers(seeds: Tensor, indices: Tensor) -> Tensor:
    """Float64s from 0 up to 1: those outputs of SplitMix64."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & (2 ** (64 - bits) - 1)

    z = seeds.long() + (indices.long() + 1) * _STRIDE
    z = (z ^ shifted(z, 30)) * _FIRST
    z = (z ^ shifted(z, 27)) * _SECOND
    return shifted(z ^ shifted(z, 31), 11).double() / 2**53


def sample_reference(
    logits: Tensor, settings: Tensor, indices: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """[rows, vocabulary] -> int32 tokens, and their log-probabilities before any setting.

    `settings` is float64 [rows, 4]: temperature, top-k, top-p and the seed. `most` is the largest
    top-k. Ties go to the lower token. A row with a NaN gives a valid token, and NaN.
    """
    # A sort takes several times the memory of its rows.
    parts = slices(len(logits), 4 * logits.shape[1])
    drawn = [_draw(logits[rows].float(), settings[rows], indices[rows], most) for rows in parts]
    tokens, logprobs = map(torch.cat, zip(*drawn, strict=True))
    return tokens, logprobs


def _draw(logits: Tensor, settings: Tensor, indices: Tensor, most: int) -> tuple[Tensor, Tensor]:
    if most == 1:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        temperature, top_k, top_p, seeds = settings.split(1, dim=1)
        uniform = uniform_numbers(seeds, indices[:, None])
        best, order = (part[:, :most] for part in logits.sort(descending=True, stable=True))
        mass = ((best - best[:, :1]) / temperature).exp().cumsum(-1)

        def reaching(share: Tensor, last: Tensor) -> Tensor:
            """The first rank at which the mass reaches that share of the mass up to rank `last`."""
            return torch.searchsorted(mass, share * mass.gather(1, last)).minimum(last)

        tokens = order.gather(1, reaching(uniform, reaching(top_p, top_k.long() - 1)))
    return tokens[:, 0].int(), logits.log_softmax(-1).gather(1, tokens)[:, 0]


@Kernel
def _sample_blocks(
    logits: tl.tuple,
    peaks: tl.tuple,
    masses: tl.tuple,
    VOCABULARY: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    take_turn()
    row, blocks = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ids = blocks[:, None] * COLS + tl.arange(0, COLS)[None, :]
    x = read(at(logits, row, ids), ids < VOCABULARY, float("-inf")).to(tl.float32)
    peak, is_block = (
        tl.max(tl.where(ids < VOCABULARY, ordered(x), LOWEST), 1),
        blocks * COLS < VOCABULARY,
    )
    mass = tl.sum(tl.where(x == float("-inf"), 0, tl.exp(x - from_ordered(peak)[:, None])), 1)
    write(at(peaks, row, blocks), peak, is_block)
    write(at(masses, row, blocks), mass, is_block)


@inline
def _reaching(mass: tl.tensor, ranks: tl.tensor, share: tl.tensor, last: tl.tensor) -> tl.tensor:
    wanted = share * tl.sum(tl.where(ranks == last, mass, 0))
    return tl.min(tl.where((mass >= wanted) & (ranks < last), ranks, last))


@inline
def _uniform_number(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    z = seed.to(tl.uint64) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 11).to(tl.float64) * 2.0**-53


@Kernel
def _sample_draw(
    logits: tl.tuple,
    peaks: tl.tuple,
    masses: tl.tuple,
    settings: tl.tuple,
    indices: tl.tuple,
    tokens: tl.tuple,
    logprobs: tl.tuple,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    take_turn()
    row, blocks, ranks = tl.program_id(0), span(BLOCKS), tl.arange(0, DEPTH)
    temperature, top_k = tl.load(at(settings, row, 0)), tl.load(at(settings, row, 1)).to(tl.int32)
    top_p = tl.load(at(settings, row, 2))
    uniform = _uniform_number(tl.load(at(settings, row, 3)), tl.load(at(indices, row)))
    bests = read(at(peaks, row, blocks), blocks < BLOCKS, LOWEST)
    peak = from_ordered(tl.max(bests))
    shares = read(at(masses, row, blocks), blocks < BLOCKS) * tl.exp(from_ordered(bests) - peak)
    whole = tl.sum(tl.where(blocks < BLOCKS, shares, 0))

    picks, values = tl.zeros_like(ranks), tl.full((DEPTH,), float("-inf"), tl.float32)
    last_key, last_pick = top_k * 0 + LOWEST, top_k * 0
    for rank in range(top_k):
        key = tl.max(bests)
        block = tl.min(tl.where(bests == key, blocks, BLOCKS))
        ids = block * COLS + tl.arange(0, COLS)
        x = read(at(logits, row, ids), ids < VOCABULARY).to(tl.float32)
        keys = tl.where(ids < VOCABULARY, ordered(x), LOWEST)
        pick = tl.min(
            tl.where((keys == key) & ((key != last_key) | (ids > last_pick)), ids, VOCABULARY)
        )
        is_left = (keys < key) | ((keys == key) & (ids > pick))
        bests = tl.where(blocks == block, tl.max(tl.where(is_left, keys, LOWEST)), bests)
        picks = tl.where(ranks == rank, pick, picks)
        values = tl.where(ranks == rank, from_ordered(key), values)
        last_key, last_pick = key, pick

    mass = tl.cumsum(tl.exp((values - peak).to(tl.float64) / temperature))
    is_drawn = ranks == _reaching(mass, ranks, uniform, _reaching(mass, ranks, top_p, top_k - 1))
    tl.store(at(tokens, row), tl.sum(tl.where(is_drawn, picks, 0)))
    tl.store(at(logprobs, row), tl.sum(tl.where(is_drawn, values, 0)) - peak - tl.log(whole))


def sample_triton(
    logits: Tensor, settings: Tensor, indices: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    if most > _DRAW.depth:
        return sample_reference(logits, settings, indices, most)
    rows, vocabulary = logits.shape
    blocks = ceil_div(vocabulary, _BLOCKS.cols)
    peaks, tokens = (logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, blocks), rows))
    masses, logprobs = (torch.empty_like(x, dtype=torch.float32) for x in (peaks, tokens))
    _sample_blocks(
        (rows, ceil_div(blocks, _BLOCKS.rows)), _BLOCKS, logits, peaks, masses, vocabulary
    )
    tensors = logits, peaks, masses, settings, indices, tokens, logprobs
    _sample_draw((rows,), _DRAW, *tensors, vocabulary, blocks)
    return tokens, logprobs


sample = either(sample_reference, sample_triton)
