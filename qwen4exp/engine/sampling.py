"""Sample tokens and score prompts, without waiting for the device."""

import itertools
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from qwen4exp.engine.requests import EngineRequest, TokenLogprob
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.ops.sampling import sample


class SamplerOutput:
    """A sampled token for each row of the logits, and its asynchronous copy to the host."""

    def __init__(
        self,
        logits: Tensor,
        requests: Sequence[EngineRequest],
        indices: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """`requests` and `indices` have an entry for each row. See `sample` for `scores`."""
        vocabulary = logits.shape[1]
        settings = [_settings(request, vocabulary) for request in requests]
        on_device = upload(array("d", itertools.chain(*settings)), logits.device).view(-1, 5)
        most = max(top_k for _, _, top_k, _, _ in settings)
        self.requests = requests
        self.tokens, logprobs = sample(logits, scores, on_device, indices, most)
        listed = min(max(request.sampling.logprobs for request in requests), vocabulary)
        tops = logits.float().log_softmax(-1).topk(listed) if listed else ()
        self._download = Download(self.tokens, logprobs, *tops)

    def wait(self) -> list[TokenLogprob]:
        tokens, logprobs, *tops = self._download.wait()
        likeliest: list[dict[int, float]] = [{} for _ in tokens]
        for row, (values, ids) in enumerate(zip(*tops, strict=True)):
            likeliest[row] = dict(
                zip(ids[: self.requests[row].sampling.logprobs], values, strict=False)
            )
        return list(map(TokenLogprob, tokens, logprobs, likeliest))


class StepOutput:
    """A step's new tokens: for each request, the drafts that it accepted, and one more."""

    def __init__(self, sampled: SamplerOutput, accepted: Tensor) -> None:
        self._sampled, self._accepted = sampled, Download(accepted)

    def wait(self) -> dict[EngineRequest, list[TokenLogprob]]:
        by_request: dict[EngineRequest, list[TokenLogprob]] = {}
        for request, entry in zip(self._sampled.requests, self._sampled.wait(), strict=True):
            by_request.setdefault(request, []).append(entry)
        for entries, count in zip(by_request.values(), *self._accepted.wait(), strict=True):
            del entries[count + 1 :]
        return by_request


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


def _settings(request: EngineRequest, vocabulary: int) -> tuple[float, float, int, float, int]:
    s = request.sampling
    if not s.temperature:
        return 1, 0, 1, 1, 0
    return s.temperature, s.min_p, min(s.top_k or vocabulary, vocabulary), s.top_p, request.seed
