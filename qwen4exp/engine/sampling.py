"""Choose each request's next token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.engine.requests import Request


class Choice(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float]


def choose(logits: Tensor, requests: Sequence[Request]) -> list[Choice]:
    """Log-probabilities are the model's own, before temperature, top-k and top-p."""
    logits = logits.float()
    tokens = logits.argmax(-1)
    if drawing := [row for row, request in enumerate(requests) if request.sampling.temperature]:
        tokens[drawing] = _draw(logits[drawing], [requests[row] for row in drawing])

    logprobs = logits.log_softmax(-1)
    tops: list[dict[int, float]] = [{} for _ in requests]
    if most := max(request.sampling.logprobs for request in requests):
        values, ids = (part.tolist() for part in logprobs.topk(min(most, logits.shape[1])))
        for row, request in enumerate(requests):
            tops[row] = dict(zip(ids[row][: request.sampling.logprobs], values[row], strict=False))
    return list(
        map(Choice, tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), tops)
    )


def _draw(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """By the inverse of the cumulative distribution, which takes one random number a token."""
    vocabulary = logits.shape[1]
    settings = [
        (s.temperature, min(s.top_k or vocabulary, vocabulary), s.top_p, request.random.random())
        for request in requests
        for s in [request.sampling]
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=logits.device)
    temperature, top_k, top_p, uniform = columns.split(1, dim=1)

    logits, order = logits.sort(descending=True, stable=True)
    mass = ((logits - logits[:, :1]) / temperature).exp().cumsum(-1)

    def reaching(share: Tensor, last: Tensor) -> Tensor:
        """The first rank at which the mass reaches that share of the mass up to rank `last`."""
        return torch.searchsorted(mass, share * mass.gather(1, last)).minimum(last)

    return order.gather(1, reaching(uniform, reaching(top_p, top_k.long() - 1)))[:, 0]
