"""The constants of PLE's n-gram hash. A checkpoint stores them; random weights derive them."""

import itertools
import math

from qwen4exp.config import Config

_WORD = 2**64


def multipliers(config: Config, ordinal: int) -> list[int]:
    """Return a multiplier for each token of an n-gram. `ordinal` counts the PLE layers."""
    # Multipliers are odd, and small enough that no product with a token id overflows an int64.
    bound = (2**63 - 1) // config.vocab_size // 2
    seed = config.seed + 10_007 * ordinal
    return [2 * (_splitmix(seed, i + 2) % bound) + 1 for i in range(config.ngram_size)]


def head_sizes(config: Config, ordinal: int) -> list[int]:
    """Return each head's number of table rows: consecutive primes, distinct across layers."""
    candidates = itertools.count(max(2, config.ngram_vocab_size_base))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    heads = config.ngram_heads
    return list(itertools.islice(primes, ordinal * heads, (ordinal + 1) * heads))


def _splitmix(seed: int, step: int) -> int:
    z = (seed + step * 0x9E3779B97F4A7C15) % _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * factor % _WORD
    return z ^ z >> 31
