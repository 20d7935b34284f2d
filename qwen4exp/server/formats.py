"""Completions as OpenAI's JSON objects: whole, or as the chunks of a stream."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from qwen4exp.server.answers import Answer, Delta
from qwen4exp.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Completions:
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, answer: Answer, model: str, tokenizer: Tokenizer) -> None:
        self._answer, self._tokenizer = answer, tokenizer
        name = f"{self._PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._has_logprobs = answer.ask.listed_logprobs is not None
        self._has_usage = answer.ask.stream_options.include_usage

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, is_whole=True) for delta in deltas]
        return {
            **self._head,
            "object": self._WHOLE,
            "choices": choices,
            "usage": self._answer.usage(),
        }

    def opening_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunk(self, delta: Delta) -> Json:
        return self._chunk_of([self._choice(delta, is_whole=False)])

    def closing_chunks(self) -> Iterator[Json]:
        if self._has_usage:
            yield self._chunk_of([]) | {"usage": self._answer.usage()}

    def _chunk_of(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._has_usage else {}
        return {**self._head, "object": self._CHUNK, "choices": choices, **usage}

    def _choice(self, delta: Delta, is_whole: bool) -> Json:
        choice = {"index": delta.index, **self._content(delta.text, is_whole)}
        choice["logprobs"] = self._logprobs(delta) if self._has_logprobs else None
        if self._answer.ask.return_token_ids:
            choice["token_ids"] = [each.token for each in delta.tokens]
        return choice | {"finish_reason": delta.finish_reason}

    def _content(self, text: str, is_whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        def by_name(likeliest: dict[int, float]) -> dict[str, float]:
            named: dict[str, float] = {}
            for token, logprob in likeliest.items():
                named.setdefault(self._name(token), max(logprob, _LEAST_LOGPROB))
            return named

        return {
            "tokens": [self._name(each.token) for each in delta.tokens],
            "token_logprobs": [each.logprob for each in delta.tokens],
            "top_logprobs": [by_name(t.top_logprobs | {t.token: t.logprob}) for t in delta.tokens],
            "text_offset": delta.offsets,
        }

    def _name(self, token: int) -> str:
        spelt = self._tokenizer.bytes_of(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


class Chats(Completions):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> Iterator[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for index in range(len(self._answer.requests)):
            yield self._chunk_of([{"index": index, **start, "finish_reason": None}])

    def _content(self, text: str, is_whole: bool) -> Json:
        if is_whole:
            return {"message": {"role": "assistant", "content": text}}
        return {"delta": {"content": text}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelt, logprob = [*self._tokenizer.bytes_of(token)], max(logprob, _LEAST_LOGPROB)
            return {"token": self._name(token), "logprob": logprob, "bytes": spelt}

        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*top) for top in tops.items()]}
                for token, logprob, tops in delta.tokens
            ]
        }
