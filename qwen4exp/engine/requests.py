"""What is asked of the engine, and how far each request has come."""

import itertools
import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qwen4exp.engine.prompts import Prompt
from qwen4exp.errors import integer, number
from qwen4exp.ops.sampling import SEED_BITS

_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int = 0
    """With 0, the prompt alone is computed."""
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    logprobs: int = 0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "logprobs"):
            integer(name, getattr(self, name), least=0)
        number("temperature", self.temperature)
        number("top_p", self.top_p, most=1)
        if self.seed is not None:
            integer("seed", self.seed, least=0)


@dataclass(eq=False)
class Request:
    prompt: Prompt
    sampling: Sampling
    limit: int
    """The most tokens that it may come to, with its prompt."""
    logits: list[Tensor] | None = None
    """If a list, it is given the logits of every row that is computed."""

    number: int = field(default_factory=_numbers.__next__)
    """By which other ranks know it."""
    computed: int = 0
    """How many of the prompt's tokens the device has been given."""
    awaited: int = 0
    """How many steps the host has yet to read. Each adds at least one token."""
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        seed = self.sampling.seed
        if seed is None and self.sampling.temperature:
            seed = int(torch.randint(2**62, ()))
        self.seed = random.Random(int(seed or 0)).getrandbits(SEED_BITS)
        positions = self.prompt.positions
        self.given_positions = [] if positions is None else positions.T.flatten().tolist()
        self.shift = 0 if positions is None else int(positions.max()) + 1 - len(self.tokens)
        """A new token's position, less its index."""

    @property
    def needs_no_step(self) -> bool:
        return len(self.tokens) + self.awaited >= self.limit

    @property
    def fault(self) -> str | None:
        """Why its tokens are no answer."""
        if self.finish_reason != "not finite":
            return None
        return (
            f"the logits are not finite after {len(self.tokens):,} tokens. Check the weights for "
            "NaN. If the dtype is float16, it may have overflowed: use bfloat16."
        )

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt.token_ids) :]
