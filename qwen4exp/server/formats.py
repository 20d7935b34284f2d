"""Completions as OpenAI's JSON objects: whole, or as the chunks of a stream."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from qwen4exp.engine.requests import TokenLogprob
from qwen4exp.server.output_processor import CompletionDelta, OutputProcessor
from qwen4exp.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""The value that stands for minus infinity, which JSON lacks."""


class CompletionFormatter:
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, outputs: OutputProcessor, model: str, tokenizer: Tokenizer) -> None:
        self._outputs, self._body, self._tokenizer = outputs, outputs.body, tokenizer
        name = f"{self._PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[CompletionDelta]) -> Json:
        choices = [self._choice(delta, is_whole=True) for delta in deltas]
        return {
            **self._head,
            "object": self._WHOLE,
            "choices": choices,
            "usage": self._outputs.usage(),
        }

    def opening_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunk(self, delta: CompletionDelta) -> Json:
        return self._chunk_of([self._choice(delta, is_whole=False)])

    def closing_chunks(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._chunk_of([]) | {"usage": self._outputs.usage()}

    def _chunk_of(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._head, "object": self._CHUNK, "choices": choices}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._outputs.usage()
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, delta: CompletionDelta, is_whole: bool) -> Json:
        choice = {"index": delta.index, **self._content(delta, is_whole)}
        choice["logprobs"] = None if self._body.listed_logprobs is None else self._logprobs(delta)
        if self._body.return_token_ids:
            choice["token_ids"] = [each.token for each in delta.tokens]
        if delta.is_first and (count := self._body.prompt_logprobs) is not None:
            scored = self._outputs.jobs[delta.index].request.scored
            choice["prompt_logprobs"] = [None, *(self._ranked(each, count) for each in scored)]
        return choice | {"finish_reason": delta.finish_reason}

    def _content(self, delta: CompletionDelta, is_whole: bool) -> Json:
        echo = self._outputs.jobs[delta.index].echo
        return {"text": (echo.text if echo and delta.is_first else "") + delta.parts.text}

    def _logprobs(self, delta: CompletionDelta) -> Json:
        request, _, echo, _ = self._outputs.jobs[delta.index]
        tokens, offsets, first = delta.tokens, delta.offsets, []
        if echo:
            offsets = [len(echo.text) + offset for offset in offsets]
        if echo and delta.is_first:  # Nothing predicts the prompt's first token.
            tokens, offsets = request.scored + tokens, echo.offsets + offsets
            first = [self._name(request.prompt.token_ids[0])]
        blank = [None] * len(first)
        return {
            "tokens": [*first, *(self._name(each.token) for each in tokens)],
            "token_logprobs": [*blank, *(_finite(each.logprob) for each in tokens)],
            "top_logprobs": [*blank, *map(self._by_name, tokens)],
            "text_offset": offsets,
        }

    def _by_name(self, entry: TokenLogprob) -> dict[str, float]:
        named: dict[str, float] = {}
        likeliest = itertools.islice(entry.top_logprobs.items(), self._body.listed_logprobs)
        for token, logprob in (*likeliest, (entry.token, entry.logprob)):
            named.setdefault(self._name(token), _finite(logprob))
        return named

    def _ranked(self, entry: TokenLogprob, count: int) -> Json:
        """Return a prompt token and the likeliest alternatives, in vLLM's format."""
        likeliest = enumerate(itertools.islice(entry.top_logprobs.items(), count), 1)
        own = entry.rank, (entry.token, entry.logprob)
        return {
            str(token): {
                "logprob": _finite(logprob),
                "rank": rank,
                "decoded_token": self._name(token),
            }
            for rank, (token, logprob) in (own, *likeliest)
        }

    def _name(self, token: int) -> str:
        as_id = self._body.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else self._tokenizer.name_of(token)


class ChatFormatter(CompletionFormatter):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, outputs: OutputProcessor, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(outputs, model, tokenizer)
        self._call_indices = [itertools.count() for _ in outputs.jobs]
        thinks = outputs.jobs[0].reply_options.starts_in_thought
        self._shows_thought = thinks and getattr(outputs.body, "include_reasoning", True)

    def whole(self, deltas: Sequence[CompletionDelta]) -> Json:
        whole = super().whole(deltas)
        if self._body.prompt_logprobs is not None:  # They are the same for all choices.
            whole["prompt_logprobs"], *_ = [c.pop("prompt_logprobs") for c in whole["choices"]]
        return whole

    def opening_chunks(self) -> Iterator[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for index in range(len(self._outputs.jobs)):
            yield self._chunk_of([{"index": index, **start, "finish_reason": None}])

    def _content(self, delta: CompletionDelta, is_whole: bool) -> Json:
        parts = delta.parts
        message: Json = {"content": parts.text}
        if self._shows_thought and (is_whole or parts.thought):
            message |= dict.fromkeys(["reasoning", "reasoning_content"], parts.thought)
        for call in parts.calls:
            index = {} if is_whole else {"index": next(self._call_indices[delta.index])}
            function = {"name": call.name, "arguments": call.arguments}
            entry = {**index, "id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        if not is_whole:
            return {"delta": message}
        if parts.calls and not parts.text:
            message["content"] = None
        return {"message": {"role": "assistant", **message}}

    def _logprobs(self, delta: CompletionDelta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelt = [*self._tokenizer.bytes_of(token)]
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelt}

        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*top) for top in tops.items()]}
                for token, logprob, tops, _ in delta.tokens
            ]
        }


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
