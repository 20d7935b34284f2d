"""Sample each row's token by inverse transform sampling, with one random number a token.

That number is a hash of the request's seed and the token's index. So it depends neither on the
batch nor on how many drafts were accepted, which only the device knows in time.

With a small top-k, nothing is sorted. One launch finds the maximum of each block of the vocabulary.
A second takes the likeliest tokens one by one, each from the block that is then best.
"""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import Kernel, Tiles, ceil_div, device_function, tl
from graphsplit_passes.kernels.tiles import (
    LOWEST_KEY,
    at,
    from_sort_key,
    pdl_wait,
    read,
    span,
    to_sort_key,
    write,
)
from qwen4exp.memory import slices
from qwen4exp.ops.bodies import reference_or_triton

_BLOCKS = Tiles(4, 512)
_DRAW = Tiles(cols=512, depth=64, warps=1)
"""The tiles of the draw, whose `depth` is the largest top-k that it handles."""
# These are SplitMix64's constants, as int64s.
_STRIDE, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
SEED_BITS = 53
"""The number of bits that a float64 holds exactly."""


def uniform_numbers(seeds: Tensor, indices: Tensor) -> Tensor:
    """Return SplitMix64's outputs at these indices, as float64s from 0 up to 1."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & (2 ** (64 - bits) - 1)

    z = seeds.long() + (indices.long() + 1) * _STRIDE
    z = (z ^ shifted(z, 30)) * _FIRST
    z = (z ^ shifted(z, 27)) * _SECOND
    return shifted(z ^ shifted(z, 31), 11).double() / 2**53


def sample_reference(
    logits: Tensor, scores: Tensor | None, settings: Tensor, indices: Tensor, max_top_k: int
) -> tuple[Tensor, Tensor]:
    """Return int32 tokens, and their log-probabilities under the raw [rows, vocabulary] logits.

    Tokens are drawn from the `scores`, if there are any. `settings` is float64 [rows, 5]:
    temperature, min-p, top-k and top-p, which apply in that order, and the seed. `max_top_k` is the
    largest top-k. Ties go to the lower token. A row with a NaN, or with no score above minus
    infinity, gives a valid token and a log-probability that is not finite.
    """
    scores, drawn = logits if scores is None else scores, []
    # A sort takes several times the memory of its rows.
    for rows in slices(len(logits), 4 * logits.shape[1]):
        tokens = _draw(scores[rows].float(), settings[rows], indices[rows], max_top_k)
        logprobs = logits[rows].float().log_softmax(-1).gather(1, tokens)
        if scores is not logits:
            logprobs = logprobs.where(scores[rows].gather(1, tokens) > -torch.inf, torch.nan)
        drawn.append((tokens[:, 0].int(), logprobs[:, 0]))
    tokens, logprobs = map(torch.cat, zip(*drawn, strict=True))
    return tokens, logprobs


def _draw(scores: Tensor, settings: Tensor, indices: Tensor, max_top_k: int) -> Tensor:
    if max_top_k == 1:
        return scores.argmax(-1, keepdim=True)
    temperature, min_p, top_k, top_p, seeds = settings.split(1, dim=1)
    uniform = uniform_numbers(seeds, indices[:, None])
    best, order = (part[:, :max_top_k] for part in scores.sort(descending=True, stable=True))
    # These rise, and are 0 for the best token.
    gaps = (best[:, :1] - best) / temperature
    kept = torch.searchsorted(gaps, -min_p.log(), right=True).minimum(top_k.long())
    mass = gaps.neg_().exp_().cumsum(-1)

    def inverse_cdf(share: Tensor, last: Tensor) -> Tensor:
        """Return the first rank at which the mass reaches `share` of the mass up to `last`."""
        return torch.searchsorted(mass, share * mass.gather(1, last)).minimum(last)

    return order.gather(1, inverse_cdf(uniform, inverse_cdf(top_p, (kept - 1).clamp(min=0))))


@Kernel
def _sample_blocks(
    logits: tl.tuple,
    scores: tl.tuple,
    block_max: tl.tuple,
    block_lse: tl.tuple,
    VOCABULARY: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Compute each vocabulary block's maximum and log-sum-exp: the first of two reduction stages.

    Partial softmax normalizers combine as in Milakov and Gimelshein, "Online normalizer calculation
    for softmax" (2018, arXiv:1805.02867).
    """
    pdl_wait()
    row, blocks = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ids = blocks[:, None] * COLS + tl.arange(0, COLS)[None, :]
    x = read(at(logits, row, ids), ids < VOCABULARY, float("-inf")).to(tl.float32)
    peak, is_block = (
        tl.max(tl.where(ids < VOCABULARY, to_sort_key(x), LOWEST_KEY), 1),
        blocks * COLS < VOCABULARY,
    )
    mass = tl.sum(tl.where(x == float("-inf"), 0, tl.exp(x - from_sort_key(peak)[:, None])), 1)
    write(at(block_lse, row, blocks), from_sort_key(peak) + tl.log(mass), is_block)
    if scores is not None:
        x = read(at(scores, row, ids), ids < VOCABULARY)
        peak = tl.max(tl.where(ids < VOCABULARY, to_sort_key(x), LOWEST_KEY), 1)
    write(at(block_max, row, blocks), peak, is_block)


