"""Give the device each request's penalties, biases and grammar mask. See `ops.logits`."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import ceil_div
from qwen4exp.engine.requests import EngineRequest
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.model.state import StatePool
from qwen4exp.ops.batch import SCRATCH
from qwen4exp.ops.decode_state import DecodeState
from qwen4exp.ops.logits import IN_PROMPT, IS_STOP, MASK_BITS, ONCE, count_tokens, process_logits
from qwen4exp.parallel.ranks import Ranks


class LogitsProcessor:
    """Applies penalties, biases and grammar masks, and keeps each request's token counts.

    A step calls `apply` before it samples, and `count_tokens` once it has verified the drafts.
    """

    def __init__(self, pool: StatePool, decode_state: DecodeState, ranks: Ranks) -> None:
        self._counts, self._biases = pool.sampler["counts"], pool.sampler["biases"]
        self._decode_state, self._width, self._device = (
            decode_state,
            pool.layout.width,
            pool.memory.device,
        )
        self._masker = GrammarMasker(self._counts.shape[1], self._device, ranks)

    def apply(
        self,
        logits: Tensor,
        sampled_chunks: Sequence[Chunk],
        ids: Tensor | None,
        indices: Tensor,
        draft_ids: Download | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores, and the settings for `count_tokens`.

        With drafts, `ids` are the step's, and `draft_ids` is the host's `DecodeState.tokens`.
        """
        values, masked = array("d"), 0
        for chunk in sampled_chunks:
            request, s = chunk.request, chunk.request.sampling
            if s.has_penalties and not chunk.is_decode:
                self._reset(request)
            slot = request.slot if s.has_penalties else SCRATCH
            first_stop = len(request.prompt.token_ids) + s.min_tokens - 1
            penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
            for before in range(chunk.sampled_rows):
                mask = masked if s.has_grammar else -1
                values.extend((slot, before, mask, bool(s.logit_bias), first_stop, *penalties))
                masked += s.has_grammar
        settings = upload(values, self._device).view(len(logits), -1)
        tables = self._counts, self._biases, self._masker.masks(sampled_chunks, draft_ids)
        return process_logits(logits, settings, ids, indices, *tables, self._width), settings

    def count_tokens(self, settings: Tensor, sampled: Tensor) -> None:
        count_tokens(self._counts, settings, sampled, self._decode_state.accepted)

    def _reset(self, request: EngineRequest) -> None:
        """Set the counts and biases of a new or resumed request, whose slot holds another's."""
        s, counts = request.sampling, self._counts[request.slot].zero_()
        if s.repetition_penalty != 1:
            counts.index_fill_(0, self._ids(request.prompt.token_ids), IN_PROMPT)
        if s.min_tokens and (stops := [token for token in s.stop_ids if token < len(counts)]):
            counts.index_add_(0, self._ids(stops), counts.new_full((len(stops),), IS_STOP))
        if generated := request.generated:
            counts.index_add_(0, self._ids(generated), counts.new_full((len(generated),), ONCE))
        if s.logit_bias:
            biases = upload(array("d", s.logit_bias.values()), self._device).to(torch.float32)
            self._biases[request.slot].zero_().index_copy_(0, self._ids([*s.logit_bias]), biases)

    def _ids(self, ids: Sequence[int]) -> Tensor:
        return upload(integers(ids), self._device).long()


class GrammarMasker:
    """Asks llguidance which tokens each grammar allows next, and after each draft.

    Only rank 0 has the matchers, and it shares their masks. A matcher that fails gets a mask that
    allows nothing, which ends its request on every rank.
    """

    def __init__(self, vocabulary: int, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks, self._words = device, ranks, ceil_div(vocabulary, MASK_BITS)
        self._unused = torch.zeros(1, self._words, dtype=torch.int32, device=device)

    def masks(self, sampled_chunks: Sequence[Chunk], draft_ids: Download | None) -> Tensor:
        """Return a bitmask for each row with a grammar. The host must have all earlier tokens."""
        rows = sum(
            chunk.sampled_rows for chunk in sampled_chunks if chunk.request.sampling.has_grammar
        )
        if not rows:
            return self._unused
        is_pinned = self._device.type == "cuda"
        masks = torch.empty(rows, self._words, dtype=torch.int32, pin_memory=is_pinned)
        # Fill them through numpy, because torch would wake its thread pool.
        self._fill(masks.numpy(), sampled_chunks, draft_ids.wait()[0] if draft_ids else [])
        masks = masks.to(self._device, non_blocking=True)
        self._ranks.all_reduce(masks)
        return masks

    def _fill(self, masks: Any, sampled_chunks: Sequence[Chunk], tokens: list[list[int]]) -> None:
        masks.fill(0)
        jobs, mask = [], 0
        for chunk in sampled_chunks:
            request = chunk.request
            if request.matcher is not None and request.finish_reason is None:
                own = tokens[request.slot][1 : chunk.sampled_rows] if tokens else []
                jobs.append((request.matcher, mask, own))
            mask += chunk.sampled_rows * request.sampling.has_grammar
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
