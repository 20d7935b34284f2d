"""Bring sampled tokens and the scores of prompts to the host, without waiting for the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qwen4exp.engine.requests import EngineRequest, TokenLogprob
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.ops.decode_state import LOGPROB, MATCHES, TOKEN


class StepOutput:
    """A step's new tokens: for each request, the drafts that it accepted, and one more."""

    def __init__(self, chunks: Sequence[Chunk], results: Tensor, logits: Tensor) -> None:
        """`results` are those of `advance`, for the chunks that were sampled from `logits`."""
        listed = min(max(chunk.request.sampling.logprobs for chunk in chunks), logits.shape[1])
        tops = logits.float().log_softmax(-1).topk(listed) if listed else ()
        self._chunks, self._download = chunks, Download(results, *tops)

    def wait(self) -> Iterator[tuple[Chunk, list[TokenLogprob], int]]:
        """Yield each chunk, its tokens, and how many of its first drafts were right."""
        (results, *tops), first = self._download.wait(), 0
        for chunk, own in zip(self._chunks, results, strict=False):
            matches, listed, entries = int(own[MATCHES]), chunk.request.sampling.logprobs, []
            for row in range(first, first + min(matches + 1, chunk.sampled_rows)):
                likeliest = zip(tops[1][row][:listed], tops[0][row], strict=False) if listed else ()
                token, logprob = int(results[row][TOKEN]), results[row][LOGPROB]
                entries.append(TokenLogprob(token, logprob, dict(likeliest)))
            first += chunk.sampled_rows
            yield chunk, entries, matches


class PromptLogprobs:
    """The log-probabilities of some prompt tokens, each under the logits of the row before it."""

    def __init__(self, request: EngineRequest, start: int, logits: Tensor) -> None:
        """`start` is the index of the token of the logits' first row."""
        tokens = request.tokens[start + 1 : start + 1 + len(logits)]
        self.request, self.start, self._tokens = request, start, tokens
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        own = logprobs.gather(1, upload(integers(tokens), logits.device).long()[:, None])
        tops = logprobs.topk(min(request.sampling.prompt_logprobs or 0, logits.shape[1]))
        ranks = 1 + (logprobs > own).sum(1, dtype=torch.int32)
        self._download = Download(own[:, 0], ranks, *tops)

    def wait(self) -> list[TokenLogprob]:
        logprobs, ranks, values, ids = self._download.wait()
        likeliest = [dict(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
        return list(map(TokenLogprob, self._tokens, logprobs, likeliest, ranks))
