"""Breakable mode's side of a call: flatten it, find its padding plan, and run the model."""

import inspect
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.breakable.breaks import Breaks
from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.lazy.region import FusionSites, LazyFuser, ignore_reads
from graphsplit.breakable.lazy.traces import TraceTree
from graphsplit.breakable.outputs import ModelOutputs
from graphsplit.breakable.padding_check import Isolation, check_padding
from graphsplit.breakable.plans import ModelPaddingPlan, PlanCache
from graphsplit.breakable.resume import Journal, Resumption, journal
from graphsplit.breakable.shortcuts import RunShortcuts
from graphsplit.breakable.split_points import SplitPoints
from graphsplit.breakable.splitter import NO_PADDING, Splitter
from graphsplit.declarations import registry
from graphsplit.declarations.context import graphs_for_call, warm_up_memo
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.errors import CaptureError, Reason, mostly_uncaptured
from graphsplit.events import CutsMoved, EventStream, warn
from graphsplit.fusion.discovery import passes_on, selected_passes
from graphsplit.guards.flatten import FlatInputs
from graphsplit.guards.guard_set import GuardSet, ModuleGuards, is_costly, state_of
from graphsplit.guards.mutations import changed, changes_in, undoing
from graphsplit.guards.rebuild import builder
from graphsplit.guards.tracer import untraced
from graphsplit.padding.arguments import TokenArguments, counts_of, padded_axes
from graphsplit.padding.plan import WRITES_TOKENS, Counts, Padding
from graphsplit.runtime.cache import CacheEntry
from graphsplit.runtime.call import FlatCall
from graphsplit.runtime.driver import Driver
from graphsplit.runtime.executor import CheckedRun, WarmupRun
from graphsplit.runtime.full_graph import UNUSUAL_TENSOR
from graphsplit.runtime.interrupts import postponing_interrupts, restoring_after_interrupts
from graphsplit.runtime.output_specs import ResultMismatchError
from graphsplit.utils.global_modes import settings_key, users_modes
from graphsplit.utils.nesting import is_container
from graphsplit.utils.source import calling_line, name_and_line
from graphsplit.utils.tensors import layout_of, padded_layout, storage_address

_CPU = torch.device("cpu")
_MAX_TABLE_SIZE = 16384


class CallTokens(NamedTuple):
    """Where the tokens of a call are."""

    counts: Counts
    axes: Mapping[int, Mapping[int, int]]
    """For each input that is padded, by position, the axis of each of its padded dims."""
    mutated: Sequence[int]
    """The positions of the inputs that the model writes to."""
    key: Hashable
    """The call's key without the token count."""


class _FunctionState:
    """What a function names. Tensors in an object, unlike those in a dict, are static inputs."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        vars(self).update(named)


class BreakableModel:
    """An uncompiled model, with what its calls have shown so far."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        events: EventStream,
        learned: LearnedCuts | None = None,
    ) -> None:
        self.function, self.options, self.events = function, options, events
        self.arguments = TokenArguments(function, options)
        self.traces = TraceTree()
        self.has_run = False
        self.mutated: dict[Hashable, Sequence[int]] = {}
        """The positions of the inputs that the model writes to, by the structure of a call."""
        self.plans: dict[Hashable, PlanCache] = {}
        """The padding plans, by the key of a call without its token count."""
        self.learned = learned or LearnedCuts()
        self.cuts_moved = 0
        self.has_warned_of_cuts = False
        self._module_guards = ModuleGuards(self.learned.hidden)
        self._drivers: dict[torch.device, Driver] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = ModelCall(self, args, kwargs)
        token = None if call.hidden is None else journal.set(deque())
        try:
            return call.driver.run(call)[0][0]  # The one result is a list around the output.
        except ResultMismatchError as error:
            if not error.can_resume:
                raise CaptureError(error.reason) from None
            entries = journal.get()
        finally:
            if token is not None:
                journal.reset(token)
        assert entries is not None
        return call.resume(entries)

    def move_cuts(self) -> None:
        """Put what has been learned into effect: forget all that was keyed or recorded before."""
        self._module_guards = ModuleGuards(self.learned.hidden)
        for driver in [*self._drivers.values()]:
            driver.cache.drop()
        self.cuts_moved += 1
        self.events.emit(CutsMoved())

    def flatten(self, args: Any, kwargs: Any) -> FlatInputs:
        """Flatten the arguments of a call, along with the state that the model holds."""
        state: Any = self.function
        if not isinstance(state, nn.Module):
            state = _FunctionState(state_of(state))
        return FlatInputs((state, args, kwargs), self._module_guards)

    def driver_on(self, device: torch.device) -> Driver:
        """Return the driver for `device`, which is made on first use."""
        if (driver := self._drivers.get(device)) is None:
            borrower = object() if self.options.borrow_outputs else None
            driver = Driver(self.options, device, self.events, borrower)
            driver = self._drivers.setdefault(device, driver)
        return driver

    def guard_set(self) -> GuardSet:
        """Return the guards of the model's state. A warm-up walks it again only after a change."""
        state, memo = state_of(self.function), warm_up_memo()
        memo = {} if memo is None else memo
        key = self, self.learned.hidden
        if key not in memo or not memo[key].still_holds_for(state):
            memo[key] = GuardSet(state, defers=is_costly, hidden=self.learned.hidden)
        return memo[key]


