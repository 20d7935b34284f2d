"""Requests: their sampling parameters, and their progress."""

import functools
import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwen4exp.config import Config
from qwen4exp.engine.prefix_keys import PrefixKeys
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.errors import Qwen4ExpError, integer, number
from qwen4exp.ops.sampling import SEED_BITS

_numbers = itertools.count()


# The least and the most of each setting that is a number.
RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
MOST_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 0
    """The most new tokens. With 0, only the prompt is computed."""
    min_tokens: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    has_grammar: bool = False
    """Whether the request has a `matcher` on rank 0."""
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    logprobs: int = 0
    prompt_logprobs: int | None = None
    """If set, the prompt's tokens are scored, each with this many of the likeliest tokens."""

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "logprobs"):
            integer(name, getattr(self, name), least=0)
        if integer("min_tokens", self.min_tokens, least=0) > self.max_tokens:
            raise Qwen4ExpError(
                f"min_tokens is {self.min_tokens!r:.20}, but max_tokens is only "
                f"{self.max_tokens!r:.20}. Lower the one or raise the other."
            )
        for name, bounds in RANGES.items():
            number(name, getattr(self, name), *bounds)
        if self.seed is not None:
            integer("seed", self.seed, least=0)

    @functools.cached_property
    def has_penalties(self) -> bool:
        """Whether the request's slot must keep token counts or biases."""
        counted = self.presence_penalty, self.frequency_penalty, self.repetition_penalty != 1
        return any((*counted, self.min_tokens, self.logit_bias))


def checked_biases(given: Any, config: Config) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise Qwen4ExpError(f"logit_bias must map token ids to numbers, but it is {given!r:.80}.")
    ids = checked_ids("logit_bias", [*given], config)
    biases = (number("each logit_bias", x, -MOST_BIAS, MOST_BIAS) for x in given.values())
    return dict(zip(ids, biases, strict=True))


class TokenLogprob(NamedTuple):
    """A token and its log-probabilities, which are the model's own, before any setting."""

    token: int
    logprob: float
    top_logprobs: dict[int, float]
    rank: int = 0
    """The token's rank, from 1 for the likeliest. It is set only for prompt tokens."""


@dataclass(eq=False)
class EngineRequest:
    prompt: Prompt
    sampling: SamplingParams
    limit: int
    """The most tokens that the request may reach, including its prompt."""
    logits: list[Tensor] | None = None
    """If this is a list, it collects the logits of every row that is computed."""
    matcher: Any = None
    """llguidance's `LLMatcher`, which has consumed the new tokens that the host has read."""

    number: int = field(default_factory=_numbers.__next__)
    """The id by which other ranks know the request."""
    prefix_keys: PrefixKeys | None = None
    """The keys of its prefixes. Without them, the request neither reads nor fills the cache."""
    cached_tokens: int | None = None
    """How many of the prompt's tokens came from the prefix cache, once the request has started."""
    arrival: int = 0
    """Its place in the order of arrival, which is also its priority."""
    computed: int = 0
    """How many of its first `prefill_end` tokens are cached or have been given to the device."""
    steps_in_flight: int = 0
    """How many steps the host has yet to read. Each adds at least one token."""
    slot: int = 0
    """Its state slot, or 0 unless it is running."""
    pages: list[int] = field(default_factory=list)
    mapped_pages: int = 0
    """How many of those the device's page table has."""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    scored: list[TokenLogprob] = field(default_factory=list)
    """With `prompt_logprobs`, this holds the prompt's tokens after the first.

    The completions of one prompt share the list, so only the first must compute those tokens.
    """
    finish_reason: str | None = None
    """It is "stop", "length", "cancelled", or "failed" with a `fault`."""

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.prefill_end = len(self.tokens)
        """The prompt's length, or after a preemption, that of all tokens up to it."""
        seed = self.sampling.seed
        if seed is None and self.sampling.temperature:
            seed = int(torch.randint(2**62, ()))
        self.seed = random.Random(int(seed or 0)).getrandbits(SEED_BITS)
        positions = self.prompt.positions
        self.given_positions = [] if positions is None else positions.T.flatten().tolist()
        """If the prompt has its own positions, this has the three of each of `tokens`."""
        self.shift = 0 if positions is None else int(positions.max()) + 1 - len(self.tokens)
        """A new token's position, minus its index."""

    def append(self, entry: TokenLogprob) -> None:
        if self.given_positions:
            self.given_positions += [len(self.tokens) + self.shift] * 3
        self.tokens.append(entry.token)
        self.logprobs.append(entry.logprob)
        self.top_logprobs.append(entry.top_logprobs)
        if self.matcher is not None:
            self.matcher.consume_token(entry.token)

    def settings_for(self, vocabulary: int) -> tuple[float, float, int, float, int]:
        """Return a row of the settings that `ops.sampling.sample` takes."""
        s = self.sampling
        if not s.temperature:
            return 1, 0, 1, 1, 0
        return s.temperature, s.min_p, min(s.top_k or vocabulary, vocabulary), s.top_p, self.seed

    @property
    def has_started(self) -> bool:
        """Whether it has ever run. If it is waiting, it was preempted."""
        return self.cached_tokens is not None

    @property
    def is_prefilled(self) -> bool:
        return self.computed == self.prefill_end

    @property
    def is_fully_scheduled(self) -> bool:
        return self.is_prefilled and len(self.tokens) + self.steps_in_flight >= self.limit

    @property
    def lacks_scores(self) -> bool:
        is_asked = self.sampling.prompt_logprobs is not None
        return is_asked and len(self.scored) < len(self.prompt.token_ids) - 1

    @property
    def skippable_tokens(self) -> int:
        """How many tokens may come from the cache: those before the first that needs logits."""
        if self.logits is not None:
            return 0
        return len(self.scored) if self.lacks_scores else len(self.tokens) - 1

    @property
    def fault(self) -> str | None:
        """The error message, if the request has failed."""
        if self.finish_reason != "failed":
            return None
        if self.matcher is not None and self.matcher.is_error():
            cause = self.matcher.get_error().partition("\n")[0]
            return f"the grammar cannot go on: {cause:.300}. Simplify the schema."
        return (
            f"the logits are not finite after {len(self.tokens):,} tokens. Check the weights for "
            "NaN. If the dtype is float16, it may have overflowed: use bfloat16."
        )

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt.token_ids) :]
