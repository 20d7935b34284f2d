"""The way out: from the tokens of a call's requests to text, as they come."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from qwen4exp.engine.requests import Request
from qwen4exp.engine.sampling import Choice
from qwen4exp.server.metrics import Metrics
from qwen4exp.server.protocol import ApiError, Ask
from qwen4exp.server.service import Inbox, Progress, Service
from qwen4exp.server.text import TextStream
from qwen4exp.tokenizer import Tokenizer


@dataclass
class Delta:
    """More of one completion. They add up to the whole."""

    index: int
    text: str = ""
    tokens: list[Choice] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """Where each token's text starts."""
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text, self.finish_reason = self.text + later.text, later.finish_reason
        self.tokens += later.tokens
        self.offsets += later.offsets


class _Completion:
    def __init__(self, index: int, request: Request, text: TextStream) -> None:
        self.index, self.request, self._text = index, request, text
        self.count = 0
        self.first_token_time = 0.0

    def advance(self, progress: Progress) -> Delta:
        request, text, delta = self.request, self._text, Delta(self.index)
        if progress.has_finished and request.fault:
            raise ApiError(500, request.fault)
        for token in request.tokens[len(request.prompt.token_ids) + self.count : progress.length]:
            likelihoods = request.logprobs[self.count], request.top_logprobs[self.count]
            delta.tokens.append(Choice(token, *likelihoods))
            delta.offsets.append(text.length)
            self.count += 1
            if token not in request.sampling.stop_ids:
                delta.text += text.add(token)
            if text.has_stopped:
                break
        if progress.has_finished or text.has_stopped:
            delta.text += text.finish()
            delta.finish_reason = "stop" if text.has_stopped else request.finish_reason
        return delta


class Answer:
    def __init__(self, ask: Ask, requests: list[Request], tokenizer: Tokenizer) -> None:
        self.ask, self.requests = ask, requests
        self._completions = [
            _Completion(index, request, TextStream(tokenizer, ask.stop))
            for index, request in enumerate(requests)
        ]

    async def deltas(
        self, inbox: Inbox, service: Service, metrics: Metrics, arrival: float
    ) -> AsyncGenerator[Delta]:
        unfinished, ending = {each.request: each for each in self._completions}, "cancelled"
        metrics.prompt_tokens.inc(self.usage()["prompt_tokens"])
        try:
            while unfinished:
                if isinstance(news := await inbox.get(), ApiError):
                    raise news
                if completion := unfinished.get(news.request):
                    delta = completion.advance(news)
                    _count(metrics, completion, delta, arrival)
                    if delta.finish_reason:
                        # The engine knows of no stop string.
                        service.cancel([unfinished.pop(news.request).request])
                    yield delta
                if not inbox.empty():
                    await asyncio.sleep(0)  # A backlog must not hold up the other clients.
        except ApiError:
            ending = "error"
            raise
        finally:
            metrics.completions.labels(ending).inc(len(unfinished))

    def usage(self) -> dict[str, int]:
        prompt = sum(len(each.prompt.token_ids) for each in self.requests[:: self.ask.n])
        new = sum(each.count for each in self._completions)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _count(metrics: Metrics, completion: _Completion, delta: Delta, arrival: float) -> None:
    now = time.monotonic()
    metrics.generation_tokens.inc(len(delta.tokens))
    if not completion.first_token_time:
        completion.first_token_time = now
        metrics.first_token.observe(now - arrival)
    if delta.finish_reason:
        metrics.completions.labels(delta.finish_reason).inc()
        metrics.latency.observe(now - arrival)
        if completion.count > 1:
            metrics.per_token.observe((now - completion.first_token_time) / (completion.count - 1))
