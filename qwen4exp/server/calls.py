"""One HTTP call: from what it asks to the engine's requests, and from their tokens to text."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qwen4exp.engine.loop import Engine
from qwen4exp.engine.prompts import Prompt, checked_ids
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.engine.sampling import Choice
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.server.metrics import Metrics
from qwen4exp.server.protocol import ApiError, Ask, ChatAsk
from qwen4exp.server.service import Inbox, Progress, Service
from qwen4exp.server.text import TextStream
from qwen4exp.tokenizer import Tokenizer, ids_of

_COMPLETION_TOKENS = 16
"""OpenAI's default."""
_LEAST_CHAT_TOKENS = 1024


@dataclass(frozen=True)
class Language:
    """What a checkpoint says of text and of sampling."""

    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    defaults: Mapping[str, Any]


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


def chat_tokens(engine: Engine) -> int:
    """A chat's default: its share of the pool. It holds pages for them all from its start."""
    pool = engine.pool
    share = pool.pages // pool.slots * pool.layout.page_tokens
    return min(engine.max_len, max(share, _LEAST_CHAT_TOKENS))


def requests_for(ask: Ask, language: Language, engine: Engine) -> list[Request]:
    """`n` for each prompt. A long text takes a while, so this is not for the event loop."""
    try:
        stop_ids = checked_ids("stop_token_ids", ask.stop_token_ids, engine.model.config)
    except Qwen4ExpError as error:
        raise ApiError(400, str(error), "stop_token_ids", "invalid_value") from None
    chosen = ask.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True)
    settings = {"temperature": 1, "top_k": 0, **language.defaults, **chosen}
    settings["top_k"] = max(0, settings["top_k"])
    settings["stop_ids"] = frozenset([*stop_ids, *(() if ask.ignore_eos else language.eos_ids)])
    settings["logprobs"] = ask.listed_logprobs or 0
    is_chat, requests = isinstance(ask, ChatAsk), []
    param, most = ("messages", chat_tokens(engine)) if is_chat else ("prompt", _COMPLETION_TOKENS)
    for index, prompt in enumerate(prompts := ask.prompts):
        which = f"prompt {index}: " * (len(prompts) > 1)
        try:
            ids = checked_ids(
                "the prompt", _ids(ask, prompt, language, engine), engine.model.config
            )
            if len(ids) + (ask.token_limit or 1) > engine.max_len:
                fault = _too_long(len(ids), ask.token_limit, engine.max_len)
                raise ApiError(400, which + fault, param, "context_length_exceeded")
            for copy in range(ask.n):
                seed = None if ask.seed is None else (ask.seed + copy) % 2**64
                sampling = Sampling(max_tokens=ask.token_limit or most, seed=seed, **settings)
                requests.append(engine.request(Prompt(ids), sampling))
        except Qwen4ExpError as error:
            raise ApiError(400, f"{which}{error}", param, "invalid_value") from None
    return requests


def _ids(ask: Ask, prompt: Any, language: Language, engine: Engine) -> list[Any]:
    tokenizer, is_chat = language.tokenizer, isinstance(ask, ChatAsk)
    if isinstance(ask, ChatAsk):
        prompt = tokenizer.chat_text(prompt, ask.chat_template_kwargs)
    if isinstance(prompt, str):
        return ids_of(prompt, tokenizer, _far_too_many(engine.max_len), is_chat)
    if not isinstance(prompt, list):
        raise Qwen4ExpError(f"the prompt must be a text or a list of ids, not {prompt!r:.80}.")
    return prompt


def _far_too_many(most: int) -> int:
    """The rest of a text can change only the last few tokens of its start."""
    return most + 1024


def _too_long(prompt: int, new: int | None, most: int) -> str:
    asked, fix = " or more" * (prompt >= _far_too_many(most)), "Shorten it."
    if new and prompt < most:
        asked, fix = f" and max_tokens is {new!r:.20}", f"Lower max_tokens to {most - prompt}."
    return (
        f"the prompt is too long: it has {prompt:,} tokens{asked}, but the maximum context length "
        f"is {most:,} tokens, the completion's included. {fix}"
    )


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


class Call:
    def __init__(self, ask: Ask, requests: list[Request], tokenizer: Tokenizer) -> None:
        self.ask, self.requests, self._inbox = ask, requests, Inbox()
        self._completions = [
            _Completion(index, request, TextStream(tokenizer, ask.stop))
            for index, request in enumerate(requests)
        ]

    async def deltas(
        self, service: Service, metrics: Metrics, arrival: float
    ) -> AsyncGenerator[Delta]:
        unfinished, ending = {each.request: each for each in self._completions}, "cancelled"
        metrics.prompt_tokens.inc(self.usage()["prompt_tokens"])
        try:
            with service.running(self.requests, self._inbox):
                while unfinished:
                    if isinstance(news := await self._inbox.get(), ApiError):
                        raise news
                    if completion := unfinished.get(news.request):
                        delta = completion.advance(news)
                        _count(metrics, completion, delta, arrival)
                        if delta.finish_reason:
                            service.cancel([unfinished.pop(news.request).request])
                        yield delta
                    if not self._inbox.empty():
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
