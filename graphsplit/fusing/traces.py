"""Runs of torch calls, as a tree: each is examined on fake tensors, and rewritten, only once.

A run numbers its tensors as they come: those from outside when first used, and all results.
"""

import functools
import itertools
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
from graphsplit.arguments import Arguments, Slot
from graphsplit.fusing.discovery import Passes
from graphsplit.fusing.notes import Notes
from graphsplit.fusing.rewriting import Rewriting
from graphsplit.modes import Modes
from graphsplit.source import calling_from, calling_line, source_of_node
from graphsplit.splitting.effects import EffectWatcher, effects_of
from graphsplit.splitting.nodes import calls, function_of
from graphsplit.targets import Target, sole_overload
from graphsplit.tensors import layout_of, map_leaves

_fake_tensors_lock = threading.RLock()


@dataclass(eq=False)
class Step:
    """One call, and through `before` the run that leads up to it."""

    before: "Step | None" = None
    function: Any = None
    arguments: Any = None
    """Its args and kwargs, with a slot for each tensor."""
    result: Any = None
    """None, a slot, or a sequence of those. A call that hands back an argument has its slot."""
    fakes: tuple[Tensor, ...] = ()
    """Of the whole run so far, by number."""
    inputs: tuple[int, ...] = ()
    """The numbers of the run's tensors from outside."""
    source: str | None = None
    following: dict[Hashable, "Step | None"] = field(default_factory=dict)
    """None for a call that cannot be put off."""
    scripts: dict[Hashable, "Script"] = field(default_factory=dict)

    def examine(
        self,
        function: Any,
        arguments: Any,
        new_inputs: Sequence[Tensor],
        mode: _torch.FakeTensorMode,
        device: torch.device,
    ) -> "Step | None":
        """None if the call cannot be put off."""
        watcher, given = EffectWatcher(), Arguments(*arguments)
        with _in_private(), torch.inference_mode(False), torch.no_grad():
            try:
                with _torch.fake_execution(mode):
                    fakes = [*self.fakes, *map(_fake_like, new_inputs)]
                    # Other runs share the fakes, and the call may change their layout in place.
                    aliases = {number: fakes[number].detach() for number in given.slots}
                    args, kwargs = given.filled(aliases)
                    with watcher.seeing_ops():
                        result = function(*args, **kwargs)
            except Exception:
                return None  # The real call will raise its own error, if it has one.
        effects, inputs = watcher.effects, range(len(self.fakes), len(fakes))
        results = [x for x in (result if _is_several(result) else [result]) if x is not None]
        if (
            not all(type(x) is _torch.FakeTensor and x.layout is torch.strided for x in results)
            or any(x.device != device or x.is_conj() or x.is_neg() for x in results)
            or not (results or effects.launches)
            or free_unbacked_symbols(results)
            or effects.syncs
            or any(torch.Tag.nondeterministic_seeded in op.tags for op in watcher.ops)
            or any(_form(alias) != _form(fakes[number]) for number, alias in aliases.items())
        ):
            return None
        numbers = {id(alias): number for number, alias in aliases.items()}

        def slot(value: Any) -> Slot | None:
            if value is not None and numbers.setdefault(id(value), len(fakes)) == len(fakes):
                fakes.append(value)
            return None if value is None else Slot(numbers[id(value)])

        result, inputs_so_far = map_leaves(slot, result), (*self.inputs, *inputs)
        return Step(self, function, arguments, result, (*fakes,), inputs_so_far, calling_line())

    def script(
        self, outputs: tuple[int, ...], passes: Passes, split_points: Mapping[Hashable, Target]
    ) -> "Script":
        key = outputs, *passes
        if key not in self.scripts:
            composites = any(target.is_aten_op for target in split_points.values())
            effects = functools.cache(functools.partial(effects_of, composites=composites))
            with _in_private():
                graph = self._graph(outputs)
                notes = Rewriting.apply(passes, graph, effects, split_points)
            self.scripts[key] = Script(graph, notes)
        return self.scripts[key]

    def _graph(self, outputs: Collection[int]) -> fx.Graph:
        """In the form that the splitter gives Dynamo's graphs."""
        graph, steps = fx.Graph(), [self]
        while steps[-1].before is not None:
            steps.append(steps[-1].before)
        nodes = {number: graph.placeholder(f"input_{number}") for number in self.inputs}
        for number, node in nodes.items():
            node.meta["example_value"] = self.fakes[number]

        def add(step: Step, function: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
            node = graph.call_function(function)
            node.args, node.kwargs = tuple(args), kwargs  # FX warns of symbolic sizes among them.
            path, _, line = (step.source or "").rpartition(":")
            node.meta = {"modes": Modes(), "stack_trace": f'File "{path}", line {line}'}
            node.meta["example_value"] = Arguments([result], {}).filled(list(self.fakes))[0][0]
            if isinstance(result, Slot):
                nodes.setdefault(result.index, node)
            return node

        for step in reversed(steps[:-1]):
            node = add(step, step.function, *Arguments(*step.arguments).filled(nodes), step.result)
            for index, item in enumerate(step.result if _is_several(step.result) else ()):
                if item is not None:
                    add(step, operator.getitem, (node, index), {}, item)
        graph.output([nodes[number] for number in outputs])
        return graph


class Script:
    """A graph's calls. Each is made from the line that the user wrote it on."""

    def __init__(self, graph: fx.Graph, notes: Notes) -> None:
        self.notes = notes
        self.ops = {op.name() for node in calls(graph) if (op := sole_overload(node.target))}
        slots: dict[fx.Node, Any] = {node: Slot(index) for index, node in enumerate(graph.nodes)}
        last_user = {x: node for node in graph.nodes for x in (node, *node.all_input_nodes)}

        def arguments(node: fx.Node) -> Arguments:
            return Arguments(*fx.map_arg((node.args, node.kwargs), slots.__getitem__))

        self._calls: list[tuple[Callable[..., Any], Arguments, int, list[int]]] = [
            (
                calling_from(source_of_node(node), function_of(node)),
                arguments(node),
                slots[node].index,
                [slots[x].index for x in (node, *node.all_input_nodes) if last_user[x] is node],
            )
            for node in calls(graph)
        ]
        self._outputs = arguments(graph.output_node())

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(itertools.count(), inputs))
        for function, arguments, slot, finished in self._calls:
            values[slot] = function(*arguments.filled(values))
            # A recording reuses pool memory only as early as it is let go here.
            for index in finished:
                del values[index]
        return self._outputs.filled(values)[0][0]


@contextmanager
def _in_private() -> Iterator[None]:
    """Work on fake tensors is for one thread at a time, and no mode of the caller's may see it."""
    with _fake_tensors_lock, _torch.without_modes(lambda _: True):
        yield


def _is_several(result: Any) -> bool:
    return isinstance(result, tuple | list) and not isinstance(result, torch.Size)


def _form(fake: Tensor) -> str:
    return str((layout_of(fake), fake.storage_offset(), _torch.storage_id(fake)))


def _fake_like(tensor: Tensor) -> Tensor:
    """In memory of its own. `Notes.hold_for` tells where that is not so."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
