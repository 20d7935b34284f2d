"""A prompt, and the checks that it passes on its way into the engine."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwen4exp.config import Config
from qwen4exp.errors import Qwen4ExpError, is_integer


class ImagePatches:
    """An image, or a pair of a video's frames, as the vision tower takes it."""

    def __init__(self, pixels: Tensor, grid: tuple[int, int]) -> None:
        """`pixels` is [tokens, patches, values], on the CPU. `grid` is its size in tokens."""
        self.pixels, self.grid = pixels, grid
        hashed = hashlib.sha256(repr(grid).encode())
        hashed.update(pixels.view(torch.uint8).numpy().data)
        self.digest = hashed.digest()


class Placeholder(NamedTuple):
    """A run of a prompt's tokens, whose embeddings come from the vision tower."""

    start: int
    patches: ImagePatches

    @property
    def end(self) -> int:
        return self.start + len(self.patches.pixels)


@dataclass(frozen=True)
class Prompt:
    """Token ids with a salt, or with their own embeddings or positions."""

    token_ids: Sequence[int]
    embeddings: Tensor | None = None
    """[tokens, hidden]: these replace the ids' embeddings. PLE still hashes the ids."""
    positions: Tensor | None = None
    """[3, tokens]: time, height and width. New tokens follow the largest, on all three axes."""
    cache_salt: str | None = None
    """Only requests with the same salt, or with none, share what the prefix cache holds."""
    placeholders: Sequence[Placeholder] = ()
    """The images, in order. This is not public: see `MediaPrompt`."""


def plain(given: Any) -> Any:
    """Convert a tensor or an array to Python's lists and numbers."""
    return given.tolist() if hasattr(given, "tolist") else given


def checked_ids(name: str, given: Any, config: Config) -> list[int]:
    if not isinstance(ids := plain(given), list | tuple | range):
        raise Qwen4ExpError(f"{name} must be a list of integers, not {given!r:.80}.")
    if {*map(type, ids)} == {int} and min(ids) >= 0 and max(ids) < config.vocab_size:
        return [*ids]  # A server's engine waits while its other thread checks a long prompt.
    ids = [plain(token) for token in ids]
    for index, token in enumerate(ids):
        if not is_integer(token) or not 0 <= token < config.vocab_size:
            fault = "outside the vocabulary" if is_integer(token) else "not an integer"
            raise Qwen4ExpError(
                f"in {name}, token {index} is {token!r:.80}, {fault}. "
                f"Give a flat list of ids from 0 to {config.vocab_size - 1}."
            )
    return [int(token) for token in ids]


def checked_prompt(prompt: Prompt, config: Config, longest: int) -> Prompt:
    ids = checked_ids("the prompt", prompt.token_ids, config)
    if not ids:
        raise Qwen4ExpError("the prompt is empty. Give it at least one token.")
    if len(ids) > longest:
        raise Qwen4ExpError(
            f"the prompt is too long: it has {len(ids):,} tokens, and there is room for "
            f"{longest:,}. Shorten it. The limit is the least of max_model_len, what pool_bytes "
            f"holds and the model's {config.max_position_embeddings:,} positions."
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
    return replace(prompt, token_ids=ids, cache_salt=checked_salt(prompt.cache_salt))


def checked_salt(given: Any) -> str | None:
    # An empty salt is most often a variable that was not set, and would keep nobody apart.
    if given is None or (isinstance(given, str) and given):
        return given
    kind = "empty" if isinstance(given, str) else f"of type {type(given).__name__}"
    raise Qwen4ExpError(f"cache_salt is {kind}. Give a text, or leave it out.")


def _check_tensor(name: str, given: Any, shape: list[int], is_float: bool) -> None:
    if isinstance(given, Tensor):
        if [*given.shape] == shape and given.is_floating_point() == is_float:
            return
        found = f"{given.dtype} of shape {[*given.shape]}"
    else:
        found = f"a {type(given).__name__}"
    kind = "floats" if is_float else "integers"
    raise Qwen4ExpError(f"{name} must be a tensor of {kind} of shape {shape}, not {found}.")
