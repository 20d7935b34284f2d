"""Keep the engines of several ranks on the same steps.

Before each step, rank 0 tells the others which requests were added and cancelled. The rest follows
from that, since all ranks have pools of one size and see the same logits. Each rank checks that it
has the same running requests as rank 0.
"""

import collections
import copy
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.interrupts import uninterrupted
from qwen4exp.engine.requests import EngineRequest
from qwen4exp.errors import Qwen4ExpError, RankError
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.parallel import torch_settings
from qwen4exp.parallel.ranks import DistributedRanks
from qwen4exp.settings import Settings


class _StepMessage(NamedTuple):
    changes: list[EngineRequest | int]
    """The requests that were submitted, and the numbers of those that were cancelled."""
    running: list[tuple[int, ...]]
    takes_a_step: bool
    """Whether a step follows. If not, a call of `complete` is over."""
    torch_settings: torch_settings.Values


class _RankEngine(EngineCore):
    ranks: DistributedRanks

    def __init__(self, model: Qwen4Exp, settings: Settings, ranks: DistributedRanks) -> None:
        super().__init__(model, settings, ranks)
        self._changes: list[EngineRequest | int] = []
        weakref.finalize(self, ranks.close)

    def _running(self) -> list[tuple[int, ...]]:
        return [(r.number, r.slot, len(r.tokens), r.tokens[-1]) for r in self.scheduler.running]


class Leader(_RankEngine):
    def submit(self, request: EngineRequest) -> None:
        with uninterrupted():
            super().submit(request)
            self._changes.append(_portable(request))

    def cancel(self, request: EngineRequest) -> None:
        with uninterrupted():
            if request.finish_reason is None:
                self._changes.append(request.number)
            super().cancel(request)

    def step(self) -> list[EngineRequest]:
        with uninterrupted(), self.ranks.fail_together():
            self._broadcast(takes_a_step=True)
            extended = super().step()
            self.ranks.check()
        return extended

    def drain(self) -> None:
        with uninterrupted(), self.ranks.fail_together():
            super().drain()

    def complete(self, requests: Sequence[EngineRequest]) -> Sequence[EngineRequest]:
        try:
            return super().complete(requests)
        finally:
            with uninterrupted():
                self._broadcast(takes_a_step=False)

    def _broadcast(self, takes_a_step: bool) -> None:
        changes, self._changes = self._changes, []
        self.ranks.send(
            _StepMessage(changes, self._running(), takes_a_step, torch_settings.current())
        )


class Follower(_RankEngine):
    def follow(self) -> Iterator[EngineRequest]:
        """Take rank 0's steps until its call of `complete` is over. Yield each new request."""
        unfinished: weakref.WeakValueDictionary[int, EngineRequest] = weakref.WeakValueDictionary()
        with self.ranks.fail_together():
            while True:
                message: _StepMessage = self.ranks.receive()
                torch_settings.adopt(message.torch_settings)
                for change in message.changes:
                    if isinstance(change, EngineRequest):
                        self.submit(unfinished.setdefault(change.number, change))
                        yield change
                    elif request := unfinished.get(change):
                        self.cancel(request)
                if self._running() != message.running:
                    raise Qwen4ExpError(
                        "it has chosen other tokens than rank 0. Give all ranks the same kind of "
                        "GPU and the same versions."
                    )
                if not message.takes_a_step:
                    return self.drain()
                self.step()

    def follow_to_the_end(self) -> None:
        """Take rank 0's steps until it ends. If it fails, this process exits."""
        with suppress(RankError):
            while True:
                collections.deque(self.follow(), maxlen=0)

    def complete(self, requests: Sequence[EngineRequest]) -> Sequence[EngineRequest]:
        """Under torchrun, each rank's script makes the same call, and gets rank 0's results."""
        followed = [*self.follow()]
        if [*map(_inputs_of, followed)] != [*map(_inputs_of, requests)]:
            raise Qwen4ExpError(
                f"rank {self.ranks.rank} was given other prompts or settings than rank 0. Under "
                "torchrun, all ranks run one model: make the same calls on each. For a model of "
                "its own on each, pass tensor_parallel_size=1."
            )
        if any(request.finish_reason == "cancelled" for request in followed):
            raise Qwen4ExpError("the call was interrupted on rank 0.")
        return followed


def _inputs_of(request: EngineRequest) -> tuple[Any, ...]:
    tensors = request.prompt.embeddings, request.prompt.positions
    values = [None if tensor is None else tensor.tolist() for tensor in tensors]
    images = [each.patches.digest for each in request.prompt.placeholders]
    return request.prompt.token_ids, values, images, request.prompt.cache_salt, request.sampling


def _portable(request: EngineRequest) -> EngineRequest:
    """Return a copy to send to other ranks, with its tensors on the CPU and without its matcher."""
    sent, tensors = copy.copy(request), {}
    for name in ("embeddings", "positions"):
        if (tensor := getattr(request.prompt, name)) is not None:
            tensors[name] = tensor.detach().to("cpu", copy=True)
    sent.prompt, sent.matcher = dataclasses.replace(request.prompt, **tensors), None
    return sent
