"""Cache the deferred calls of marked functions as a tree of traces.

A trace is the sequence of torch calls from one flush to the next, and a path from a root of the
tree. Each is run on fake tensors, and rewritten by the passes, only once. A trace numbers its
tensors as they come: each input when it is first used, and every result.
"""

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
    """A call must run at once. The message says why, unless the cause is the call itself."""


def call_key(function: Any, arguments: Any, new_inputs: Sequence[Tensor]) -> Hashable:
    """Return a key that is equal for two calls only if fake tensors would give equal results."""
    layouts = [(key_of((*x.shape, *x.stride())), x.dtype) for x in new_inputs]
    return function, key_of(arguments), *layouts


def key_of(value: Any) -> Any:
    """Return a key for arguments that have slots for their tensors, or raise CannotDeferError."""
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
    """The calls of a trace as the passes have left them. Each is made from the user's own line."""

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
        """Each call's function, arguments and result slot, and the slots to free after it."""
        self._outputs = arguments(graph.output_node()).slots

    def with_leaves(self, convert: Callable[[Any], Any]) -> "LazySchedule":
        """Return a copy in which `convert` is applied to each leaf of the calls' arguments."""
        schedule = copy.copy(self)
        schedule.calls = [
            (f, arguments.mapped(convert), slot, finished)
            for f, arguments, slot, finished in self.calls
        ]
        return schedule

    def run(self, inputs: Sequence[Tensor], outputs: dict[int, Tensor]) -> None:
        """Make the calls and fill `outputs`, by position. If one raises, fill in those so far."""
        values = dict(enumerate(inputs))
        try:
            for function, arguments, slot, finished in self.calls:
                values[slot] = function(*arguments.filled(values))
                # A recording reuses pool memory only as early as it is freed here.
                for index in finished:
                    del values[index]
        finally:
            outputs |= {i: values[slot] for i, slot in enumerate(self._outputs) if slot in values}


_MAX_NODES = 16384
_fake_tensors_lock = threading.RLock()


