"""The calls of `graphsplit::project` in a graph, as the passes read and rewrite them."""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.edit import NearMissError
from graphsplit_passes.shapes import shape_of, size_of

MAX_TOKENS = 16
"""Beyond one tile of the tensor cores, cuBLAS is as fast."""
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Formula = tuple[Any, ...]
"""A pointwise expression: the name of a function, and then its arguments, which are formulas.

Its leaves are `("product", weight)`, `("operand", tensor)` and `("number", value)`.
"""


def map_tensors(formula: Formula, change: Callable[[str, Any], Any]) -> Formula:
    """Return the formula with `change(kind, tensor)` for each weight and operand."""
    name, *arguments = formula
    if name in ("product", "operand"):
        return name, change(name, *arguments)
    if name == "number":
        return name, *arguments
    return name, *(map_tensors(argument, change) for argument in arguments)


def tensors_of(formulas: Iterable[Formula], kind: str) -> list[Any]:
    """Return the distinct weights, if `kind` is "product", or else the distinct operands."""
    found: dict[str, dict[Any, None]] = {"product": {}, "operand": {}}
    for formula in formulas:
        map_tensors(formula, lambda name, tensor: found[name].setdefault(tensor))
    return [*found[kind]]


@functools.cache
def parse(text: str) -> tuple[Formula, ...]:
    """Return the op's formulas, in which each tensor is its index in an argument of the op."""
    return tuple(map_tensors(formula, lambda _, index: index) for formula in json.loads(text))


class Norm(NamedTuple):
    """An RMSNorm, or a LayerNorm if it `centers`, that multiplies by `offset + gain`."""

    gain: Any
    shift: Any
    offset: float
    eps: float
    centers: bool


@dataclass(frozen=True)
class Launch:
    """The arguments of one call. Each tensor is a node, and each formula makes one result."""

    x: fx.Node
    formulas: Sequence[Formula]
    choices: fx.Node | None = None
    norm: Norm | None = None

    @classmethod
    def of(cls, call: fx.Node) -> "Launch":
        arguments: Any = call.args
        x, weights, operands, text, choices, *norm = arguments
        tensors = {"product": weights, "operand": operands}
        formulas = [map_tensors(each, lambda kind, i: tensors[kind][i]) for each in parse(text)]
        return cls(x, formulas, choices, Norm(*norm) if norm else None)

    def insert(self, rewriting: Rewriting, before: fx.Node) -> list[fx.Node]:
        """Add the call, and return the node of each result."""
        tensors = {kind: tensors_of(self.formulas, kind) for kind in ("product", "operand")}
        numbered = [map_tensors(x, lambda kind, t: tensors[kind].index(t)) for x in self.formulas]
        arguments = (
            self.x,
            *tensors.values(),
            json.dumps(numbered),
            self.choices,
            *(self.norm or ()),
        )
        call = rewriting.insert(project_op(), arguments, {}, before)
        return [
            rewriting.insert(operator.getitem, (call, index), {}, before)
            for index in range(len(self.formulas))
        ]


def project_op() -> Any:
    return torch.ops.graphsplit.project.default


def results_of(call: fx.Node) -> list[fx.Node]:
    """Return the node of each of a launch's results. No pass erases one alone."""
    return sorted(call.users, key=lambda item: item.args[1])  # type: ignore[arg-type,return-value]


def substitute(rewriting: Rewriting, old: Sequence[fx.Node], new: Sequence[fx.Node]) -> None:
    """Have each new node stand for an old one, and erase the old ones and what only they used."""
    for node, replacement in zip(old, new, strict=True):
        rewriting.replace(node, replacement)
    pending = dict.fromkeys(old)
    while pending:
        node, _ = pending.popitem()
        # A launch's results go all at once, or not at all.
        is_result = any(x.target is project_op() for x in node.all_input_nodes)
        is_free = node.target is project_op() or (not is_result and rewriting.is_pure(node))
        if not node.users and (node in old or is_free):
            pending |= dict.fromkeys(node.all_input_nodes)
            rewriting.graph.erase_node(node)


def nodes_between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """Yield `first` and the nodes after it, up to but not including `last`."""
    while first is not last:
        yield first
        first = first.next


def check_movable(rewriting: Rewriting, call: fx.Node, place: fx.Node) -> None:
    """Raise NearMissError unless a launch can be made at `place` instead, within its piece."""
    for node in nodes_between(*sorted([call, place])):
        if rewriting.is_split_point(node):
            raise NearMissError(f"the split point `{usual_name(node)}` lies in between.", node)
    for read in call.all_input_nodes:
        check_unchanged(rewriting, read, call, place)


def check_unchanged(rewriting: Rewriting, read: fx.Node, first: fx.Node, last: fx.Node) -> None:
    """Raise NearMissError unless `read` is the same just before each of these two nodes."""
    for node in nodes_between(*sorted([first, last])):
        if rewriting.writes_to(node, read):
            raise NearMissError(f"`{usual_name(node)}` writes to an input in between.", node)


def check_reads(rewriting: Rewriting, calls: Sequence[fx.Node], place: fx.Node) -> None:
    """Raise NearMissError unless these calls, in order, would give the same result at `place`."""
    for node in nodes_between(calls[0], place):
        if node not in calls and not rewriting.is_pure(node):
            for read in {x for call in calls for x in (call, *call.all_input_nodes) if x < node}:
                check_unchanged(rewriting, read, node, node.next)


def reshaped(rewriting: Rewriting, node: fx.Node, shape: Sequence[Any], before: fx.Node) -> fx.Node:
    """Return `node` in this shape, whose sizes are numbers or expressions."""
    if shape_of(rewriting.value(node)) == tuple(shape):
        return node
    return rewriting.insert(torch.reshape, (node, sizes_for(rewriting, shape, before)), {}, before)


def sizes_for(rewriting: Rewriting, shape: Sequence[Any], blamed: fx.Node) -> list[Any]:
    """Return the sizes to give to `reshape`: numbers, inputs of the graph, and at most one -1."""
    known = {}
    if sum(not isinstance(size, int) for size in shape) > 1:
        inputs = rewriting.graph.find_nodes(op="placeholder")
        known = {size_of(n): x for x in inputs if isinstance(n := rewriting.value(x), torch.SymInt)}
    sizes = [size if isinstance(size, int) else known.get(size, -1) for size in shape]
    if sizes.count(-1) > 1:
        raise NearMissError(f"it needs a reshape to {[*shape]}, which are no inputs.", blamed)
    return sizes
