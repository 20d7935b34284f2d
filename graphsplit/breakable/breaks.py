"""Make a call between two graphs, and hand its results on to the second."""

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.analysis.accesses import WriteTracker
from graphsplit.breakable.aliases import AliasCheck, storages_in, storages_kept_by
from graphsplit.breakable.call_sites import line_in_model, model_frames
from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.passed_objects import PassedObjects, checking_containers
from graphsplit.breakable.results import ObservedResult, ResultWatch, SiteFacts
from graphsplit.breakable.resume import MAY_OVERWRITE, JournaledArguments, PrefixCheck, journaling
from graphsplit.breakable.split_points import AutomaticCut, is_python_code, needs_observing
from graphsplit.breakable.survey import Survey
from graphsplit.declarations.context import metadata_fields
from graphsplit.declarations.registry import is_padding_safe
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.bytecode import catches_at
from graphsplit.guards.flatten import items_of, objects_in
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.guards.rebuild import builder
from graphsplit.padding.plan import CallPadding, Counts, PaddedDims
from graphsplit.runtime.eager_call import EagerCall, EagerResult
from graphsplit.runtime.executor import CheckedRun, WarmupRun
from graphsplit.runtime.output_specs import (
    AliasOutput,
    LooseOutput,
    Mismatch,
    ObservedOutputs,
    OutputSpec,
)
from graphsplit.utils.global_modes import Modes, users_modes
from graphsplit.utils.nesting import map_leaves, tensors_in
from graphsplit.utils.op_bodies import DirectBodies
from graphsplit.utils.targets import Target, sole_overload, written_by
from graphsplit.utils.tensors import is_dense, is_ordinary, layout_of, storage_address

_NOT_DENSE = "{} a sparse, nested, quantized or subclassed tensor"
_MAKE_DENSE = "use such tensors inside a split point only."
_KEEP_OUTSIDE = "keep such state in an object that the model holds or is given."


@dataclass
class _Break:
    """One call between graphs."""

    target: Target | None
    """None for a cut that padding needs, which is a plain torch call at the exact size."""
    facts: SiteFacts
    outputs: ObservedOutputs
    given: Sequence[Tensor]
    padding: CallPadding | None
    journaled: JournaledArguments | None = None


