"""Choose each request's next token."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from qwen4exp.engine.requests import Request
from qwen4exp.engine.transfers import Download, upload
from qwen4exp.ops.sampling import sample


class Choice(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float]


class Choices:
    """One for each row, made on the device without waiting for it.

    Log-probabilities are the model's own, before temperature, top-k and top-p.
    """

    def __init__(self, logits: Tensor, requests: Sequence[Request], indices: Tensor) -> None:
        """`requests` and `indices` have an entry for each row."""
        vocabulary = logits.shape[1]
        settings = [_settings(request, vocabulary) for request in requests]
        on_device = upload(array("d", itertools.chain(*settings)), logits.device).view(-1, 4)
        most = max(top_k for _, top_k, _, _ in settings)
        self.requests, (self.tokens, logprobs) = requests, sample(logits, on_device, indices, most)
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


class Outcome:
    """A step's new tokens: for each request, the drafts that it accepted, and one more."""

    def __init__(self, choices: Choices, accepted: Tensor) -> None:
        self._choices, self._accepted = choices, Download(accepted)

    def wait(self) -> dict[Request, list[Choice]]:
        by_request: dict[Request, list[Choice]] = {}
        for request, choice in zip(self._choices.requests, self._choices.wait(), strict=True):
            by_request.setdefault(request, []).append(choice)
        for choices, count in zip(by_request.values(), *self._accepted.wait(), strict=True):
            del choices[count + 1 :]
        return by_request


def _settings(request: Request, vocabulary: int) -> tuple[float, int, float, int]:
    s = request.sampling
    if not s.temperature:
        return 1, 1, 1, 0
    return s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, request.seed
