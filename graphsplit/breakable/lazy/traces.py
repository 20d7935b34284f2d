"""Keys that are equal for two calls only if fake tensors would give equal results."""

import copy
import functools
import operator
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphsplit import _torch
from graphsplit.analysis.effects import EffectTracker, cached_effects
from graphsplit.errors import raise_interrupt_behind
from graphsplit.fusion.discovery import Passes
from graphsplit.fusion.rewrite import FusionNotes, FusionSite, run_passes
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import ArgumentTemplate, Slot, map_leaves
from graphsplit.utils.nodes import calls, function_of
from graphsplit.utils.source import calling_from, calling_line, source_of_node
from graphsplit.utils.targets import Target, is_random, sole_overload
from graphsplit.utils.tensors import SYMBOLIC, empty_strided_like, layout_of

_CONSTANTS = {bool, float, complex, str, type(None), type(...)}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class CannotDeferError(Exception):
    """With what stands in the way, unless that is the call itself."""


def call_key(function: Any, arguments: Any, new_inputs: Sequence[Tensor]) -> Hashable:
    layouts = [(key_of((*x.shape, *x.stride())), x.dtype) for x in new_inputs]
    return function, key_of(arguments), *layouts


def key_of(value: Any) -> Any:
    """Of arguments in which slots stand for the tensors."""
    kind = type(value)
    if kind is int:
        return value
    if kind is Slot:
        return kind, value.index
    if kind is tuple:
        return kind, *[item if type(item) is int else key_of(item) for item in value]
    if kind in _CONSTANTS:
        return kind, repr(value)  # 1, 1.0 and True are equal, as are 0.0 and -0.0.
    if isinstance(value, SYMBOLIC):
        return kind, value.node.expr
    if isinstance(value, tuple | list):
        return kind, *map(key_of, value)
    if kind is dict:
        return kind, *map(key_of, value.items())
    if kind is slice:
        return kind, key_of((value.start, value.stop, value.step))
    raise CannotDeferError


class LazySchedule:
    """A graph's calls. Each is made from the line that the user wrote it on."""

    def __init__(self, graph: fx.Graph, notes: FusionNotes) -> None:
        self.notes = notes
        self.ops = {op.name() for node in calls(graph) if (op := sole_overload(node.target))}
        slots: dict[fx.Node, Any] = {node: Slot(index) for index, node in enumerate(graph.nodes)}
        last_user = {x: node for node in graph.nodes for x in (node, *node.all_input_nodes)}

        def arguments(node: fx.Node) -> ArgumentTemplate:
            return ArgumentTemplate(*fx.map_arg((node.args, node.kwargs), slots.__getitem__))

        self.calls: list[tuple[Callable[..., Any], ArgumentTemplate, int, list[int]]] = [
            (
                calling_from(source_of_node(node), function_of(node)),
                arguments(node),
                slots[node].index,
                [slots[x].index for x in (node, *node.all_input_nodes) if last_user[x] is node],
            )
            for node in calls(graph)
        ]
        self._outputs = arguments(graph.output_node()).slots

    def with_leaves(self, convert: Callable[[Any], Any]) -> "LazySchedule":
        """A copy in which the calls' arguments are converted."""
        script = copy.copy(self)
        script.calls = [
            (f, given.mapped(convert), slot, done) for f, given, slot, done in self.calls
        ]
        return script

    def run(self, inputs: Sequence[Tensor], outputs: dict[int, Tensor]) -> None:
        """Fills `outputs`, by position: if a call raises, with those that there are."""
        values = dict(enumerate(inputs))
        try:
            for function, arguments, slot, finished in self.calls:
                values[slot] = function(*arguments.filled(values))
                # A recording reuses pool memory only as early as it is let go here.
                for index in finished:
                    del values[index]
        finally:
            outputs |= {i: values[slot] for i, slot in enumerate(self._outputs) if slot in values}


_MAX_STEPS = 16384
_fake_tensors_lock = threading.RLock()


