"""What is asked of the engine, and how far each request has come."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qwen4exp.engine.prompts import Prompt
from qwen4exp.errors import integer, number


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

    computed: int = 0
    chosen: int = 0
    """How many new tokens the device has been asked for. The last may not be in `tokens` yet."""
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        # Its own stream of numbers, so that its draws do not depend on its neighbours.
        seed = self.sampling.seed
        if seed is None and self.sampling.temperature:
            seed = int(torch.randint(2**62, ()))
        self.random = random.Random(int(seed or 0))
        positions = self.prompt.positions
        self._given_positions = [] if positions is None else positions.T.tolist()
        self._shift = 0 if positions is None else int(positions.max()) + 1 - len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + self.chosen

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt.token_ids) :]

    def position(self, index: int) -> list[int]:
        is_given = index < len(self._given_positions)
        return self._given_positions[index] if is_given else [index + self._shift] * 3