class ModelCall(FlatCall):
    """One call of an uncompiled model. Its inputs are its tensors, weights, and then objects."""

    breaks: Breaks
    """The breaks of its warm-up run or recording."""
    _fused_at: FusionSites | None = None

    def __init__(self, model: BreakableModel, args: Any, kwargs: Any) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self._cuts_moved = model.cuts_moved
        self.hidden = model.learned.hidden
        self.flat = flat = model.flatten(args, kwargs)
        self.inputs = [*flat.tensors, *flat.weights, *flat.objects]
        self.device = flat.accelerator or _CPU
        self.driver = model.driver_on(self.device)
        modes = users_modes()
        default_devices = (*map(_torch.default_device_of, modes),)
        if not flat.is_ordinary:
            self.obstacle = UNUSUAL_TENSOR
        elif None in default_devices:
            self.obstacle = hazards.under_mode(modes[default_devices.index(None)], calling_line())
        elif torch.is_grad_enabled() and any(self.inputs[i].requires_grad for i in flat.non_static):
            self.obstacle = hazards.GRADIENTS
        settings = settings_key(), default_devices, registry.version, self.driver.cache.drops
        # Whether a call can resume after a cut depends on what its graphs hold, and only an
        # unpadded run learns that. So each kind of graph then needs a padding plan of its own.
        kind_of_graphs = self.hidden is not None and graphs_for_call(model.options)
        self._structure = flat.key, settings, self._cuts_moved, kind_of_graphs
        """The call's key without the layouts of its tensors."""
        # Until a real call has shown what the model writes to, nothing is padded.
        has_buckets = model.options.capture_sizes and self.obstacle is None
        mutated = model.mutated.get(self._structure) if has_buckets else None
        self._tokens = None if mutated is None else self.find_tokens(mutated)

    @cached_property
    def fuser(self) -> LazyFuser:
        model = self.model
        with untraced():  # Their own code is no part of the model.
            passes = passes_on(None, selected_passes(model.options.passes))
        points = SplitPoints(model.options, model.learned.cuts, model.learned.uncut)
        return LazyFuser(model.traces, passes, points, self.device, model.events)

    def key(self, padding: Padding | None, is_full_graph: bool) -> Hashable:
        if padding is None or self._tokens is None:
            return self._structure, *map(layout_of, self.flat.tensors)
        return self._tokens.key, padding.plan, padding.bucket

    def static_inputs(self) -> Sequence[int]:
        return self.flat.all_static

    def mutated_inputs(self, padding: Padding | None) -> Sequence[int]:
        return self._tokens.mutated if padding and self._tokens else ()

    def run_eagerly(self) -> Sequence[Any]:
        run = partial(self.fuser.around(self.model.function), *self.args, **self.kwargs)
        return [[restoring_after_interrupts(run)]]

    def resume(self, entries: Journal) -> Any:
        """Return the model's output, after a replay or a recording has stopped part-way."""
        inputs = {storage_address(x) for x in (*self.flat.tensors, *self.flat.weights)}
        resumption = Resumption(
            self.fuser.points, entries, inputs, self.model.learned.outside_written
        )
        fuser = replace(self.fuser, allowed=self._fused_at)
        arguments = fuser.around(self.model.function), self.args, self.kwargs
        return restoring_after_interrupts(resumption.run, *arguments)

    def note_mismatch(self, error: ResultMismatchError) -> None:
        if not self.is_stale:  # Or another thread has met it first, and it would count twice.
            error.site.note_mismatch(error)
            self.model.move_cuts()

    @property
    def is_stale(self) -> bool:
        return self._cuts_moved != self.model.cuts_moved

    def adapt(self, run: WarmupRun, *, is_last_chance: bool) -> bool:
        model, learned, survey = self.model, self.model.learned, self.breaks.survey
        assert survey is not None
        outside = (run.accesses.outside.get(address) for address in {*run.accesses.writes})
        learned.outside_written.update(x for ref in outside if ref and (x := ref()) is not None)
        suspects = learned.suspects
        if learned.learn(survey, is_last_chance=is_last_chance):
            model.move_cuts()
            return True
        return is_last_chance and learned.wants_another_run(suspects)

    # The methods for padding follow. A plan is made right after a warm-up run at the exact size.

    def token_counts(self) -> Counts | None:
        return None if self._tokens is None else self._tokens.counts

    def find_tokens(self, mutated: Sequence[int]) -> CallTokens | None:
        """Return where the tokens are, given the positions of the `mutated` inputs."""
        arguments = self.model.arguments
        positions = {id(tensor): index for index, tensor in enumerate(self.flat.tensors)}
        excluded = () if arguments.are_named else {*mutated, *self.flat.static}
        found = {
            index: (tensor.shape, dims)
            for tensor, dims in arguments.candidates(self.args, self.kwargs)
            if (index := positions[id(tensor)]) not in excluded
        }
        if not found:
            return None
        counts, axes = counts_of([*found.values()]), {}
        layouts: list[Any] = [*map(layout_of, self.flat.tensors)]
        for index, (shape, dims) in found.items():
            if padded := padded_axes(shape, dims, counts):
                sizes = [~padded[dim] if dim in padded else size for dim, size in enumerate(shape)]
                axes[index], layouts[index] = padded, (*sizes, *layouts[index][2:])
        return CallTokens(counts, axes, mutated, (self._structure, *layouts))

    def writes_to(self, tokens: CallTokens) -> bool:
        """Whether an input that would be padded is mutated or static, so that it cannot be."""
        return not tokens.axes.keys().isdisjoint((*tokens.mutated, *self.flat.static))

    def pad(self, counts: Counts, bucket: Counts) -> Padding | Reason | None:
        if (tokens := self._tokens) is None or not tokens.axes:
            return None
        if self.writes_to(tokens):
            return Reason(*WRITES_TOKENS)
        plans = self.model.plans.get(tokens.key)
        found = None if plans is None else plans.find(counts, bucket)
        if found is None or isinstance(found, Reason):
            return found
        self._fused_at = found.plan.sites
        return Padding(found.plan, counts, bucket, self.inputs, found.state)

    def after_warmup(self, run: WarmupRun, entry: CacheEntry | None) -> Reason | None:
        model = self.model
        if not model.has_run:
            model.has_run = True
            warn_unmatched(model.options, run.split_points, [model.function])
        if self.breaks.survey and not self.breaks.survey.sightings:  # No cut is about to move.
            self._warn_if_mostly_uncaptured(self.breaks.ops_in_cuts, self.breaks.ops_in_graphs)
        if entry is None:
            return None
        _add_bounded(model.mutated, self._structure, mutated := self.mutated_in(run))
        self._tokens = tokens = self.find_tokens(mutated)
        if tokens is None or not tokens.axes:
            return None
        bucket = model.options.bucket_for(tokens.counts)
        if bucket is None or self.pad(tokens.counts, bucket) is not None:
            return None
        if (plans := model.plans.get(tokens.key)) is None:
            _add_bounded(model.plans, tokens.key, plans := PlanCache())
        if plans.is_full_for(entry):
            return plans.why_none_holds(entry, tokens.counts)
        plans.add(plan := self.plan_padding(tokens, run), run, entry, tokens.counts)
        if not plan.refusal:
            cuts = self.breaks.ops_in_cuts + Counter(plan.cuts.values())
            self._warn_if_mostly_uncaptured(cuts, self.breaks.ops_in_graphs - len(plan.cuts))
        return None

    def _warn_if_mostly_uncaptured(self, cuts: Counter[Reason], captured: int) -> None:
        model = self.model
        if not model.has_warned_of_cuts and (message := mostly_uncaptured(cuts, max(captured, 0))):
            model.has_warned_of_cuts = True
            warn(message)

    def mutated_in(self, run: WarmupRun) -> list[int]:
        """Return the positions of the tensors that an unpadded warm-up run has written to."""
        writes = set(run.accesses.writes)
        return [i for i, x in enumerate(self.flat.tensors) if storage_address(x) in writes]

    def plan_padding(self, tokens: CallTokens, run: WarmupRun) -> ModelPaddingPlan:
        """Run the model on fake tensors, and undo its changes to any state that `run` has read."""
        assert run.state is not None
        outside, captured = run.state.snapshot(), run.tracer.captured

        @contextmanager
        def isolated(replacements: Mapping[int, Any]) -> Iterator[Isolation]:
            args, kwargs = self._arguments_with(replacements)
            states = [*self._guard_sets(args, kwargs), outside]
            with undoing(states, captured.caches):
                yield Isolation(args, kwargs, states, captured.memos())

        padded = [(self.inputs[index], axes) for index, axes in tokens.axes.items()]
        known = self.fuser, self.model.learned, self.breaks.observed
        arguments = self.model.function, isolated, padded, tokens.counts, *known
        with postponing_interrupts():
            return restoring_after_interrupts(check_padding, *arguments)

    # The methods for a warm-up run or a recording follow.

    def run(
        self, executor: CheckedRun, inputs: Sequence[Any], padding: Padding | None
    ) -> Sequence[Any]:
        function, args, kwargs = self.model.function, self.args, self.kwargs
        axes = self._tokens.axes if padding and self._tokens else {}
        given = self._place_inputs(executor, inputs, axes, padding.bucket if padding else ())
        # Graphs hold none of these, so op bodies get the caller's own on every call.
        per_call = {id(x): inputs[i] for i, x in enumerate(self.inputs) if x is given[i]}
        uses_callers_args = not executor.records and padding is None
        if not uses_callers_args:
            args, kwargs = self._arguments_with(dict(zip(map(id, self.inputs), given, strict=True)))
            objects = self.model.flatten(args, kwargs).objects
            given[len(given) - len(objects) :] = objects
        states = self._guard_sets(args, kwargs)
        executor.add_keyed_state(*states, function=function)

        count = inputs[-1] if padding else None
        guarded = {object_id for state in states for object_id in state.ids}
        bucket, learned = padding.bucket if padding else (), self.model.learned
        self.breaks = Breaks(executor, function, learned, per_call, guarded, count, bucket)
        output = self._run_split(executor, args, kwargs, given, padding)
        if executor.records:
            for guard in (guard for state in states for guard in changes_in(state)):
                executor.scope.note(changed(guard.path, None))
        try:
            outputs = ModelOutputs(
                output,
                given,
                inputs,
                guarded,
                padding.plan.outputs if padding else None,
                axes,
                executor,
                unplaced=per_call,
                borrows=self.model.options.borrow_outputs,
            )
        except ValueError as error:
            fix = NO_PADDING if padding else "return dense tensors, in containers or plain objects."
            cause = f"it returns {error}, which a replay could not make again."
            reason = Reason(cause, fix, name_and_line(function)[1])
            if not uses_callers_args:
                raise CaptureError(reason) from None
            executor.scope.note(reason)
        if uses_callers_args:
            return [[output]]
        return executor.eager(outputs.body(), (count, *outputs.values), {})

    def _place_inputs(
        self, executor: CheckedRun, inputs: Sequence[Any], axes: Mapping[int, Any], bucket: Counts
    ) -> list[Any]:
        """Return what the model gets for each input: tensors at fixed addresses, and padded."""
        given = list(self.inputs)
        for index, tensor in enumerate(self.flat.tensors):
            if index in axes:
                layout = padded_layout(tensor, axes[index], bucket)
                given[index] = executor.place(inputs[index], layout)
            elif tensor.device == executor.device.device:
                given[index] = executor.place(inputs[index])
        return given

    def _run_split(
        self,
        executor: CheckedRun,
        args: Any,
        kwargs: Any,
        given: Sequence[Any],
        padding: Padding | None,
    ) -> Any:
        """Run the model's Python under a `Splitter`, and return its output."""
        options, fuser, breaks = self.model.options, self.fuser, self.breaks
        plan = cast(ModelPaddingPlan, padding.plan) if padding else None
        if padding and plan:
            # What was not fused at a symbolic size has not been checked for padding.
            fuser = replace(fuser, allowed=plan.sites)
            fuser.traces.adopt(plan.traces, plan.sizes_at(padding.bucket))
        kind_of_call = self.model, self._structure, executor.is_full_graph
        shortcuts = RunShortcuts(kind_of_call, executor, given, padding)
        splitter = Splitter(
            executor,
            fuser.points,
            breaks,
            {storage_address(given[index]) for index in self.flat.non_static},
            plan,
            shortcuts.repeats,
            fuser.stop if shortcuts.may_fast_forward and self.hidden is None else None,
        )
        if splitter.log:
            named = self.model.arguments.named(args, kwargs)
            splitter.log.name_inputs(state_of(self.model.function), named)
        noting_path: AbstractContextManager[Any] = nullcontext()
        if isinstance(executor, WarmupRun) and options.capture_sizes and padding is None:
            noting_path = executor.path.recording(inspect.currentframe())
        fuser.on_read = breaks.results.note_reads
        try:
            with noting_path, breaks.survey.listening() if breaks.survey else nullcontext():
                output = splitter.run(fuser.around(self.model.function), args, kwargs)
        except Exception:
            if splitter.log and not splitter.log.is_empty:  # A dump shows how far it got.
                executor.events.emit(splitter.log.steps_found(fuser))
            raise
        finally:
            fuser.on_read = ignore_reads
        executor.conclude()
        if breaks.survey:
            breaks.survey.finish(self.model.learned.owned)
        shortcuts.finish()
        if splitter.log:
            splitter.log.finished(output)
            executor.events.emit(splitter.log.steps_found(fuser))
        return output

    def _arguments_with(self, replacements: Mapping[int, Any]) -> tuple[Any, Any]:
        """Return the args and kwargs in new containers, with the `replacements` for these ids."""
        kept = [x for x in self.inputs if not is_container(x)]
        build = builder((self.args, self.kwargs), {id(x): index for index, x in enumerate(kept)})
        return build([replacements.get(id(x), x) for x in kept])

    def _guard_sets(self, args: Any, kwargs: Any) -> tuple[GuardSet, GuardSet]:
        """Return the guard sets of the model, and of these arguments."""
        model = self.model.guard_set()
        named = self.model.arguments.named(args, kwargs)
        return model, GuardSet(named, opaque=model.ids, hidden=self.hidden)


def _add_bounded(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """Add an entry to `table`, which is cleared whenever it is full."""
    if len(table) >= _MAX_TABLE_SIZE:
        table.clear()
    table[key] = value
