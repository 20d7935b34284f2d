"""What is asked of the engine, checked on the way in, and how far each request has come."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qwen4exp.config import Config
from qwen4exp.errors import Qwen4ExpError, integer, is_integer, number


@dataclass(frozen=True)
class Prompt:
    """Token ids with more to them, such as the output of a vision encoder."""

    token_ids: Sequence[int]
    embeddings: Tensor | None = None
    """[tokens, hidden], in place of those of the ids. PLE still hashes the ids."""
    positions: Tensor | None = None
    """[3, tokens]: time, height and width. New tokens follow the largest, on all three axes."""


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
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt.token_ids) :]

    def position(self, index: int) -> list[int]:
        is_given = index < len(self._given_positions)
        return self._given_positions[index] if is_given else [index + self._shift] * 3


def checked_ids(name: str, given: Any, config: Config) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple | range):
        raise Qwen4ExpError(f"{name} must be a list of integers, not {given!r:.80}.")
    for index, token in enumerate(ids):
        if not is_integer(token) or not 0 <= token < config.vocab_size:
            raise Qwen4ExpError(
                f"in {name}, token {index} is {token!r:.80}, outside the vocabulary. "
                f"Ids are integers from 0 to {config.vocab_size - 1}."
            )
    return [int(token) for token in ids]


def checked_prompt(prompt: Prompt, config: Config, longest: int) -> Prompt:
    ids = checked_ids("the prompt", prompt.token_ids, config)
    if not ids:
        raise Qwen4ExpError("the prompt is empty. Give it at least one token.")
    if len(ids) > longest:
        raise Qwen4ExpError(
            f"the prompt is too long: it has {len(ids):,} tokens, and there is room for "
            f"{longest:,}. Shorten it, or raise max_model_len."
        )
    embeddings, positions = prompt.embeddings, prompt.positions
    if embeddings is not None:
        _check_tensor("embeddings", embeddings, [len(ids), config.hidden_size], is_float=True)
        if not embeddings.isfinite().all():
            raise Qwen4ExpError("embeddings must be finite, but hold NaN or infinity.")
    if positions is not None:
        _check_tensor("positions", positions, [3, len(ids)], is_float=False)
        if int(positions.min()) < 0 or int(positions.max()) >= config.max_position_embeddings:
            last = config.max_position_embeddings - 1
            raise Qwen4ExpError(f"positions must be from 0 to {last:,}.")
    return Prompt(ids, embeddings, positions)


def _check_tensor(name: str, given: Any, shape: list[int], is_float: bool) -> None:
    if isinstance(given, Tensor):
        if [*given.shape] == shape and given.is_floating_point() == is_float:
            return
        found = f"{given.dtype} of shape {[*given.shape]}"
    else:
        found = f"a {type(given).__name__}"
    kind = "floats" if is_float else "integers"
    raise Qwen4ExpError(f"{name} must be a tensor of {kind} of shape {shape}, not {found}.")
