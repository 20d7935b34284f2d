"""An uncompiled model, and one call of it: its inputs, its tokens and its state."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from graphsplit.base.contents import Contents
from graphsplit.base.counters import progress
from graphsplit.base.holders import state_of
from graphsplit.base.snapshots import MAX_MODEL_CONTAINER, Snapshots
from graphsplit.base.tracking import Tracked
from graphsplit.breakable.deferring.fuser import Fuser, PassWatch
from graphsplit.breakable.deferring.traces import Traces
from graphsplit.breakable.lessons import Lessons
from graphsplit.breakable.padding_check import PaddingPlan, check_padding
from graphsplit.breakable.points import SplitPoints
from graphsplit.declarations.options import Options
from graphsplit.fusing.discovery import selected_passes
from graphsplit.padding.arguments import TokenArguments

_CPU = torch.device("cpu")


@dataclass(eq=False)
class Model:
    """What is the same for every call."""

    function: Callable[..., Any]
    options: Options
    arguments: TokenArguments
    watch: PassWatch | None = None
    snapshots: Snapshots = field(default_factory=Snapshots)
    traces: Traces = field(default_factory=Traces)
    last_change: str | None = None
    """The path of what the last trial changed. The next one looks for the line that does it."""

    def state(self) -> dict[str, Any]:
        return state_of(self.function)

    def lessons(self, kind_of_call: Hashable) -> Lessons | None:
        """Outside a warm-up, every call is watched in full."""
        if progress.learnt is None:
            return None
        return progress.learnt.setdefault((self, kind_of_call), Lessons())

    def tracked(self) -> Tracked:
        """Its state. A warm-up walks it again only once it has changed."""
        state, learnt = self.state(), {} if progress.learnt is None else progress.learnt
        if self not in learnt or not learnt[self].still_holds_for(state):
            learnt[self] = Tracked(state, MAX_MODEL_CONTAINER)
        return learnt[self]


class ModelCall:
    def __init__(self, model: Model, args: Any, kwargs: Any) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        held: Any = model.function
        if not isinstance(held, nn.Module):
            held = SimpleNamespace(**model.state())  # In an object, tensors are bound by address.
        self.contents = contents = Contents((held, args, kwargs), model.snapshots)
        self.inputs = [*contents.tensors, *contents.weights, *contents.objects]
        self.device = contents.accelerator or _CPU

    @cached_property
    def fuser(self) -> Fuser:
        options = self.model.options
        passes = selected_passes(options.passes)
        return Fuser(self.model.traces, passes, options, self.device, self.model.watch)

    def run(self) -> list[Any]:
        return [[self.fuser.around(self.model.function)(*self.args, **self.kwargs)]]

    def tokens(self, written: Sequence[int]) -> tuple[dict[int, int], int] | None:
        """The token dims by the position of an input, and the count."""
        arguments = self.model.arguments
        positions = {id(tensor): index for index, tensor in enumerate(self.contents.tensors)}
        fixed = () if arguments.are_named else {*written, *self.contents.pinned}
        found = [
            (positions[id(tensor)], dim, tensor.size(dim))
            for tensor, dim in arguments.candidates(self.args, self.kwargs)
            if positions[id(tensor)] not in fixed
        ]
        if not found:
            return None
        count = found[0][2]
        return {index: dim for index, dim, size in found if size == count}, count

    def check_padding(self, token_dims: Mapping[int, int], count: int) -> PaddingPlan:
        return check_padding(
            self.model.function,
            (self.args, self.kwargs),
            {id(self.inputs[index]): dim for index, dim in token_dims.items()},
            count,
            SplitPoints(self.model.options),
            self.fuser,
            self.tracked,
        )

    def tracked(self, args: Any, kwargs: Any) -> Tracked:
        roots = self.model.state() | self.model.arguments.named(args, kwargs)
        return Tracked(roots, MAX_MODEL_CONTAINER)