@device_function
def _inverse_cdf(mass: tl.tensor, ranks: tl.tensor, share: tl.tensor, last: tl.tensor) -> tl.tensor:
    wanted = share * tl.sum(tl.where(ranks == last, mass, 0))
    return tl.min(tl.where((mass >= wanted) & (ranks < last), ranks, last))


@device_function
def _uniform_number(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    z = seed.to(tl.uint64) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 11).to(tl.float64) * 2.0**-53


@Kernel
def _sample_draw(
    logits: tl.tuple,
    scores: tl.tuple,
    block_max: tl.tuple,
    block_lse: tl.tuple,
    settings: tl.tuple,
    indices: tl.tuple,
    tokens: tl.tuple,
    logprobs: tl.tuple,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Take the top-k by repeated argmax over the blocks, apply min-p and top-p, and draw a token.

    The draw inverts the cumulative distribution, with a counter-based random number.

    Top-p: Holtzman et al., "The Curious Case of Neural Text Degeneration" (2019, arXiv:1904.09751).
    SplitMix64: Steele, Lea and Flood, "Fast Splittable Pseudorandom Number Generators" (OOPSLA
    2014).
    """
    pdl_wait()
    row, blocks, ranks = tl.program_id(0), span(BLOCKS), tl.arange(0, DEPTH)
    temperature, min_p = tl.load(at(settings, row, 0)), tl.load(at(settings, row, 1))
    top_k, top_p = tl.load(at(settings, row, 2)).to(tl.int32), tl.load(at(settings, row, 3))
    uniform = _uniform_number(tl.load(at(settings, row, 4)), tl.load(at(indices, row)))
    bests = read(at(block_max, row, blocks), blocks < BLOCKS, LOWEST_KEY)
    peak = from_sort_key(tl.max(bests))
    lse = read(at(block_lse, row, blocks), blocks < BLOCKS, float("-inf"))
    largest = tl.max(lse)
    log_rest = tl.log(tl.sum(tl.exp(lse - largest)))

    picks, values = tl.zeros_like(ranks), tl.full((DEPTH,), float("-inf"), tl.float32)
    last_key, last_pick = top_k * 0 + LOWEST_KEY, top_k * 0
    for rank in range(top_k):
        key = tl.max(bests)
        block = tl.min(tl.where(bests == key, blocks, BLOCKS))
        ids = block * COLS + tl.arange(0, COLS)
        x = read(at(scores, row, ids), ids < VOCABULARY).to(tl.float32)
        keys = tl.where(ids < VOCABULARY, to_sort_key(x), LOWEST_KEY)
        pick = tl.min(
            tl.where((keys == key) & ((key != last_key) | (ids > last_pick)), ids, VOCABULARY)
        )
        is_left = (keys < key) | ((keys == key) & (ids > pick))
        bests = tl.where(blocks == block, tl.max(tl.where(is_left, keys, LOWEST_KEY)), bests)
        picks = tl.where(ranks == rank, pick, picks)
        values = tl.where(ranks == rank, from_sort_key(key), values)
        last_key, last_pick = key, pick

    weights = tl.exp((values - peak).to(tl.float64) / temperature)
    last = tl.max(tl.where((weights >= min_p) & (ranks < top_k), ranks, 0))
    mass = tl.cumsum(weights)
    is_drawn = ranks == _inverse_cdf(mass, ranks, uniform, _inverse_cdf(mass, ranks, top_p, last))
    token = tl.sum(tl.where(is_drawn, picks, 0))
    logprob = tl.load(at(logits, row, token)).to(tl.float32) - largest - log_rest
    tl.store(at(tokens, row), token)
    tl.store(at(logprobs, row), tl.where(peak == float("-inf"), peak, logprob))


def sample_triton(
    logits: Tensor, scores: Tensor | None, settings: Tensor, indices: Tensor, max_top_k: int
) -> tuple[Tensor, Tensor]:
    if max_top_k > _DRAW.depth:
        return sample_reference(logits, scores, settings, indices, max_top_k)
    rows, vocabulary = logits.shape
    blocks = ceil_div(vocabulary, _BLOCKS.cols)
    block_max, tokens = (
        logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, blocks), rows)
    )
    block_lse, logprobs = (torch.empty_like(x, dtype=torch.float32) for x in (block_max, tokens))
    grid = rows, ceil_div(blocks, _BLOCKS.rows)
    _sample_blocks.launch(
        grid, _BLOCKS, logits, scores, block_max, block_lse, VOCABULARY=vocabulary
    )
    scores = logits if scores is None else scores
    _sample_draw.launch(
        (rows,), _DRAW, logits, scores, block_max, block_lse, settings, indices, tokens, logprobs,
        VOCABULARY=vocabulary, BLOCKS=blocks,
    )  # fmt: skip
    return tokens, logprobs


sample = reference_or_triton(sample_reference, sample_triton)
