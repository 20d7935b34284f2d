"""Choose each request's next token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.engine.requests import Request
from qwen4exp.engine.transfers import Download, upload
from qwen4exp.ops.sampling import sample


class Choice(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float]


class Choices:
    """Made on the device, without waiting for it. `tokens` can feed the next step at once.

    Log-probabilities are the model's own, before temperature, top-k and top-p.
    """

    def __init__(self, logits: Tensor, requests: Sequence[Request]) -> None:
        vocabulary = logits.shape[1]
        settings = [_settings(request, vocabulary) for request in requests]
        on_device, most = (
            upload(settings, logits.device, torch.float64),
            max(s[1] for s in settings),
        )
        self.requests, (self.tokens, logprobs) = requests, sample(logits, on_device, most)
        listed = min(max(request.sampling.logprobs for request in requests), vocabulary)
        tops = logits.float().log_softmax(-1).topk(listed) if listed else ()
        self._download = Download(self.tokens, logprobs, *tops)

    def wait(self) -> list[Choice]:
        tokens, logprobs, *tops = self._download.wait()
        likeliest: list[dict[int, float]] = [{} for _ in tokens]
        for row, (values, ids) in enumerate(zip(*tops, strict=True)):
            likeliest[row] = dict(
                zip(ids[: self.requests[row].sampling.logprobs], values, strict=False)
            )
        return list(map(Choice, tokens, logprobs, likeliest))


def _settings(request: Request, vocabulary: int) -> tuple[float, int, float, float]:
    s = request.sampling
    if not s.temperature:
        return 1, 1, 1, 0
    return s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, request.random.random()
