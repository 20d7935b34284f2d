"""Sample each row's token by the Gumbel-max trick: add noise to the scores, and take the best.

The noise is a hash of the request's seed, the token's index and the candidate. So it depends
neither on the batch nor on how many drafts were accepted, which only the device knows in time.

The kernels sort nothing. One launch reduces each block of the vocabulary. For rows with a small
top-k, a second takes the likeliest tokens one by one, each from the block that is then best. For
the other rows, a third takes the noisy winner, and checks in one pass that top-p and top-k keep it.
All three always run, so one graph serves any settings.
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
_LISTED = Tiles(cols=_BLOCKS.cols, depth=64, warps=1)
"""The tiles for a small top-k, whose `depth` is the largest that they handle."""
_CHECKED = Tiles(cols=_BLOCKS.cols, depth=4096, warps=16, unroll=8)
# These are SplitMix64's constants, as int64s.
_STRIDE, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
SEED_BITS = 53
"""The number of bits that a float64 holds exactly."""
_LARGEST_UNIFORM, _HOTTEST = 1 - 2**-24, 1e30


def splitmix(seeds: Tensor, indices: Tensor) -> Tensor:
    """Return SplitMix64's outputs at these indices, as int64s."""
    z = seeds.long() + (indices.long() + 1) * _STRIDE
    z = (z ^ _shifted(z, 30)) * _FIRST
    z = (z ^ _shifted(z, 27)) * _SECOND
    return z ^ _shifted(z, 31)


