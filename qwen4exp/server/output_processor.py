"""Turn the tokens of an HTTP call's requests into text, as they come."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from qwen4exp.chat.reply import ReplyParser, ReplyParts
from qwen4exp.engine.requests import TokenLogprob
from qwen4exp.server.errors import ApiError
from qwen4exp.server.input_processor import CompletionJob
from qwen4exp.server.metrics import Metrics
from qwen4exp.server.protocol import GenerationRequest
from qwen4exp.server.service import EngineService, Inbox, RequestProgress
from qwen4exp.tokenizer import Tokenizer


@dataclass
class CompletionDelta:
    """An increment of one completion. The increments add up to the whole completion."""

    index: int
    is_first: bool
    parts: ReplyParts = field(default_factory=ReplyParts)
    tokens: list[TokenLogprob] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token's text starts."""
    finish_reason: str | None = None

    def extend(self, later: "CompletionDelta") -> None:
        self.parts.extend(later.parts)
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.finish_reason = later.finish_reason


class _CompletionState:
    def __init__(self, index: int, job: CompletionJob, tokenizer: Tokenizer) -> None:
        self.index, self.request, self.reply = (
            index,
            job.request,
            ReplyParser(tokenizer, job.reply_options),
        )
        self.first_token_time = 0.0

    def advance(self, progress: RequestProgress) -> CompletionDelta:
        request, reply = self.request, self.reply
        delta = CompletionDelta(self.index, is_first=not reply.tokens)
        if progress.has_finished and request.fault:
            raise ApiError(500, request.fault)
        for token in request.tokens[len(request.prompt.token_ids) + reply.tokens : progress.length]:
            likelihoods = request.logprobs[reply.tokens], request.top_logprobs[reply.tokens]
            delta.tokens.append(TokenLogprob(token, *likelihoods))
            delta.offsets.append(reply.length)
            delta.parts.extend(reply.add(token))
            if reply.has_stopped:
                break
        if progress.has_finished or reply.has_stopped:
            delta.parts.extend(reply.finish())
            reason = "stop" if reply.has_stopped else request.finish_reason
            delta.finish_reason = "tool_calls" if reason == "stop" and reply.has_calls else reason
        return delta


class OutputProcessor:
    """Follows all completions of one HTTP call, and yields their deltas."""

    def __init__(
        self, body: GenerationRequest, jobs: list[CompletionJob], tokenizer: Tokenizer
    ) -> None:
        self.body, self.jobs = body, jobs
        self._completions = [
            _CompletionState(index, job, tokenizer) for index, job in enumerate(jobs)
        ]

    async def deltas(
        self, inbox: Inbox, service: EngineService, metrics: Metrics, arrival: float
    ) -> AsyncGenerator[CompletionDelta]:
        unfinished, ending = {each.request: each for each in self._completions}, "cancelled"
        metrics.prompt_tokens.inc(self.usage()["prompt_tokens"])
        try:
            while unfinished:
                if isinstance(item := await inbox.get(), ApiError):
                    raise item
                if completion := unfinished.get(item.request):
                    delta = completion.advance(item)
                    _count(metrics, completion, delta, arrival)
                    if delta.finish_reason:
                        # The engine knows of no stop string.
                        service.cancel([unfinished.pop(item.request).request])
                    yield delta
                if not inbox.empty():
                    await asyncio.sleep(0)  # A backlog must not hold up the other clients.
        except ApiError:
            ending = "error"
            raise
        finally:
            metrics.completions.labels(ending).inc(len(unfinished))

    def usage(self) -> dict[str, Any]:
        firsts = [job.request for job in self.jobs[:: self.body.n]]  # A prompt counts once.
        prompt = sum(len(request.prompt.token_ids) for request in firsts)
        cached = sum(request.cached_tokens or 0 for request in firsts)
        replies = [each.reply for each in self._completions]
        new = sum(reply.tokens for reply in replies)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if not self.jobs[0].reply_options.starts_in_thought:
            return usage
        thought = sum(reply.thought_tokens for reply in replies)
        return usage | {"completion_tokens_details": {"reasoning_tokens": thought}}


def _count(
    metrics: Metrics, completion: _CompletionState, delta: CompletionDelta, arrival: float
) -> None:
    now = time.monotonic()
    metrics.generation_tokens.inc(len(delta.tokens))
    if not completion.first_token_time:
        completion.first_token_time = now
        metrics.first_token.observe(now - arrival)
    if delta.finish_reason:
        metrics.completions.labels(delta.finish_reason).inc()
        metrics.latency.observe(now - arrival)
        if (count := completion.reply.tokens) > 1:
            metrics.per_token.observe((now - completion.first_token_time) / (count - 1))