class Breaks:
    """Makes the `EagerCall` at each break of one run, and checks that a replay could repeat it."""

    def __init__(
        self,
        executor: CheckedRun,
        model: Callable[..., Any],
        learned: LearnedCuts,
        per_call: dict[int, Any],
        guarded: Collection[int],
        count: Any,
        bucket: Counts,
    ) -> None:
        """`per_call` has, by id, the executor's value for what op bodies get anew on every call.

        `guarded` has the ids of the objects in the model and its arguments. In a padded run,
        `count` is the executor's value for the real token count.
        """
        self._executor, self._learned, self._per_call = executor, learned, per_call
        self._guarded, self._count, self._bucket = guarded, count, bucket
        self._callers_modes = Modes.current()
        self._callers_settings = _torch.precision_choices(), users_modes()
        self._aliases = AliasCheck(executor.accesses)
        self._bodies = DirectBodies()
        self._learns = not executor.records and not bucket
        self._journals = learned.hidden is not None
        executor.counts_writes = self._journals
        inputs = tensors_in(executor.values([*per_call.values()])) if self._journals else []
        self._in_place = {*map(storage_address, inputs)}
        """The storages of the inputs that the run uses where they are."""
        self.results = ResultWatch(learns=self._learns)
        self.prefix = PrefixCheck(executor.accesses) if self._journals and self._learns else None
        self.observed: list[ObservedResult] = []
        self.ops_in_cuts: Counter[Reason] = Counter()
        self.ops_in_graphs = 0
        self.survey = None
        if isinstance(executor, WarmupRun):
            self.survey = Survey(executor, model, self.results, learned.watched, learned.uncut)

    def call(
        self,
        name: str,
        source: str | None,
        target: Target | None,
        function: Any,
        args: Any,
        kwargs: Any,
        padding: CallPadding | None,
    ) -> Any:
        """Make the call, and return its result with the tensors at fixed addresses, and padded."""
        site, given = (name, line_in_model()), tensors_in((args, kwargs))
        facts = self._learned.facts_of(site) if target else SiteFacts(name)
        outputs = self._outputs_for(target, facts, source, given, padding)
        made = _Break(target, facts, outputs, given, padding)
        cut = target if isinstance(target, AutomaticCut) else None
        if self.survey and cut:
            self.survey.begin_cut(cut, site, source, facts)
        if target and self._journals:
            clones = not (self._executor.records or self._learns)
            made.journaled = self._journaled_arguments(target, function, args, kwargs)
            outputs.around = functools.partial(journaling, site, made.journaled, clones=clones)
        try:
            self._check_call_site(made)
            return self._call(made, function, args, kwargs)
        finally:
            if self.survey:
                self.survey.cut_being_made = None

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Note a call that has launched work in a graph."""
        self.ops_in_graphs += 1
        if self.prefix:
            with _torch.without_function_modes():
                self.prefix.launched(function, args, kwargs, result)

    def finish(self, output: Any, copied: Collection[int]) -> None:
        """Check the results of the calls against what followed. `copied` are inputs' storages."""
        executor, survey = self._executor, self.survey
        self.results.finish()
        kept: set[int] = set()
        if self._aliases and self.prefix and isinstance(executor, WarmupRun):
            kept = storages_kept_by(executor.tracer.bodies)  # Before code that has not run joins.
        unseen = survey.unseen_branches() if survey and self._journals else None
        if self._aliases:
            state = storages_in((metadata_fields(), executor.values([*self._per_call.values()])))
            returned = storages_in(output, self._guarded) if self._journals else set()
            inputs, branches = {*copied, *self._in_place}, unseen if self.prefix else None
            for facts, reason in self._aliases.hazards(state, inputs, returned, kept, branches):
                self._reject(facts, reason)
        if self.prefix and unseen:
            for made in self.prefix.endangered_by(unseen):
                if hazard := self._note_obstacle(made, MAY_OVERWRITE):
                    self._reject(made.facts, hazard)
        if survey:
            survey.has_new_facts |= self.results.was_misled or self._aliases.has_new_facts

    def _reject(self, facts: SiteFacts, reason: Reason) -> None:
        """Note a hazard of a call that has ended. Only a run that learns can move the cut."""
        if self.prefix and self.survey:
            self.survey.reject(facts, reason)
        else:
            self._executor.scope.note(reason)

    def _journaled_arguments(
        self, target: Target, function: Any, args: Any, kwargs: Any
    ) -> JournaledArguments:
        given, own = tensors_in((args, kwargs)), self._executor.accesses.own
        made = [
            index
            for index, address in enumerate(map(storage_address, given))
            if address in own and address not in self._in_place
            if not self.results.is_loose(given[index])
        ]
        if is_python_code(target):
            return JournaledArguments(len(given), made, [])
        declared = (
            {*map(id, written_by(op, args, kwargs))} if (op := sole_overload(function)) else ()
        )
        return JournaledArguments(len(given), [], [i for i in made if id(given[i]) in declared])

    def _outputs_for(
        self,
        target: Target | None,
        facts: SiteFacts,
        source: str | None,
        given: Sequence[Tensor],
        padding: CallPadding | None,
    ) -> ObservedOutputs:
        """Return the output specs of a call, which its first result will fill in."""
        self._executor.accesses.note_used(given)
        is_observed = padding and target and needs_observing(target, self._journals)
        may_copy = facts.sometimes_aliases or facts.why_varying or is_observed
        device = self._executor.device.device
        # Only a view of memory that graphs use has one address for good.
        fixed = (x for x in given if x.device == device and not self.results.is_loose(x))
        storages = set() if may_copy and not facts.is_written else {*map(storage_address, fixed)}
        return ObservedOutputs(facts, source, storages, padding, self._bucket)

    def _call(self, made: _Break, function: Any, args: Any, kwargs: Any) -> Any:
        executor, accesses, outputs = self._executor, self._executor.accesses, made.outputs
        storages = {*map(storage_address, made.given)} - {0}
        dense = [*filter(is_dense, made.given)]
        snapshots = [(tensor.shape, tensor.stride(), dict(vars(tensor))) for tensor in dense]
        passed, writes_before, objects = None, len(accesses.writes), objects_in((args, kwargs))
        if made.target and is_python_code(made.target):
            accesses.escaped |= storages
            passed, function, args, kwargs = self._pass_objects(made, function, args, kwargs)
        elif op := sole_overload(function):
            accesses.note_op(op, args, kwargs)
            is_new_site = made.target and self._learns and not made.facts.layouts
            if is_new_site and _torch.fake_has_dynamic_size(op, args, kwargs):
                made.facts.why_varying = hazards.DATA_DEPENDENT
        elif function is F.scaled_dot_product_attention and any(map(self.results.varies, dense)):
            function = _torch.attention_without_cudnn  # cuDNN plans anew for each length.

        tracker = WriteTracker(accesses)
        values, first = self._run(made, tracker, function, args, kwargs)
        assert first is not None
        if not all(map(_matches_snapshot, dense, snapshots)):
            fix = "return a new tensor."
            executor.scope.note(outputs.reason("changes an argument's shape or attributes", fix))
        elif passed and passed.have_changed():
            problem = "changes an object that the model has made in this call"
            executor.scope.note(outputs.reason(problem, _KEEP_OUTSIDE))
        elif not all(map(is_dense, first.tensors)):
            executor.scope.note(outputs.reason(_NOT_DENSE.format("returns"), _MAKE_DENSE))
        elif any(isinstance(guard.value, Number) for guard in first.guards):
            executor.scope.note(outputs.reason("returns a number, which a graph would freeze"))
        elif torch.is_grad_enabled() and any(tensor.grad_fn for tensor in first.tensors):
            executor.scope.note(hazards.GRADIENTS)
        self._check_layout(made, first)
        self._check_resumption(made, first, tracker)

        dims = made.padding.outputs if made.padding else [None] * len(values)
        placed = [*map(self._place, first.tensors, values, outputs.specs, dims)]
        if made.padding:  # An argument that is returned must be the model's own object again.
            placed = [next((x for x in made.given if _is_same_view(x, y)), y) for y in placed]
        self._watch(made, placed)
        if isinstance(made.target, AutomaticCut):
            self.ops_in_cuts[made.target.reason] += tracker.launches
        if made.target and (passed or isinstance(made.target, AutomaticCut)):
            allocated = self.prefix.made if self.prefix else None
            self._aliases.add(made.target, made.facts, outputs, made.given, placed, allocated)
        build = self._builder(made, first, values, objects)
        if build and self._learns and made.target and needs_observing(made.target, self._journals):
            writes = {*accesses.writes[writes_before:]}
            self.observed.append(
                ObservedResult(made.target, first.tensors, build, made.given, writes)
            )
        is_same = all(map(operator.is_, placed, first.tensors)) and not executor.records
        return first.guards[0].value if is_same or build is None else build(placed)

    def _pass_objects(
        self, made: _Break, function: Any, args: Any, kwargs: Any
    ) -> tuple[PassedObjects, Any, Any, Any]:
        """Return the call as it is made, with checks on what captured code has made for it."""
        scope, records = self._executor.scope, self._executor.records
        reason = made.outputs.reason("changes a list, dict or object argument", _KEEP_OUTSIDE)
        note = _raise_capture_error if records else scope.note
        on_change = functools.partial(note, reason)
        function = checking_containers(function, args, kwargs, on_change)
        passed = PassedObjects(args, kwargs, _AnyOf(self._guarded, self._executor.outside_ids))
        if self.survey and not isinstance(made.target, AutomaticCut):
            self.survey.note_passed(x for x in objects_in((args, kwargs)) if id(x) in self._guarded)
        with hazards.inside(scope):  # A tape would hold them for good.
            self.results.note_reads(passed.tensors)
        if isinstance(made.target, AutomaticCut):
            try:
                rebuilt = passed.rebuilding(function, on_change)
                function, args, kwargs = rebuilt if records else (function, args, kwargs)
            except ValueError as error:
                scope.note(made.outputs.reason(f"is given {error}, which is made in this call"))
        return passed, function, args, kwargs

    def _run(
        self, made: _Break, tracker: WriteTracker, function: Any, args: Any, kwargs: Any
    ) -> EagerResult:
        executor = self._executor
        if executor.records:
            modes = Modes.current().since(self._callers_modes)
            call = EagerCall(function, made.outputs, modes, True, made.padding)
            args, kwargs = map_leaves(self._value_of, (args, kwargs))
            return call.run(executor, args, kwargs, self._count)
        # Past the dispatcher, a warm-up run also sees the writes that a body does not declare.
        if not torch.is_grad_enabled():
            function = self._bodies.of(function, args, kwargs)
        is_undeclared = self.prefix and made.target and is_python_code(made.target)

        def tracked(*args: Any, **kwargs: Any) -> Any:
            with tracker.intercept_all() if is_undeclared else tracker.intercept_ops():
                return function(*args, **kwargs)

        call = EagerCall(tracked, made.outputs, Modes(), True, made.padding)
        return call.run(executor, args, kwargs, self._count)

    def _value_of(self, leaf: Any) -> Any:
        """Return the executor's value for one argument of a recorded call."""
        is_input = id(leaf) in self._per_call
        return self._per_call[id(leaf)] if is_input else self._executor.outside(leaf)

    def _check_call_site(self, made: _Break) -> None:
        """Note a hazard if a replay could not make the call as the model makes it here.

        A replay calls the body with dense tensors, under its caller's modes and settings, and
        outside any `try` statement of the model's.
        """
        scope, (precisions, modes) = self._executor.scope, self._callers_settings
        if made.facts.rejection:
            scope.note(made.facts.rejection, is_certain=True)
        if not all(map(is_dense, made.given)):
            scope.note(made.outputs.reason(_NOT_DENSE.format("is given"), _MAKE_DENSE))
        if len(current_modes := users_modes()) > len(modes):
            scope.note(hazards.under_mode(current_modes[-1], made.outputs.source))
        if _torch.precision_choices() != precisions:
            problem = "runs while the model has changed a global setting, such as TF32"
            fix = "change it around the call, or inside the op."
            scope.note(made.outputs.reason(problem, fix))
        if not self._executor.records and (line := _line_inside_try()):
            cause = "the model would catch an error of this op, which a replay could not."
            scope.note(Reason(cause, hazards.CATCH_IN_SPLIT_OP, line))

    def _check_layout(self, made: _Break, first: GuardSet) -> None:
        """Raise a mismatch if a recording gets a result unlike any that a warm-up run has had.

        Captured code could take a path on it that no run has checked.
        """
        if not (self._journals or self._learns) or made.padding or not made.target:
            return
        layouts, structure = made.facts.layouts, hash(made.outputs.structure)
        shapes = {(i, x.shape) for i, x in enumerate(first.tensors) if is_dense(x)}
        if self._learns:
            layouts |= {structure, *shapes}
        elif structure not in layouts:
            raise made.outputs.mismatch(Mismatch.STRUCTURE)
        elif any(not made.facts.is_loose(position) for position, _ in shapes - layouts):
            raise made.outputs.mismatch(Mismatch.SHAPE)

    def _check_resumption(self, made: _Break, first: GuardSet, tracker: WriteTracker) -> None:
        """Note a hazard if an automatic cut's results could vary, and the call not go on."""
        if self.prefix is None or made.journaled is None:
            return
        watched, written = (
            {storage_address(made.given[index]) for index in each} for each in made.journaled[1:]
        )
        journaled = watched - tracker.escaped | written
        self.prefix.called(made.given, first.tensors, tracker.escaped, journaled)
        self.prefix.mark(
            replace(made, given=()),
            made.given if made.target and is_python_code(made.target) else (),
        )
        if reason := self._note_obstacle(made, self.prefix.obstacle):
            self._executor.scope.note(reason)

    def _note_obstacle(self, made: _Break, obstacle: str | None) -> Reason | None:
        """Note why a call could not resume here. Return a hazard if it may have to."""
        made.facts.obstacles.add(obstacle)
        if obstacle and isinstance(made.target, AutomaticCut) and not made.target.has_fixed_results:
            return made.outputs.reason(f"may return other shapes on a later call, and {obstacle}")
        return None

    def _place(self, tensor: Tensor, value: Any, spec: OutputSpec, dims: PaddedDims | None) -> Any:
        """Return what the model gets for one `tensor` of the result."""
        executor = self._executor
        if isinstance(spec, AliasOutput):
            is_padded = dims and spec.view
            return tensor.as_strided(spec.view.shape, tensor.stride()) if is_padded else tensor  # type: ignore[union-attr]
        if dims is not None:  # The eager call has placed it, to add its padding rows.
            return value
        if not isinstance(spec, LooseOutput) and tensor.device == executor.device.device:
            return executor.place(value)
        tensor = executor.leave_unplaced(value)
        if not self._learns:  # Only bodies can use it. Its slot is free once the model drops it.
            self._per_call[id(tensor := tensor.detach())] = value
            weakref.finalize(tensor, self._per_call.pop, id(tensor), None).atexit = False
        return tensor

    def _watch(self, made: _Break, placed: list[Tensor]) -> None:
        """Watch for reads of the new results."""
        results, facts = self.results, made.facts
        storages = {storage_address(tensor) for tensor in placed if tensor.numel()}
        for aliased in (x for x in made.given if storage_address(x) in storages):
            if not results.varies(aliased):
                results.note_reads(aliased)  # What reads the result reads this too.
            elif not facts.why_varying and self.survey:
                facts.note_varying()
                self.survey.has_new_facts = True
        for position, spec in enumerate(made.outputs.specs if made.target else ()):
            if not isinstance(spec, AliasOutput):
                # Reads are told apart by the tensor object.
                if results.has(placed[position]) or any(placed[position] is x for x in made.given):
                    placed[position] = placed[position].detach()
                is_loose = isinstance(spec, LooseOutput)
                results.add(placed[position], facts, position, is_loose=is_loose)
        # A full graph may hold this split point, and its results then have padding rows.
        if made.target and is_padding_safe(made.target) and not facts.why_varying:
            results.note_reads(placed)

    def _builder(
        self, made: _Break, first: GuardSet, values: Sequence[Any], objects: Sequence[Any]
    ) -> Callable[[Sequence[Any]], Any] | None:
        """Return a function that makes the `first` result again, around other tensors."""
        positions = {id(tensor): index for index, tensor in enumerate(first.tensors)}
        new = {id(x) for x, y in zip(first.tensors, values, strict=True) if y is not None}
        try:
            return builder(first.guards[0].value, positions, {*map(id, objects)}, new)
        except ValueError as error:
            self._executor.scope.note(made.outputs.reason(f"returns {error}"))
            return None


