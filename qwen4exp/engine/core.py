"""The engine: requests come and go between steps, and each step is one call of the model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.engine.drafting import DraftPlanner
from qwen4exp.engine.interrupts import uninterrupted
from qwen4exp.engine.model_runner import ForwardOutput, ModelRunner
from qwen4exp.engine.pool_size import make_pool, settle_step_tokens
from qwen4exp.engine.prefix_keys import PrefixKeys
from qwen4exp.engine.prompts import Prompt, checked_prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams, TokenLogprob
from qwen4exp.engine.sampling import PromptLogprobs, StepOutput
from qwen4exp.engine.scheduler import Chunk, Scheduler
from qwen4exp.engine.warmup import warm_up
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.ops.bodies import use_kernels
from qwen4exp.ops.decode_state import DecodeState
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings

_LOGIT_ROWS_AT_ONCE = 256


class _QueuedStep(NamedTuple):
    """A step that has been queued, and whose results the host has yet to read."""

    chunks: Sequence[Chunk] = ()
    scored: Sequence[PromptLogprobs] = ()
    output: StepOutput | None = None
    drafts: int = 0
    """How many drafts its decodes had, with a row or without."""


class EngineCore:
    def __init__(self, model: Qwen4Exp, settings: Settings, ranks: Ranks | None = None) -> None:
        self.model, self.settings, self.ranks = model, settings, ranks or Ranks()
        settle_step_tokens(model.config, settings, self.ranks)
        self.pool, self.max_len = make_pool(model.config, settings, self.ranks)
        self.scheduler = Scheduler(self.pool, settings.max_num_batched_tokens)
        self.decode_state = DecodeState.empty(self.pool.slots + 1, settings.width, settings.device)
        self.planner = DraftPlanner(model, self.pool.layout)
        self.drafted = self.accepted = 0
        """The numbers of verified and accepted drafts, without those past a request's end."""
        self._runner = ModelRunner(
            model, self.pool, self.decode_state, settings, self.max_len, self.ranks
        )
        self.encoder = self._runner.encoder
        self._queued = _QueuedStep()
        with self._step_context():
            warm_up(self._runner, self.pool.slots, self.max_len, self.ranks)
        self.drain()

    def request(
        self, prompt: Prompt, sampling: SamplingParams, keeps_logits: bool = False
    ) -> EngineRequest:
        """Check a prompt and make its request, so a bad one raises before it joins a batch.

        Any thread may call this.
        """
        prompt = checked_prompt(prompt, self.model.config, self.max_len - bool(sampling.max_tokens))
        limit = min(len(prompt.token_ids) + sampling.max_tokens, self.max_len)
        request = EngineRequest(prompt, sampling, limit, [] if keeps_logits else None)
        if self.settings.enable_prefix_caching:
            request.prefix_keys = PrefixKeys(
                prompt, request.tokens, request.given_positions, self.pool.layout.page_tokens
            )
        return request

    @uninterrupted()
    def submit(self, request: EngineRequest) -> None:
        self.scheduler.submit(request)

    def add(
        self, prompt: Prompt, sampling: SamplingParams, keeps_logits: bool = False
    ) -> EngineRequest:
        self.submit(request := self.request(prompt, sampling, keeps_logits))
        return request

    def complete(self, requests: Sequence[EngineRequest]) -> Sequence[EngineRequest]:
        """Run these requests until they finish. They hold no state afterwards, even on an error."""
        try:
            for request in requests:
                self.submit(request)
            for request in requests:
                while request.finish_reason is None:
                    self.step()
        finally:
            with uninterrupted():
                for request in requests:
                    self.cancel(request)
            self.drain()
        return requests

    @uninterrupted()
    def cancel(self, request: EngineRequest) -> None:
        self._finish(request, request.finish_reason or "cancelled")

    @uninterrupted()
    def step(self) -> list[EngineRequest]:
        """Queue a call of the model, then take the tokens of the call before it.

        So the host prepares a step while the device runs the last one. A request that meets a stop
        token has then been given one more step, which is harmless: the device works in order.
        Grammars need those tokens earlier, so their masks are made while the model's call runs.

        Return the requests that were given tokens, or that have ended without any. If this raises,
        the running requests' state is lost: cancel them.
        """
        chunks, copies = self.scheduler.schedule(1 + self.planner.plan.verified)
        last, self._queued, extended = self._queued, _QueuedStep(), []
        if chunks:
            with self._step_context():
                for copy in copies:
                    self.pool.copy(*copy)
                forward = self._runner.forward(chunks)
                if forward.has_grammars:
                    extended, last = self._read(last), _QueuedStep()
                self._queued = self._sample(forward)
        extended += self._read(last)
        for chunk in chunks:
            if chunk.request.is_fully_scheduled:
                self.scheduler.release(chunk.request)
        return extended

    def drain(self) -> None:
        """Wait for all that is queued, so that the next step may use another CUDA stream."""
        if self.settings.device.type == "cuda":
            # Wait on an event, so that torch's sync debug mode flags only unintended syncs.
            torch.cuda.current_stream(self.settings.device).record_event().synchronize()

    @contextmanager
    def _step_context(self) -> Iterator[None]:
        """Set up a step. It turns autocast off, since the pool and the graphs have fixed dtypes."""
        device = self.settings.device
        with (
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            use_kernels(bool(self.settings.kernels)),
            self.ranks.use_collectives(self.settings.capture_sizes),
        ):
            yield

    def _sample(self, forward: ForwardOutput) -> _QueuedStep:
        chunks, drafts, scored = forward.chunks, self.planner.plan.proposed, list[PromptLogprobs]()
        if self.settings.draft_tokens and (requests := sum(c.is_sampled for c in chunks)):
            self.planner.replan(requests)
        output = self._runner.sample_tokens(forward, self.planner.plan.proposed)
        for chunk, end in zip(chunks, itertools.accumulate(c.length for c in chunks), strict=True):
            request = chunk.request
            request.steps_in_flight += chunk.is_sampled
            if request.logits is not None:
                request.logits += self._logits(chunk, forward.hidden[end - chunk.length : end])
            if not chunk.is_decode:
                request.computed = chunk.end
                if request.sampling.prompt_logprobs is not None:
                    scored += self._score(chunk, forward.hidden[end - chunk.length : end])
        return _QueuedStep(chunks, scored, output, drafts)

    def _score(self, chunk: Chunk, hidden: Tensor) -> Iterator[PromptLogprobs]:
        """Yield a chunk's prompt log-probabilities in parts: a row's logits take a megabyte."""
        request = chunk.request
        end = min(chunk.end, len(request.prompt.token_ids) - 1)
        for start in range(max(chunk.start, len(request.scored)), end, _LOGIT_ROWS_AT_ONCE):
            rows = hidden[start - chunk.start : min(start + _LOGIT_ROWS_AT_ONCE, end) - chunk.start]
            yield PromptLogprobs(request, start, self.model.logits(rows))

    def _read(self, step: _QueuedStep) -> list[EngineRequest]:
        extended = []
        for chunk in step.chunks:
            if not chunk.is_decode:
                self.scheduler.cache.confirm(chunk.request, chunk.end)
        for part in step.scored:
            if (request := part.request).finish_reason is None:
                entries = part.wait()
                if any(math.isnan(entry.logprob) for entry in entries):
                    self._finish(request, "failed")
                    extended.append(request)
                else:  # A sibling, or this request before a preemption, may have scored some.
                    request.scored += entries[len(request.scored) - part.start :]
        all_matches = []
        for chunk, entries, matches in step.output.wait() if step.output else ():
            (request := chunk.request).steps_in_flight -= 1
            if request.finish_reason is None:
                self._extend(request, entries, chunk.sampled_rows - 1)
                extended.append(request)
                all_matches += [matches] * chunk.is_decode
        self.planner.observe(step.drafts, all_matches)
        for request, _, end, is_decode, _ in step.chunks:
            if not is_decode and end == request.limit and request.finish_reason is None:
                self._finish(request, "length")
                extended.append(request)
        return extended

    def _logits(self, chunk: Chunk, hidden: Tensor) -> list[Tensor]:
        if chunk.is_decode:
            hidden = hidden[: 1 + int(self.decode_state.accepted[chunk.request.slot])]
        return [self.model.logits(part).cpu() for part in hidden.split(_LOGIT_ROWS_AT_ONCE)]

    def _extend(self, request: EngineRequest, entries: Sequence[TokenLogprob], drafts: int) -> None:
        before = len(request.tokens)
        self._append(request, entries)
        room = (len(request.tokens) if request.finish_reason else request.limit) - before
        self.drafted += min(drafts, room)
        self.accepted += min(len(entries) - 1, room)

    def _append(self, request: EngineRequest, entries: Sequence[TokenLogprob]) -> None:
        for entry in entries:
            if not math.isfinite(entry.logprob):
                return self._finish(request, "failed")
            request.append(entry)
            if entry.token in request.sampling.stop_ids:
                return self._finish(request, "stop")
            if len(request.tokens) == request.limit:
                return self._finish(request, "length")

    def _finish(self, request: EngineRequest, reason: str) -> None:
        request.finish_reason = reason
        self.scheduler.remove(request)
