"""See, in one warm-up run, which calls hold its hazards and which code reads its changing state."""

import dis
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.analysis.attribute_traps import trapping
from graphsplit.analysis.patching import patched_in, unpatched
from graphsplit.breakable.branches import UnseenBranches
from graphsplit.breakable.call_sites import Site, is_in_compiled_code, line_in_model, model_frames
from graphsplit.breakable.describe import call_name
from graphsplit.breakable.results import ResultWatch, SiteFacts
from graphsplit.breakable.split_points import AutomaticCut
from graphsplit.breakable.state_names import (
    StateName,
    could_read,
    is_trapped,
    name_of,
    names_of_attributes,
    read_by,
)
from graphsplit.errors import Reason
from graphsplit.guards.bytecode import CONSTRUCTORS, CodeNames, instructions_of, names_in
from graphsplit.guards.flatten import MISSING, IdentityKey, parts_of_function
from graphsplit.guards.mutations import KEEP_IN_TENSORS
from graphsplit.guards.origins import Origin, origin_of
from graphsplit.guards.tracer import line_of_user, untraced
from graphsplit.runtime.executor import WarmupRun
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.source import OUR_FOLDER
from graphsplit.utils.targets import is_custom_op, sole_overload

_NO_CUT_HELPS = {hazards.GRADIENTS.cause, hazards.REACHES_OUTSIDE[0]}
_NEVER_CUT = CONSTRUCTORS | {"__enter__", "__exit__"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_DEVICE_SYNCS = (torch.cuda.synchronize, torch.accelerator.synchronize, torch.cpu.synchronize)
_WHOLE_MODEL = (
    " No call smaller than the model holds this. If the code is not yours to change, wrap the "
    'modules that it calls, or use `mode="compiled"`.'
)


@dataclass
class Sighting:
    """One hazard, and the cuts of the smallest call that holds it. The whole model has none."""

    reason: Reason
    cuts: list[AutomaticCut]
    is_certain: bool
    """Whether it is known to come on every call."""


class Survey:
    """Listens to one warm-up run."""

    def __init__(
        self,
        run: WarmupRun,
        model: Callable[..., Any],
        results: ResultWatch,
        watched: Collection[StateName],
        uncut: Collection[Site],
    ) -> None:
        self.sightings: list[Sighting] = []
        self.reads: defaultdict[StateName, list[Sighting]] = defaultdict(list)
        """The captured calls that touch each of the `watched` names."""
        self.passed: set[StateName] = set()
        """The attributes that bodies are given or may store to, which the key may not need."""
        self.has_new_facts = False
        self._is_in_a_split_point = False
        self.failed_cuts: set[Site] = set()
        """The cuts that are not enough, and that no call but the model's is around."""
        self._python_cuts: list[tuple[AutomaticCut, SiteFacts]] = []
        self._site_of_cut: Site = "", None
        self.cut_being_made: AutomaticCut | None = None
        self.cuts_made: list[tuple[str | None, SiteFacts]] = []
        """The calling line of each automatic cut that the run has made."""
        self._run, self._model, self._results = run, model, results
        self._watched, self._uncut = watched, uncut

    @property
    def is_stuck(self) -> bool:
        """Whether a hazard is known that no cut would remove."""
        is_nameless = any(name_of(guard) is None for guard, _ in self._run.stores.changed)
        return is_nameless or not all(sighting.cuts for sighting in self.sightings)

    def changed_state(self) -> set[StateName]:
        stores = self._run.stores
        grown = stores.grown if stores.growth in self._run.scope.found else []
        return {*filter(None, map(name_of, [*(guard for guard, _ in stores.changed), *grown]))}

    def is_needed_by_the_model(self, name: StateName) -> bool:
        """Whether code that can be no cut reads this state. A full graph holds any code."""
        return not self._run.is_full_graph and not all(x.cuts for x in self.reads.get(name, ()))

    def reject(self, facts: SiteFacts, reason: Reason) -> None:
        """Note a hazard of a call that has ended. The next run meets it there, and cuts wider."""
        self.has_new_facts |= facts.rejection is None
        facts.rejection = reason
        self._run.scope.found.append(reason)

    def reject_blamed_cuts(self) -> bool:
        """Give up each cut at whose line a hazard was found after the run. Return whether any."""
        blamed = self._run.stores.shared_at | {x.source: x for x in self._run.scope.found}
        rejected = [(x, blamed[line]) for line, x in self.cuts_made if line in blamed]
        rejected = [(facts, reason) for facts, reason in rejected if not facts.rejection]
        for facts, reason in rejected:
            facts.rejection = reason
        return bool(rejected)

    @contextmanager
    def inside_a_split_point(self) -> Iterator[None]:
        """Mark the body of a split point that a full graph holds. No cut is made in one."""
        self._is_in_a_split_point = True
        try:
            yield
        finally:
            self._is_in_a_split_point = False

    def begin_cut(
        self, cut: AutomaticCut, site: Site, source: str | None, facts: SiteFacts
    ) -> None:
        self.cut_being_made, self._site_of_cut = cut, site
        self.cuts_made.append((source, facts))
        if cut.function is not None:
            self._python_cuts.append((cut, facts))

    def note_passed(self, objects: Iterable[Any]) -> None:
        self.passed.update(*map(names_of_attributes, objects))

    def on_hazard(self, reason: Reason, *, is_certain: bool = False) -> None:
        cut = None if reason.cause in _NO_CUT_HELPS else self.cut_being_made
        # A cut that is not enough moves outwards, for the reason that made it needed.
        cuts = self._cuts_around(inspect.currentframe(), cut.reason if cut else reason)
        self.sightings.append(Sighting(reason, cuts, is_certain or cut is not None))
        if cut and not cuts:
            self.failed_cuts.add(self._site_of_cut)
        if reason.cause in _NO_CUT_HELPS:
            self._run.scope.listener = None

    def note_torch_call(
        self, start: int, function: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        """Note the torch call in which the sightings from `start` on were made."""
        sightings = self.sightings[start:]
        causes = {sighting.reason.cause for sighting in sightings}
        returns_tensors = all(isinstance(leaf, Tensor | None) for leaf in leaves(result))
        if not returns_tensors or self._is_in_a_split_point or causes & _NO_CUT_HELPS:
            return
        if is_in_compiled_code():
            return
        is_attention = function is F.scaled_dot_product_attention and args
        sizing = args[:1] if is_attention else tensors_in((args, kwargs))
        varies = hazards.DATA_DEPENDENT in causes or any(map(self._results.varies, sizing))
        if is_custom := (op := sole_overload(function)) is not None and is_custom_op(op):
            with _torch.without_modes(lambda _: True):
                varies |= _torch.fake_has_dynamic_size(op, args, kwargs) is not False
        name, line = call_name(function), line_in_model()
        for sighting in sightings if (name, line) not in self._uncut else ():
            if is_custom or not (varies and sighting.cuts):
                is_fixed = result is None or not varies
                reason = sighting.reason
                cut = AutomaticCut(
                    (function, line), name, reason=reason, has_fixed_results=is_fixed
                )
                sighting.cuts = [cut]

    def finish(self, owned: Collection[StateName]) -> None:
        """Put first among the run's hazards one that no cut would remove, if there is one."""
        run = self._run
        self.passed |= {x for x in map(name_of, run.stores.unread) if x and x.owner}
        found = run.scope.found
        found += [x.reason for name in owned for x in self.reads.get(name, ())[:1]]
        stuck = [sighting.reason for sighting in self.sightings if not sighting.cuts]
        for guard, reason in run.stores.changed:
            name = name_of(guard)
            if name is None or not all(x.cuts for x in self.reads.get(name, ())):
                stuck.insert(0, reason)
                break
        if stuck:
            first, others = stuck[0], [reason for reason in found if reason != stuck[0]]
            if not run.is_full_graph and first.cause not in _NO_CUT_HELPS:
                first = replace(first, fix=first.fix + _WHOLE_MODEL)
            found[:] = [first, *others]

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Listen to the model, which runs in this block."""
        run = self._run
        trapped = [(x.owner, x.name) for x in self._watched if x.owner and is_trapped(x)]
        run.scope.listener = run.tracer.listener = self
        try:
            with trapping(trapped, self._on_attribute):
                yield
        finally:
            run.scope.listener = run.tracer.listener = None

    def unseen_branches(self) -> UnseenBranches:
        """Return what bodies could do on later calls. Call this once the model has returned."""
        try:
            if self._python_cuts:
                self._run.stores.distrust({cut.function for cut, _ in self._python_cuts})
        except Exception:  # What cannot be examined cannot be a cut. The model is not at fault.
            for cut, facts in self._python_cuts:
                self.reject(facts, cut.reason)
        return UnseenBranches(self._run.tracer.bodies)

    def _on_attribute(self, kind: type, name: str, frame: FrameType | None) -> None:
        if frame is None or hazards.current_scope() is not self._run.scope:
            return
        path = frame.f_code.co_filename
        if origin_of(path) is not Origin.IGNORED and not path.startswith(OUR_FOLDER):
            with untraced(), _torch.without_function_modes():
                self._note_read(StateName(kind, name), names_in(frame.f_code), frame)

    def on_native_call(self) -> None:
        self._results.note_unseen_reads()

    def on_compiled_code(self, function: Any) -> None:
        self._results.note_unseen_reads()
        captured = self._run.tracer.captured
        for state in self._watched:
            if state.name in captured.attr_names or state.name in captured.used.lines:
                self._note_read(state, captured.used, inspect.currentframe())

    def on_frame(self, frame: FrameType) -> bool:
        if not self._watched or not could_read(frame.f_code, self._watched):
            return False
        for state in read_by(frame, self._watched):
            self._note_read(state, names_in(frame.f_code), frame)
        return True

    def _note_read(self, state: StateName, used: CodeNames, frame: FrameType | None) -> None:
        name = state.name
        path = f"{state.owner.__name__}.{name}" if state.owner else name
        cause = f"it uses `{path}`, which can change from call to call."
        if store := used.stores.get(name) or used.mutations.get(name):
            cause = f"it changes `{path}`, which a replay would not do."
        reason = Reason(
            cause, KEEP_IN_TENSORS, store or used.lines.get(name) or line_of_user(frame)
        )
        self.reads[state].append(Sighting(reason, self._cuts_around(frame, reason), True))

    def _cuts_around(self, frame: FrameType | None, reason: Reason) -> list[AutomaticCut]:
        """Return the cuts of the innermost running function that can be one."""
        if self._is_in_a_split_point or reason.cause in _NO_CUT_HELPS:
            return []
        for each in self._frames_that_could_be_cut(frame):
            code, function = each.f_code, patched_in(each)
            if function in _DEVICE_SYNCS and self.cut_being_made is None:
                name = f"{function.__module__}.synchronize"
                cuts = [_cut_of(function, None, name, reason, is_fixed=True)]
            else:
                name, module = code.co_qualname.rpartition("<locals>.")[2], _module_of(each)
                cuts = [
                    _cut_of(known, module, name, reason, is_fixed=_returns_none(code))
                    for known in self._run.tracer.captured.functions_of(code)
                    if _runs_in(known, each)
                ]
            if cuts and (name, line_in_model(each.f_back)) not in self._uncut:
                return cuts
        return []

    def _frames_that_could_be_cut(self, frame: FrameType | None) -> Iterator[FrameType]:
        """Yield the frames outside any torch call and inside the model's own, innermost first."""
        frames = [*model_frames(frame)]
        inner = [index for index, each in enumerate(frames) if _is_one_call(each)]
        frames = frames[inner[-1] + 1 if inner else 0 :]
        # A function that is made during the call is another one on the next call.
        local = {id(code) for each in frames for code in names_in(each.f_code).codes}
        for each in frames:
            code, origin = each.f_code, origin_of(each.f_code.co_filename)
            if self._is_the_model(each):
                return
            is_users = origin is Origin.USER and code.co_name not in _NEVER_CUT
            is_module = origin is Origin.TORCH_NN and code.co_name == "forward"
            can_patch = id(code) not in local and not code.co_flags & _SUSPENDS
            if ((is_users or is_module) and can_patch) or patched_in(each):
                yield each

    def _is_the_model(self, frame: FrameType) -> bool:
        model, code = self._model, frame.f_code
        if isinstance(model, nn.Module):
            return code.co_name in ("forward", "__call__") and _module_of(frame) is model
        function = inspect.unwrap(getattr(model, "func", model))
        return code is getattr(function, "__code__", None) or (
            code.co_name == "__call__" and frame.f_locals.get("self") is function
        )


def _cut_of(
    function: Any, module: nn.Module | None, name: str, reason: Reason, *, is_fixed: bool
) -> AutomaticCut:
    key = function, None if module is None else IdentityKey(module)
    return AutomaticCut(key, name, function, reason=reason, has_fixed_results=is_fixed)


def _runs_in(function: Any, frame: FrameType) -> bool:
    """Tell apart the functions that share the frame's code, as a decorator's do, by closure."""
    parts, variables = parts_of_function(unpatched(function)), frame.f_locals
    return all(parts[name] is variables.get(name, MISSING) for name in frame.f_code.co_freevars)


def _is_one_call(frame: FrameType) -> bool:
    """Whether all that runs inside the frame is one torch call, or compiled code."""
    code = frame.f_code
    is_mode = code.co_name in ("__torch_function__", "__torch_dispatch__")
    return (is_mode and code.co_filename.startswith(OUR_FOLDER)) or _torch.is_compiled_call(frame)


def _module_of(frame: FrameType) -> nn.Module | None:
    """Return the module whose method is running in the frame."""
    code = frame.f_code
    first = code.co_varnames[0] if code.co_argcount else ""
    receiver = frame.f_locals.get(first) if first == "self" or code.co_name == "forward" else None
    return receiver if isinstance(receiver, nn.Module) else None


def _returns_none(code: CodeType) -> bool:
    """Whether every path through the code returns None."""
    steps = instructions_of(code)

    def is_none(step: dis.Instruction) -> bool:
        return step.opname.endswith("_CONST") and step.argval is None

    return all(
        is_none(step) or (is_none(before) and not step.is_jump_target)
        for before, step in zip([steps[0], *steps], steps, strict=False)
        if step.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
