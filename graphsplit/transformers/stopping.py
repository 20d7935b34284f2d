"""Tell which rows of `generate` have stopped, without waiting for work that was launched later."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria


class StopTracker:
    """Follows the stopping criteria from token to token.

    The usual ones, a length and tokens that end the text, are checked on the host. That saves seven
    launches for each token.
    """

    def __init__(self, criteria: Any) -> None:
        self._criteria = criteria
        self.has_stopped: Tensor | None = None
        """For each row, on the device. None if no row has."""
        self._ends: set[int] | None = None
        """The tokens that end a text, if the criteria are checked on the host."""
        self._stopped_rows: set[int] = set()
        if all(map(_is_usual, criteria)):
            ends = (x.eos_token_id for x in criteria if type(x) is EosTokenCriteria)
            self._ends = {token for each in ends for token in each.flatten().tolist()}
        lengths = (x.max_length for x in criteria if isinstance(x, MaxLengthCriteria))
        self._longest = min(lengths, default=torch.inf)

    def is_full(self, ids: Tensor) -> bool:
        return ids.shape[1] >= self._longest

    def check(self, ids: Tensor, tokens: Tensor, scores: Any) -> Callable[[], tuple[Tensor, bool]]:
        """Start to check the newest `tokens`.

        The result waits for them, and returns them on the host, and whether every row has stopped.
        """
        if self._ends is not None:
            return functools.partial(self._finish_on_host, _download(tokens), ids)
        stops = self._criteria(ids, scores).bool()
        self.has_stopped = stops if self.has_stopped is None else self.has_stopped | stops
        download = _download(torch.stack([tokens, self.has_stopped]))

        def finish() -> tuple[Tensor, bool]:
            on_host, has_stopped = download()
            return on_host, all(has_stopped.tolist())

        return finish

    def _finish_on_host(self, download: Callable[[], Tensor], ids: Tensor) -> tuple[Tensor, bool]:
        tokens, ends = download(), self._ends or ()
        ended = {row for row, token in enumerate(tokens.tolist()) if token in ends}
        if ended - self._stopped_rows:
            self._stopped_rows |= ended
            flags = torch.tensor(
                [row in self._stopped_rows for row in range(len(ids))], device="cpu"
            )
            self.has_stopped = flags.to(ids.device)
        return tokens, self.is_full(ids) or len(self._stopped_rows) == len(ids)


def _is_usual(criterion: Any) -> bool:
    if type(criterion) is MaxLengthCriteria:  # Past the model's positions, it also logs a warning.
        return criterion.max_length <= (criterion.max_position_embeddings or torch.inf)
    return type(criterion) is EosTokenCriteria


def _download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start copying a tensor to the host. The result waits for that, and not for later work."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        event.synchronize()
        return copy

    return wait
