"""An uncompiled model, and one call of it: its inputs, its tokens and its state."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from graphsplit.base.counters import progress
from graphsplit.base.nesting import is_container
from graphsplit.breakable.deferring.fuser import Fuser, PassWatch
from graphsplit.breakable.deferring.traces import Traces
from graphsplit.breakable.lessons import Lessons
from graphsplit.breakable.padding_check import Isolation, PaddingPlan, check_padding
from graphsplit.breakable.points import SplitPoints
from graphsplit.declarations.options import Options
from graphsplit.fusion.discovery import selected_passes
from graphsplit.guards.flatten import FlatInputs
from graphsplit.guards.guard_set import GuardSet, ModuleGuards, is_costly, state_of
from graphsplit.guards.mutations import undoing
from graphsplit.guards.rebuild import builder
from graphsplit.padding.arguments import TokenArguments
from graphsplit.runtime.interrupts import postponing_interrupts, restoring_after_interrupts
from graphsplit.runtime.trial import Trial

_CPU = torch.device("cpu")


@dataclass(eq=False)
class Model:
    """What is the same for every call."""

    function: Callable[..., Any]
    options: Options
    arguments: TokenArguments
    watch: PassWatch | None = None
    modules: ModuleGuards = field(default_factory=ModuleGuards)
    traces: Traces = field(default_factory=Traces)

    def state(self) -> dict[str, Any]:
        return state_of(self.function)

    def lessons(self, kind_of_call: Hashable) -> Lessons | None:
        """Outside a warm-up, every call is watched in full."""
        if progress.learnt is None:
            return None
        return progress.learnt.setdefault((self, kind_of_call), Lessons())

    def guard_set(self) -> GuardSet:
        """Its state. A warm-up walks it again only once it has changed."""
        state, learnt = self.state(), {} if progress.learnt is None else progress.learnt
        if self not in learnt or not learnt[self].still_holds_for(state):
            learnt[self] = GuardSet(state, defers=is_costly)
        return learnt[self]


class ModelCall:
    def __init__(self, model: Model, args: Any, kwargs: Any) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        held: Any = model.function
        if not isinstance(held, nn.Module):
            held = SimpleNamespace(**model.state())  # In an object, tensors are bound by address.
        self.contents = contents = FlatInputs((held, args, kwargs), model.modules)
        self.inputs = [*contents.tensors, *contents.weights, *contents.objects]
        self.device = contents.accelerator or _CPU

    @cached_property
    def fuser(self) -> Fuser:
        options = self.model.options
        passes = selected_passes(options.passes)
        return Fuser(self.model.traces, passes, options, self.device, self.model.watch)

    def run(self) -> list[Any]:
        run = partial(self.fuser.around(self.model.function), *self.args, **self.kwargs)
        return [[restoring_after_interrupts(run)]]

    def tokens(self, written: Sequence[int]) -> tuple[dict[int, int], int] | None:
        """The token dims by the position of an input, and the count."""
        arguments = self.model.arguments
        positions = {id(tensor): index for index, tensor in enumerate(self.contents.tensors)}
        fixed = () if arguments.are_named else {*written, *self.contents.static}
        found = [
            (positions[id(tensor)], dim, tensor.size(dim))
            for tensor, dim in arguments.candidates(self.args, self.kwargs)
            if positions[id(tensor)] not in fixed
        ]
        if not found:
            return None
        count = found[0][2]
        return {index: dim for index, dim, size in found if size == count}, count

    def with_tensors(self, stand_ins: Mapping[int, Any]) -> tuple[Any, Any]:
        """Returns its args and kwargs in new containers, with the stand-ins for these ids."""
        kept = [x for x in self.inputs if not is_container(x)]
        build = builder((self.args, self.kwargs), {id(x): index for index, x in enumerate(kept)})
        return build([stand_ins.get(id(x), x) for x in kept])

    def guard_sets(self, args: Any, kwargs: Any) -> tuple[GuardSet, GuardSet]:
        """Returns those of the model, and of these arguments."""
        model = self.model.guard_set()
        return model, GuardSet(self.model.arguments.named(args, kwargs), opaque=model.ids)

    def check_padding(self, token_dims: Mapping[int, int], count: int, trial: Trial) -> PaddingPlan:
        """What the run changes is put back, of all the state that the `trial` has read."""
        assert trial.state is not None
        assert trial.tracer is not None
        outside, captured = trial.state.snapshot(), trial.tracer.captured

        @contextmanager
        def isolated(stand_ins: Mapping[int, Any]) -> Iterator[Isolation]:
            args, kwargs = self.with_tensors(stand_ins)
            states = [*self.guard_sets(args, kwargs), outside]
            with undoing(states, captured.caches):
                yield Isolation(args, kwargs, states, captured.memos())

        tokens = [(self.inputs[index], dim) for index, dim in token_dims.items()]
        points = SplitPoints(self.model.options)
        given = self.model.function, isolated, tokens, count, points, self.fuser
        with postponing_interrupts():
            return restoring_after_interrupts(check_padding, *given)