class _AnyOf:
    """The union of some containers, without a copy of them."""

    def __init__(self, *parts: Container[Any]) -> None:
        self._parts = parts

    def __contains__(self, item: object) -> bool:
        return any(item in part for part in self._parts)


def _raise_capture_error(reason: Reason) -> None:
    raise CaptureError(reason)


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    if not (is_ordinary(first) and is_ordinary(second) and first.numel()):
        return False
    return first.data_ptr() == second.data_ptr() and layout_of(first) == layout_of(second)


def _matches_snapshot(tensor: Tensor, snapshot: tuple[Any, Any, dict[str, Any]]) -> bool:
    """Whether `tensor` still has this shape and these strides, and no new or changed attribute."""
    shape, strides, attributes = snapshot
    now = dict(items_of(tensor, vars(tensor)))
    are_same = all(name in attributes and attributes[name] is now[name] for name in now)
    return are_same and (tensor.shape, tensor.stride()) == (shape, strides)


def _line_inside_try() -> str | None:
    """Return the model's line that is running inside a `try` with an `except`, if there is one."""
    for frame in model_frames():
        code = frame.f_code
        if origin_of(code.co_filename) is Origin.USER and catches_at(code, frame.f_lasti):
            return f"{code.co_filename}:{frame.f_lineno}"
    return None