@dataclass(eq=False)
class TraceNode:
    """One call, and through `before` the run that leads up to it."""

    before: "TraceNode | None" = None
    function: Any = None
    arguments: Any = None
    """Its args and kwargs, with a slot for each tensor."""
    result: Any = None
    """None, a slot, or a sequence of those. An in-place call has its argument's slot."""
    fakes: tuple[Tensor, ...] = ()
    """Of the whole run so far, by number."""
    inputs: tuple[int, ...] = ()
    """The numbers of the run's tensors from outside."""
    source: str | None = None
    following: dict[Hashable, "TraceNode | None"] = field(default_factory=dict)
    """None for a call that cannot be put off."""
    scripts: dict[tuple[Any, ...], LazySchedule] = field(default_factory=dict)
    adopted: set[Hashable] = field(default_factory=set)
    """For the start of a run: the symbolic ones that have been added to it, with their sizes."""

    def script(
        self,
        outputs: tuple[int, ...],
        passes: Passes,
        split_points: Mapping[Hashable, Target],
        allowed: frozenset[FusionSite] | None,
    ) -> LazySchedule:
        key = outputs, allowed, *passes
        if key not in self.scripts:
            effects = cached_effects(split_points.values())
            with _in_private():
                graph = self._graph(outputs)
                notes = run_passes(passes, graph, effects, split_points, allowed)
            self.scripts[key] = LazySchedule(graph, notes)
        return self.scripts[key]

    def _graph(self, outputs: Collection[int]) -> fx.Graph:
        """In the form that the splitter gives Dynamo's graphs."""
        graph, steps = fx.Graph(), [self]
        while steps[-1].before is not None:
            steps.append(steps[-1].before)
        nodes = {number: graph.placeholder(f"input_{number}") for number in self.inputs}
        for number, node in nodes.items():
            node.meta["example_value"] = self.fakes[number]

        def add(step: TraceNode, function: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
            node = graph.call_function(function)
            node.args, node.kwargs = tuple(args), kwargs  # FX warns of symbolic sizes among them.
            path, _, line = (step.source or "").rpartition(":")
            node.meta = {"modes": Modes(), "stack_trace": f'File "{path}", line {line}'}
            node.meta["example_value"] = ArgumentTemplate([result], {}).filled(list(self.fakes))[0][
                0
            ]
            if isinstance(result, Slot):
                nodes.setdefault(result.index, node)
            return node

        for step in reversed(steps[:-1]):
            node = add(
                step, step.function, *ArgumentTemplate(*step.arguments).filled(nodes), step.result
            )
            for index, item in enumerate(step.result if _is_several(step.result) else ()):
                if item is not None:
                    add(step, operator.getitem, (node, index), {}, item)
        graph.output([nodes[number] for number in outputs])
        return graph


class TraceTree:
    """What one model's marked functions have done so far."""

    def __init__(self, mode: _torch.FakeTensorMode | None = None) -> None:
        """With a `mode`, the model itself runs on its fake tensors."""
        self._mode = mode
        self.starts: dict[Hashable, TraceNode] = {}
        self.sharing: dict[Hashable, bool] = {}
        """By a marked function's code and an op, whether one stores to what the other reads."""
        self._step_count = 0

    def start(self, key: Hashable) -> TraceNode:
        if self._step_count > _MAX_STEPS:
            self.starts, self._step_count = {}, 0
        return self.starts.get(key) or self.starts.setdefault(key, TraceNode())

    def adopt(self, symbolic: "TraceTree", sizes: Mapping[Any, Any]) -> None:
        """Take over what holds of its runs at the `sizes`, which must meet its guards."""
        for key, theirs in symbolic.starts.items():
            ours, adoption = self.start(key), (theirs, *sizes.items())
            if adoption not in ours.adopted:
                with _in_private(), torch.inference_mode(False):
                    self._adopt(theirs, ours, functools.partial(_at_sizes, sizes))
                ours.adopted.add(adoption)

    def _adopt(self, theirs: TraceNode, ours: TraceNode, fixed: Callable[[Any], Any]) -> None:
        for (outputs, _, *passes), script in theirs.scripts.items():
            padded = outputs, frozenset(script.notes.sites), *passes
            ours.scripts.setdefault(padded, script.with_leaves(fixed))
        for step in filter(None, theirs.following.values()):
            if (fakes := self._fakes_at(step.fakes, ours.fakes, fixed)) is None:
                continue
            arguments = map_leaves(fixed, step.arguments)
            new_inputs = [fakes[number] for number in step.inputs[len(theirs.inputs) :]]
            if (key := call_key(step.function, arguments, new_inputs)) not in ours.following:
                self._step_count += 1
                ours.following[key] = TraceNode(
                    ours, step.function, arguments, step.result, fakes, step.inputs, step.source
                )
            found = ours.following[key]
            if found and (found.result, len(found.fakes)) == (step.result, len(fakes)):
                self._adopt(step, found, fixed)

    def _fakes_at(
        self, symbolic: Sequence[Tensor], first: Sequence[Tensor], fixed: Callable[[Any], Any]
    ) -> tuple[Tensor, ...] | None:
        """Those that follow the `first` share memory as the symbolic ones do."""
        self._mode = self._mode or _torch.symbolic_mode()
        fakes, storages = [*first], [*map(_torch.storage_id, symbolic)]
        for number, fake in enumerate(symbolic[len(first) :], len(first)):
            if (owner := storages.index(storages[number])) < number:
                base = fakes[owner]
            else:
                count = fixed(fake.untyped_storage().nbytes()) // fake.itemsize
                base = _torch.new_fake(self._mode, count, fake.dtype, fake.device)
            if base.dtype != fake.dtype or not _torch.is_plain_fake(fake):
                return None
            layout = map_leaves(fixed, (fake.shape, fake.stride(), fake.storage_offset()))
            fakes.append(_torch.fake_view(base, *layout))
        return tuple(fakes)

    def examine(
        self,
        step: TraceNode,
        function: Any,
        arguments: Any,
        new_inputs: Sequence[Tensor],
        device: torch.device,
    ) -> TraceNode | None:
        """None if the call cannot be put off."""
        self._mode, self._step_count = self._mode or _torch.symbolic_mode(), self._step_count + 1
        watcher, given = EffectTracker(), ArgumentTemplate(*arguments)
        with _in_private(), torch.inference_mode(False), torch.no_grad():
            try:
                with _torch.fake_execution(self._mode):
                    # Each in memory of its own. `FusionNotes.hold_for` tells where that is not so.
                    fakes = [*step.fakes, *map(empty_strided_like, new_inputs)]
                    # Other runs share the fakes, and the call may change their layout in place.
                    aliases = {number: _torch.alias_of(fakes[number]) for number in given.slots}
                    args, kwargs = given.filled(aliases)
                    with watcher.seeing_ops():
                        result = function(*args, **kwargs)
            except Exception as error:
                raise_interrupt_behind(error)
                return None  # The real call will raise its own error, if it has one.
        effects, inputs = watcher.effects, range(len(step.fakes), len(fakes))
        results = [x for x in (result if _is_several(result) else [result]) if x is not None]
        if (
            not all(type(x) is _torch.FakeTensor and x.layout is torch.strided for x in results)
            or any(
                x.device != device or x.is_conj() or x.is_neg() or x.requires_grad for x in results
            )
            or not (results or effects.launches)
            or free_unbacked_symbols(results)
            or effects.syncs
            or any(map(is_random, watcher.ops))
            or any(_form(alias) != _form(fakes[number]) for number, alias in aliases.items())
        ):
            return None
        # Only an in-place call is sure to hand back its argument. `contiguous` goes by strides,
        # and those of a fake tensor may be off.
        numbers = {id(x): n for n, x in aliases.items() if _torch.storage_id(x) in effects.writes}

        def slot(value: Any) -> Slot | None:
            if value is not None and numbers.setdefault(id(value), len(fakes)) == len(fakes):
                fakes.append(value)
            return None if value is None else Slot(numbers[id(value)])

        result, inputs_so_far = map_leaves(slot, result), (*step.inputs, *inputs)
        return TraceNode(
            step, function, arguments, result, (*fakes,), inputs_so_far, calling_line()
        )


def _at_sizes(sizes: Mapping[Any, Any], leaf: Any) -> Any:
    if isinstance(leaf, torch.Size):
        return torch.Size([_at_sizes(sizes, size) for size in leaf])
    return leaf.node.pytype(leaf.node.expr.xreplace(sizes)) if isinstance(leaf, SYMBOLIC) else leaf


@contextmanager
def _in_private() -> Iterator[None]:
    """Work on fake tensors is for one thread at a time, and no mode of the caller's may see it."""
    with _fake_tensors_lock, _torch.without_modes(lambda _: True):
        yield


def _is_several(result: Any) -> bool:
    return isinstance(result, tuple | list) and not isinstance(result, torch.Size)


def _form(fake: Tensor) -> str:
    return str((layout_of(fake), fake.storage_offset(), _torch.storage_id(fake)))