@dataclass(eq=False)
class TraceNode:
    """One deferred call. Through its `parent`, it stands for the trace that ends in that call."""

    parent: "TraceNode | None" = None
    function: Any = None
    arguments: Any = None
    """Its args and kwargs, with a slot for each tensor."""
    result: Any = None
    """Its result: None, a slot, or a sequence of those. In-place calls have an argument's slot."""
    fakes: tuple[Tensor, ...] = ()
    """The fake tensors of the whole trace so far, by number."""
    inputs: tuple[int, ...] = ()
    """The numbers of the trace's inputs."""
    source: str | None = None
    children: dict[Hashable, "TraceNode | None"] = field(default_factory=dict)
    """The calls that have come next, by `call_key`. None marks one that cannot be deferred."""
    schedules: dict[tuple[Any, ...], LazySchedule] = field(default_factory=dict)
    adopted: set[Hashable] = field(default_factory=set)
    """In a root, the symbolic roots whose traces have been added to it, each with its sizes."""

    def schedule(
        self,
        outputs: tuple[int, ...],
        passes: Passes,
        split_points: Mapping[Hashable, Target],
        allowed: frozenset[FusionSite] | None,
    ) -> LazySchedule:
        """Return the schedule that computes the tensors numbered `outputs`. It is cached."""
        key = outputs, allowed, *passes
        if key not in self.schedules:
            effects = cached_effects(split_points.values())
            with _isolated_fake_work():
                graph = self._graph(outputs)
                notes = run_passes(passes, graph, effects, split_points, allowed)
            self.schedules[key] = LazySchedule(graph, notes)
        return self.schedules[key]

    def _graph(self, outputs: Collection[int]) -> fx.Graph:
        """Return the trace as an FX graph, in the form that compiled mode gives the passes."""
        graph, trace = fx.Graph(), [self]
        while trace[-1].parent is not None:
            trace.append(trace[-1].parent)
        nodes = {number: graph.placeholder(f"input_{number}") for number in self.inputs}
        for number, node in nodes.items():
            node.meta["example_value"] = self.fakes[number]

        def add(call: TraceNode, function: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
            node = graph.call_function(function)
            node.args, node.kwargs = tuple(args), kwargs  # FX warns of symbolic sizes among them.
            path, _, line = (call.source or "").rpartition(":")
            node.meta = {"modes": Modes(), "stack_trace": f'File "{path}", line {line}'}
            (value,), _ = ArgumentTemplate([result], {}).filled(list(self.fakes))
            node.meta["example_value"] = value
            if isinstance(result, Slot):
                nodes.setdefault(result.index, node)
            return node

        for call in reversed(trace[:-1]):
            node = add(
                call, call.function, *ArgumentTemplate(*call.arguments).filled(nodes), call.result
            )
            for index, item in enumerate(call.result if _is_sequence(call.result) else ()):
                if item is not None:
                    add(call, operator.getitem, (node, index), {}, item)
        graph.output([nodes[number] for number in outputs])
        return graph


class TraceTree:
    """The traces that one model's marked functions have made so far."""

    def __init__(self, mode: _torch.FakeTensorMode | None = None) -> None:
        """With a `mode`, the model itself runs on its fake tensors."""
        self._mode = mode
        self.roots: dict[Hashable, TraceNode] = {}
        self.sharing: dict[Hashable, bool] = {}
        """Whether either stores to what the other reads, by a marked function's code and an op."""
        self._node_count = 0

    def root_for(self, key: Hashable) -> TraceNode:
        """Return the root for `key`. A tree that has grown too large is cleared first."""
        if self._node_count > _MAX_NODES:
            self.roots, self._node_count = {}, 0
        return self.roots.get(key) or self.roots.setdefault(key, TraceNode())

    def adopt(self, symbolic: "TraceTree", sizes: Mapping[Any, Any]) -> None:
        """Copy in the traces of a `symbolic` tree at the `sizes`, which must meet its guards."""
        for key, symbolic_root in symbolic.roots.items():
            root, adoption = self.root_for(key), (symbolic_root, *sizes.items())
            if adoption not in root.adopted:
                with _isolated_fake_work(), torch.inference_mode(False):
                    self._adopt(symbolic_root, root, functools.partial(_at_sizes, sizes))
                root.adopted.add(adoption)

    def _adopt(
        self, symbolic: TraceNode, concrete: TraceNode, at_sizes: Callable[[Any], Any]
    ) -> None:
        for (outputs, _, *passes), schedule in symbolic.schedules.items():
            padded_key = outputs, frozenset(schedule.notes.sites), *passes
            concrete.schedules.setdefault(padded_key, schedule.with_leaves(at_sizes))
        for child in filter(None, symbolic.children.values()):
            if (fakes := self._fakes_at(child.fakes, concrete.fakes, at_sizes)) is None:
                continue
            arguments = map_leaves(at_sizes, child.arguments)
            new_inputs = [fakes[number] for number in child.inputs[len(symbolic.inputs) :]]
            if (key := call_key(child.function, arguments, new_inputs)) not in concrete.children:
                self._node_count += 1
                concrete.children[key] = TraceNode(
                    concrete,
                    child.function,
                    arguments,
                    child.result,
                    fakes,
                    child.inputs,
                    child.source,
                )
            found = concrete.children[key]
            if found and (found.result, len(found.fakes)) == (child.result, len(fakes)):
                self._adopt(child, found, at_sizes)

    def _fakes_at(
        self, symbolic: Sequence[Tensor], first: Sequence[Tensor], at_sizes: Callable[[Any], Any]
    ) -> tuple[Tensor, ...] | None:
        """Return the `symbolic` fakes at concrete sizes, or None if one cannot be made.

        `first` has those that exist already. The rest share memory as the symbolic ones do.
        """
        self._mode = self._mode or _torch.symbolic_mode()
        fakes, storages = [*first], [*map(_torch.storage_id, symbolic)]
        for number, fake in enumerate(symbolic[len(first) :], len(first)):
            if (owner := storages.index(storages[number])) < number:
                base = fakes[owner]
            else:
                count = at_sizes(fake.untyped_storage().nbytes()) // fake.itemsize
                base = _torch.new_fake(self._mode, count, fake.dtype, fake.device)
            if base.dtype != fake.dtype or not _torch.is_plain_fake(fake):
                return None
            layout = map_leaves(at_sizes, (fake.shape, fake.stride(), fake.storage_offset()))
            fakes.append(_torch.fake_view(base, *layout))
        return tuple(fakes)

    def trace_call(
        self,
        parent: TraceNode,
        function: Any,
        arguments: Any,
        new_inputs: Sequence[Tensor],
        device: torch.device,
    ) -> TraceNode | None:
        """Run a call on fake tensors, and return its node, or None if it cannot be deferred."""
        self._mode, self._node_count = self._mode or _torch.symbolic_mode(), self._node_count + 1
        tracker, template = EffectTracker(), ArgumentTemplate(*arguments)
        with _isolated_fake_work(), torch.inference_mode(False), torch.no_grad():
            try:
                with _torch.fake_execution(self._mode):
                    # Inputs are assumed not to alias. `FusionNotes.hold_for` checks real ones.
                    fakes = [*parent.fakes, *map(empty_strided_like, new_inputs)]
                    # Other traces share the fakes, and the call may change their layout in place.
                    aliases = {number: _torch.alias_of(fakes[number]) for number in template.slots}
                    args, kwargs = template.filled(aliases)
                    with tracker.intercept_ops():
                        result = function(*args, **kwargs)
            except Exception as error:
                raise_interrupt_behind(error)
                return None  # The real call will raise its own error, if it has one.
        effects, inputs = tracker.effects, range(len(parent.fakes), len(fakes))
        results = [x for x in (result if _is_sequence(result) else [result]) if x is not None]
        if (
            not all(type(x) is _torch.FakeTensor and x.layout is torch.strided for x in results)
            or any(
                x.device != device or x.is_conj() or x.is_neg() or x.requires_grad for x in results
            )
            or not (results or effects.launches)
            or free_unbacked_symbols(results)
            or effects.syncs
            or any(map(is_random, tracker.ops))
            or any(
                _layout_text(alias) != _layout_text(fakes[number])
                for number, alias in aliases.items()
            )
        ):
            return None
        # Only an in-place call is sure to hand back its argument. `contiguous` goes by strides,
        # and those of a fake tensor may be off.
        numbers = {id(x): n for n, x in aliases.items() if _torch.storage_id(x) in effects.writes}

        def slot(value: Any) -> Slot | None:
            if value is not None and numbers.setdefault(id(value), len(fakes)) == len(fakes):
                fakes.append(value)
            return None if value is None else Slot(numbers[id(value)])

        result, inputs_so_far = map_leaves(slot, result), (*parent.inputs, *inputs)
        return TraceNode(
            parent, function, arguments, result, (*fakes,), inputs_so_far, calling_line()
        )


def _at_sizes(sizes: Mapping[Any, Any], leaf: Any) -> Any:
    """Return `leaf` with the `sizes` in place of its symbols."""
    if isinstance(leaf, torch.Size):
        return torch.Size([_at_sizes(sizes, size) for size in leaf])
    return leaf.node.pytype(leaf.node.expr.xreplace(sizes)) if isinstance(leaf, SYMBOLIC) else leaf


@contextmanager
def _isolated_fake_work() -> Iterator[None]:
    """Let one thread at a time work on fake tensors, hidden from the caller's modes."""
    with _fake_tensors_lock, _torch.without_modes(lambda _: True):
        yield


def _is_sequence(result: Any) -> bool:
    return isinstance(result, tuple | list) and not isinstance(result, torch.Size)


def _layout_text(fake: Tensor) -> str:
    """Return text that changes if the tensor's layout or storage does."""
    return str((layout_of(fake), fake.storage_offset(), _torch.storage_id(fake)))