def _shifted(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & (2 ** (64 - bits) - 1)


def sample_reference(
    logits: Tensor, scores: Tensor | None, settings: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return int32 tokens, and their log-probabilities under the raw [rows, vocabulary] logits.

    Tokens are drawn from the `scores`, if there are any. `settings` is float64 [rows, 5]:
    temperature, min-p, top-k and top-p, which apply in that order, and the seed. Ties go to the
    lower token. A row with a NaN, or with no score above minus infinity, gives a valid token and a
    log-probability that is not finite.
    """
    scores, drawn = logits if scores is None else scores, []
    # A sort takes several times the memory of its rows.
    for rows in slices(len(logits), 4 * logits.shape[1]):
        tokens = _draw(scores[rows].float(), settings[rows], indices[rows])
        logprobs = logits[rows].float().log_softmax(-1).gather(1, tokens)
        if scores is not logits:
            logprobs = logprobs.where(scores[rows].gather(1, tokens) > -torch.inf, torch.nan)
        drawn.append((tokens[:, 0].int(), logprobs[:, 0]))
    tokens, logprobs = map(torch.cat, zip(*drawn, strict=True))
    return tokens, logprobs


def _draw(scores: Tensor, settings: Tensor, indices: Tensor) -> Tensor:
    temperature, min_p, top_k, top_p, seeds = settings.split(1, dim=1)
    best, order = scores.sort(descending=True, stable=True)
    ranks = torch.arange(scores.shape[1], device=scores.device)
    weights = ((best - best[:, :1]) / temperature).exp()
    is_kept = (weights >= min_p) & (ranks < top_k)
    mass = (weights * is_kept).cumsum(-1)
    is_kept &= mass - weights < top_p * mass[:, -1:]

    bits = _shifted(splitmix(splitmix(seeds, indices[:, None]), order), 32)
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=_LARGEST_UNIFORM)
    noisy = best - temperature.clamp(max=_HOTTEST).float() * (-(-uniform).log1p()).log()
    return order.gather(1, noisy.where(is_kept | (ranks == 0), -torch.inf).argmax(-1, keepdim=True))


_UNIFORM_BOUND, _TEMPERATURE_BOUND = map(tl.constexpr, (_LARGEST_UNIFORM, _HOTTEST))


@device_function
def _splitmix(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    z = seed.to(tl.uint64) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@device_function
def _settings_of(settings: tl.tuple, indices: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Return a row's temperature, min-p, top-k and top-p, and the seed of its noise."""
    seed = _splitmix(tl.load(at(settings, row, 4)), tl.load(at(indices, row)))
    temperature, min_p = tl.load(at(settings, row, 0)), tl.load(at(settings, row, 1))
    top_k, top_p = tl.load(at(settings, row, 2)).to(tl.int32), tl.load(at(settings, row, 3))
    return temperature, min_p, top_k, top_p, seed


@device_function
def _noisy(x: tl.tensor, ids: tl.tensor, temperature: tl.tensor, seed: tl.tensor) -> tl.tensor:
    bits = (_splitmix(seed, ids) >> 32).to(tl.uint32)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _UNIFORM_BOUND)
    # The winners have the smallest numbers, whose digits `1 - u` would lose.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    exponential = tl.where(u < 1 / 32, series, -tl.log(1 - u))
    return x - tl.minimum(temperature, _TEMPERATURE_BOUND).to(tl.float32) * tl.log(exponential)


@Kernel
def _sample_blocks(
    logits: tl.tuple,
    scores: tl.tuple,
    settings: tl.tuple,
    indices: tl.tuple,
    block_max: tl.tuple,
    block_lse: tl.tuple,
    block_noisy: tl.tuple,
    VOCABULARY: tl.constexpr,
    LISTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Compute each vocabulary block's maxima and log-sum-exp: the first of two reduction stages.

    Partial softmax normalizers combine as in Milakov and Gimelshein, "Online normalizer calculation
    for softmax" (2018, arXiv:1805.02867).
    """
    pdl_wait()
    row, blocks = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ids, is_block = blocks[:, None] * COLS + tl.arange(0, COLS)[None, :], blocks * COLS < VOCABULARY
    x = read(at(logits, row, ids), ids < VOCABULARY, float("-inf")).to(tl.float32)
    top_k = tl.load(at(settings, row, 2))
    peak = tl.max(tl.where(ids < VOCABULARY, to_sort_key(x), LOWEST_KEY), 1)
    mass = tl.sum(tl.where(x == float("-inf"), 0, tl.exp(x - from_sort_key(peak)[:, None])), 1)
    write(at(block_lse, row, blocks), from_sort_key(peak) + tl.log(mass), is_block)
    if scores is not None:
        x = read(at(scores, row, ids), ids < VOCABULARY, float("-inf"))
        peak = tl.max(tl.where(ids < VOCABULARY, to_sort_key(x), LOWEST_KEY), 1)
    write(at(block_max, row, blocks), peak, is_block)
    if top_k > LISTED:
        temperature, _, _, _, seed = _settings_of(settings, indices, row)
        write(at(block_noisy, row, blocks), tl.max(_noisy(x, ids, temperature, seed), 1), is_block)


@device_function
def _store_token(
    token: tl.tensor,
    peak: tl.tensor,
    logits: tl.tuple,
    block_lse: tl.tuple,
    tokens: tl.tuple,
    logprobs: tl.tuple,
    row: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    lse = read(at(block_lse, row, span(BLOCKS)), span(BLOCKS) < BLOCKS, float("-inf"))
    logit, largest = tl.load(at(logits, row, token)).to(tl.float32), tl.max(lse)
    logprob = logit - largest - tl.log(tl.sum(tl.exp(lse - largest)))
    tl.store(at(tokens, row), token)
    tl.store(at(logprobs, row), tl.where(peak == float("-inf"), peak, logprob))


@Kernel
def _sample_listed(
    logits: tl.tuple,
    scores: tl.tuple,
    settings: tl.tuple,
    indices: tl.tuple,
    block_max: tl.tuple,
    block_lse: tl.tuple,
    tokens: tl.tuple,
    logprobs: tl.tuple,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """List the top-k by repeated argmax over the blocks, apply min-p and top-p, and draw a token.

    Top-p: Holtzman et al., "The Curious Case of Neural Text Degeneration" (2019, arXiv:1904.09751).
    Gumbel-max: Maddison, Tarlow and Minka, "A* Sampling" (2014, arXiv:1411.0030). SplitMix64:
    Steele, Lea and Flood, "Fast Splittable Pseudorandom Number Generators" (OOPSLA 2014).
    """
    pdl_wait()
    row, blocks, ranks = tl.program_id(0), span(BLOCKS), tl.arange(0, DEPTH)
    temperature, min_p, top_k, top_p, seed = _settings_of(settings, indices, row)
    bests = read(at(block_max, row, blocks), blocks < BLOCKS, LOWEST_KEY)
    if top_k > DEPTH:
        return
    peak = from_sort_key(tl.max(bests))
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
    is_kept = (weights >= min_p) & (ranks < top_k)
    weights = tl.where(is_kept, weights, 0)
    is_kept &= tl.cumsum(weights) - weights < top_p * tl.sum(weights)
    noisy = tl.where(is_kept, _noisy(values, picks, temperature, seed), float("-inf"))
    token = tl.sum(tl.where(ranks == tl.argmax(noisy, 0), picks, 0))
    _store_token(token, peak, logits, block_lse, tokens, logprobs, row, BLOCKS)


@device_function
def _precedes(x: tl.tensor, ids: tl.tensor, score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whether these tokens come before another, in the order in which top-k and top-p keep them."""
    return (x > score) | ((x == score) & (ids < token))


@device_function
def _mass_before(
    scores: tl.tuple,
    score: tl.tensor,
    token: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
    VOCABULARY: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weight and the number of the tokens that precede one, in a pass over the row."""
    mass, count = tl.zeros((DEPTH,), tl.float32), tl.zeros((DEPTH,), tl.int32)
    for start in tl.range(0, VOCABULARY, DEPTH, loop_unroll_factor=UNROLL):
        ids = start + tl.arange(0, DEPTH)
        x = read(at(scores, ids), ids < VOCABULARY, float("-inf")).to(tl.float32)
        is_before = _precedes(x, ids, score, token)
        mass += tl.where(is_before, tl.exp2((x - peak) * rate), 0)
        count += is_before.to(tl.int32)
    return tl.sum(mass), tl.sum(count)


@device_function
def _kept_mass(
    scores: tl.tuple,
    floor: tl.tensor,
    top_k: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
    VOCABULARY: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Return the weight of the `top_k` best tokens, of those whose scores reach `floor`."""
    mass, count = _mass_before(scores, floor, VOCABULARY, peak, rate, VOCABULARY, DEPTH, UNROLL)
    if count > top_k:
        # A bisection on the scores' bits finds that of the last token. Too many reach `low`.
        low, high = to_sort_key(floor).to(tl.int64), to_sort_key(peak).to(tl.int64) + 1
        mass, count = mass * 0, count * 0
        while (high - low > 1) & (count < top_k):
            middle = (low + high) >> 1
            bound = from_sort_key(middle.to(tl.int32))
            weight, found = _mass_before(
                scores, bound, VOCABULARY, peak, rate, VOCABULARY, DEPTH, UNROLL
            )
            if found > top_k:
                low = middle
            else:
                high, mass, count = middle, weight, found
        mass += (top_k - count) * tl.exp2((from_sort_key(low.to(tl.int32)) - peak) * rate)
    return mass


@Kernel
def _sample_checked(
    logits: tl.tuple,
    scores: tl.tuple,
    settings: tl.tuple,
    indices: tl.tuple,
    block_max: tl.tuple,
    block_lse: tl.tuple,
    block_noisy: tl.tuple,
    tokens: tl.tuple,
    logprobs: tl.tuple,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    LISTED: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Draw a token for a large top-k or none, by rejection, without finding where top-p ends.

    A winner that is not kept rules out all tokens after it too, and the best of those before it is
    next. So on average a round halves what is left. Sorting-free sampling by rejection:
    "Sorting-Free GPU Kernels for LLM Sampling" (2025, FlashInfer blog).
    """
    pdl_wait()
    row, blocks = tl.program_id(0), span(BLOCKS)
    if tl.load(at(settings, row, 2)) <= LISTED:
        return
    temperature, min_p, top_k, top_p, seed = _settings_of(settings, indices, row)
    peak = from_sort_key(tl.max(read(at(block_max, row, blocks), blocks < BLOCKS, LOWEST_KEY)))
    winners = read(at(block_noisy, row, blocks), blocks < BLOCKS, float("-inf"))
    own = at(scores, row), scores[2]
    rate = tl.minimum(tl.maximum(1.4426950408889634 / temperature, 1e-30), 3e38).to(tl.float32)
    # Only tokens that precede this score and token can still be drawn.
    score = tl.maximum(peak + temperature * tl.log(min_p), -3.4028234663852886e38).to(tl.float32)
    token, budget = row * 0 + VOCABULARY, peak * 0 + float("inf")
    is_open = peak - peak == 0  # A row with a NaN or an infinity has no token to find.
    if is_open & (top_p < 1):
        mass = _kept_mass(own, score, top_k, peak, rate, VOCABULARY, DEPTH, UNROLL)
        budget = (top_p * mass).to(tl.float32)
    while is_open:
        block = tl.argmax(winners, 0)
        ids = block * COLS + tl.arange(0, COLS)
        x = read(at(own, ids), ids < VOCABULARY, float("-inf")).to(tl.float32)
        noisy = _noisy(x, ids, temperature, seed)
        best, place = tl.max(
            tl.where(_precedes(x, ids, score, token), noisy, float("-inf")), 0, return_indices=True
        )
        winners = tl.where(blocks == block, best, winners)
        if tl.argmax(winners, 0) == block:
            token = block * COLS + place
            score, is_open = (
                tl.load(at(own, token)).to(tl.float32),
                (top_p < 1) | (top_k < VOCABULARY),
            )
            if is_open:
                mass, count = _mass_before(own, score, token, peak, rate, VOCABULARY, DEPTH, UNROLL)
                is_open = (count > 0) & ((count >= top_k) | (mass >= budget))
    _store_token(token % VOCABULARY, peak, logits, block_lse, tokens, logprobs, row, BLOCKS)


def sample_triton(
    logits: Tensor, scores: Tensor | None, settings: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    blocks, listed = ceil_div(vocabulary, _BLOCKS.cols), _LISTED.depth
    block_max, tokens = (
        logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, blocks), rows)
    )
    block_lse, block_noisy, logprobs = (
        torch.empty_like(x, dtype=torch.float32) for x in (block_max, block_max, tokens)
    )
    given = settings, indices, block_max, block_lse
    _sample_blocks.launch(
        (rows, ceil_div(blocks, _BLOCKS.rows)), _BLOCKS, logits, scores, *given, block_noisy,
        VOCABULARY=vocabulary, LISTED=listed,
    )  # fmt: skip
    scores = logits if scores is None else scores
    _sample_listed.launch(
        (rows,), _LISTED, logits, scores, *given, tokens, logprobs,
        VOCABULARY=vocabulary, BLOCKS=blocks,
    )  # fmt: skip
    _sample_checked.launch(
        (rows,), _CHECKED, logits, scores, *given, block_noisy, tokens, logprobs,
        VOCABULARY=vocabulary, BLOCKS=blocks, LISTED=listed,
    )  # fmt: skip
    return tokens, logprobs


sample = reference_or_triton(sample_reference, sample_triton)
