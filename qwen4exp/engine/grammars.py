"""Ask llguidance which tokens each request's grammar allows next, and after each of its drafts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import Download
from qwen4exp.ops.launching import ceil_div
from qwen4exp.ops.penalties import MASK_BITS
from qwen4exp.parallel.ranks import Ranks


class Masker:
    """Only rank 0 has the matchers, and it shares their masks.

    A matcher that fails gets a mask that allows nothing. That ends its request on every rank.
    """

    def __init__(self, vocabulary: int, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks, self._words = device, ranks, ceil_div(vocabulary, MASK_BITS)
        self._unused = torch.zeros(1, self._words, dtype=torch.int32, device=device)

    def masks(self, choosers: Sequence[Chunk], ids: Download | None) -> Tensor:
        """One for each row whose request has a grammar. The host must have all earlier tokens."""
        rows = sum(chunk.choices for chunk in choosers if chunk.request.sampling.has_grammar)
        if not rows:
            return self._unused
        is_pinned = self._device.type == "cuda"
        masks = torch.empty(rows, self._words, dtype=torch.int32, pin_memory=is_pinned)
        # numpy, because torch would wake its thread pool.
        self._fill(masks.numpy(), choosers, ids.wait()[0] if ids else [])
        masks = masks.to(self._device, non_blocking=True)
        self._ranks.add_up(masks)
        return masks

    def _fill(self, masks: Any, choosers: Sequence[Chunk], ids: list[int]) -> None:
        masks.fill(0)
        jobs, row, mask = [], 0, 0
        for chunk in choosers:
            request = chunk.request
            if request.matcher is not None and request.finish_reason is None:
                jobs.append((request.matcher, mask, ids[row + 1 : row + chunk.choices]))
            row += chunk.choices
            mask += chunk.choices * request.sampling.has_grammar
        if not jobs:
            return
        from llguidance import numpy as guidance

        if plain := [(matcher, mask) for matcher, mask, drafts in jobs if not drafts]:
            guidance.fill_next_token_bitmask_par(self._threads, plain, masks)
        if drafted := [job for job in jobs if job[2]]:
            guidance.fill_next_token_bitmask_par_with_draft_tokens(self._threads, drafted, masks)
        for matcher, mask, _ in jobs:
            if matcher.is_error():
                masks[mask] = 0

    @functools.cached_property
    def _threads(self) -> Any:
        import llguidance

        return llguidance.LLExecutor(min(16, torch.get_num_threads()))
