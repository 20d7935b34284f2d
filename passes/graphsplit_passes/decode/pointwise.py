"""The pass that makes the pointwise calls after a projection its epilogue.

That covers a bias, an activation, SwiGLU, GeGLU and the residual add, but there is no list of them.
The ops that the calls run are translated into a formula, which the kernel evaluates in float32.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from graphsplit.passes import OpCall, Rewriting, usual_name
from graphsplit_passes.decode.launches import (
    Formula,
    Launch,
    check_movable,
    check_unchanged,
    map_tensors,
    project_op,
    reshaped,
    results_of,
    sizes_for,
    tensors_of,
)
from graphsplit_passes.decode.samples import tensor_inputs
from graphsplit_passes.edit import NearMissError, second_user
from graphsplit_passes.kernels.launch import constexpr_function, device_function, tl
from graphsplit_passes.kernels.tiles import at, read_float
from graphsplit_passes.shapes import is_dense, numel_of, shape_of, size_of, strides_of, tensors_in

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "erf": torch.erf,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
}
_COPIES = {"_to_copy", "alias", "clone", "detach"}
# These bound the search, and the registers that a program needs.
_MAX_NODES, _MAX_TERMS, _MAX_PRODUCTS = 48, 96, 2


def fuse_epilogues(rewriting: Rewriting) -> None:
    for call in rewriting.calls_of(project_op()):
        _Followers(rewriting, call).fuse()


@dataclass(frozen=True)
class _Columns:
    """Some columns of a launch's result, or of an operand."""

    node: fx.Node
    columns: range

    def part(self, columns: slice) -> "_Columns":
        return _Columns(self.node, self.columns[columns])


class _Followers:
    """The calls that are pointwise in one launch's results, each with its formula.

    A "product" in these formulas is some columns of a result, and not yet a weight.
    """

    def __init__(self, rewriting: Rewriting, call: fx.Node) -> None:
        self._rewriting, self._call, self._results = rewriting, call, results_of(call)
        self._like = rewriting.value(self._results[0])
        self._rows = numel_of(self._like) // shape_of(self._like)[-1]
        self._formulas: dict[fx.Node, Formula | None] = {
            node: ("product", _Columns(node, range(rewriting.value(node).shape[-1])))
            for node in self._results
        }
        """A call that splits a tensor into a tuple has None."""
        self._miss: NearMissError | None = None
        pending = {user for node in self._results for user in node.users}
        while pending and len(self._formulas) < _MAX_NODES:
            pending.remove(node := min(pending))
            try:
                self._formulas[node] = self._formula_of(node)
                # What a launch reads must be stored, so the residual stream is not followed on.
                if not any(user.target is project_op() for user in node.users):
                    pending.update(node.users)
            except NearMissError as miss:
                self._miss = self._miss or (miss if miss.reason else None)

    def _formula_of(self, node: fx.Node) -> Formula | None:
        """Translate a call. Raise NearMissError, with no reason if it is not pointwise at all."""
        rewriting, value = self._rewriting, self._rewriting.value(node)
        if not tensors_in(value) or node.op == "output" or rewriting.is_split_point(node):
            raise NearMissError("", node)
        inputs = tensor_inputs(rewriting, node)
        if rewriting.is_pure(node) and rewriting.shares_memory(node, inputs[0]):
            if inputs[0] not in self._formulas:
                raise NearMissError("", node)
            return self._view(node) if isinstance(value, Tensor) else None
        if not isinstance(value, Tensor) or not self._has_the_rows(value):
            raise NearMissError("", node)
        ops: list[OpCall] = []
        try:
            args, kwargs = rewriting.value((node.args, node.kwargs))
            result = rewriting.rerun(node, args, kwargs, lambda _, more: ops.extend(more))
        except ValueError:
            raise NearMissError("", node) from None
        if not all(_name_of(op) in _TRANSLATED for op in ops):
            raise NearMissError("", node)
        known = {id(rewriting.value(x)): self._argument(x, node) for x in inputs}
        for op in ops:
            known[id(op.result)] = self._translated(op, known, node)
        if id(result) not in known or str(known[id(result)]).count("('") > _MAX_TERMS:
            raise NearMissError("", node)
        if not rewriting.is_pure(node):
            self._check_in_place(node)
        return known[id(result)]

    def _has_the_rows(self, value: Tensor) -> bool:
        width = shape_of(value)[-1] if value.dim() else None
        return isinstance(width, int) and width > 0 and numel_of(value) == self._rows * width

    def _view(self, node: fx.Node) -> Formula:
        """Return the formula of a view that has the same rows, and all or some of the columns."""
        view, (base, *_) = self._rewriting.value(node), node.all_input_nodes
        while self._formulas[base] is None:
            base, *_ = base.all_input_nodes
        whole, formula = self._rewriting.value(base), self._formulas[base]
        assert formula is not None
        if view is whole:
            return formula
        if view.dtype == whole.dtype and self._has_the_rows(view) and is_dense(whole):
            width, count = shape_of(whole)[-1], shape_of(view)[-1]
            start = size_of(view.storage_offset() - whole.storage_offset())
            step = size_of(view.stride(-1)) if count > 1 else 1
            rows = [size for size in shape_of(view)[:-1] if size != 1]
            wanted = [width * math.prod(rows[dim + 1 :]) for dim in range(len(rows))]
            is_fixed = isinstance(start, int) and isinstance(step, int) and step > 0
            if is_fixed and strides_of(view)[: len(rows)] == wanted:
                columns = slice(start, start + (count - 1) * step + 1, step)
                if start >= 0 and columns.stop <= width:
                    return map_tensors(formula, lambda _, leaf: self._part(leaf, columns))
        raise NearMissError("", node)

    def _part(self, leaf: _Columns, columns: slice) -> _Columns:
        is_broadcast = len(leaf.columns) == 1 and leaf.node not in self._results
        return leaf if is_broadcast else leaf.part(columns)

    def _argument(self, node: fx.Node, user: fx.Node) -> Formula:
        """Return the formula for one of the tensors that a pointwise call reads."""
        value, result = self._rewriting.value([node, user])
        shape, wanted = shape_of(value) or (1,), shape_of(result)
        has_all_rows = numel_of(value) == self._rows * shape[-1]
        if formula := self._formulas.get(node):
            if shape[-1] == wanted[-1]:
                return formula
        elif value.device == result.device and value.dtype in self._dtypes:
            if has_all_rows or numel_of(value) == shape[-1]:
                return "operand", _Columns(node, range(shape[-1]))
        else:
            raise NearMissError(f"`{usual_name(user)}` reads a tensor of another kind.", user)
        raise NearMissError(f"`{usual_name(user)}` broadcasts in a way that it cannot.", user)

    @property
    def _dtypes(self) -> tuple[torch.dtype, ...]:
        return self._like.dtype, torch.float32

    def _translated(self, op: OpCall, known: Mapping[int, Formula], node: fx.Node) -> Formula:
        def plain(value: Any) -> Any:
            if isinstance(value, Tensor):
                return known[id(value)]
            return number(value) if type(value) in (int, float) else value

        name = usual_name(node)
        if op.result.dtype not in self._dtypes or op.result.device != self._like.device:
            raise NearMissError(f"`{name}` gives {op.result.dtype} on {op.result.device}.", node)
        try:
            formula = _TRANSLATED[_name_of(op)](**{k: plain(x) for k, x in op.arguments.items()})
            tensors_of([formula], "product")  # It raises for a symbolic number.
        except (KeyError, TypeError, ValueError):
            raise NearMissError(f"`{name}` has arguments that the kernel lacks.", node) from None
        return formula

    def _check_in_place(self, node: fx.Node) -> None:
        """Raise NearMissError unless nothing else sees the tensor that the call writes to."""
        rewriting = self._rewriting
        aliases = [x for x in self._formulas if rewriting.shares_memory(x, node)]
        if not aliases:
            reason = (
                f"`{usual_name(node)}` works in place on an operand. Assign its result instead."
            )
            raise NearMissError(reason, node)
        if any(len(self._users(alias)) > 1 for alias in aliases):
            reason = f"`{usual_name(node)}` works in place on a tensor that has other users."
            raise NearMissError(reason, node)

    def _users(self, node: fx.Node) -> list[fx.Node]:
        return [x for x in node.users if x.users or not self._rewriting.is_pure(x)]

    def _ancestors(self, end: fx.Node) -> list[fx.Node]:
        found = [end]
        for node in found:
            found += [x for x in node.all_input_nodes if x in self._formulas and x not in found]
        return found

    def _epilogues(self) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
        """Yield each node that one result could stand for, with its calls, the longest first."""
        for end, formula in sorted(self._formulas.items(), reverse=True):
            value = self._rewriting.value(end)
            if formula is None or formula[0] == "product" or value.dtype != self._like.dtype:
                continue
            # A user of a part of a tensor could reach the rest, as `as_strided` does.
            if size_of(value.untyped_storage().nbytes()) != numel_of(value) * value.itemsize:
                continue
            nodes = self._ancestors(end)
            others = [user for node in nodes[1:] for user in self._users(node) if user not in nodes]
            columns = [(x.node, c) for x in tensors_of([formula], "product") for c in x.columns]
            is_once = len(columns) == len({*columns})
            if others:
                self._miss = second_user("a value on the way", others[0])
            elif (
                is_dense(value)
                and is_once
                and len(tensors_of([formula], "product")) <= _MAX_PRODUCTS
            ):
                yield end, nodes

    def fuse(self) -> None:
        """Replace the launch by one that has the epilogues too, or note why there are none."""
        chosen: dict[fx.Node, list[fx.Node]] = {}
        place = self._call
        for end, nodes in self._epilogues():
            if all({*nodes}.isdisjoint(taken) for taken in chosen.values()):
                try:
                    place = self._place_for(chosen | {end: nodes})
                    chosen[end] = nodes
                except NearMissError as miss:
                    self._miss = miss
        if chosen:
            self._rewriting.note_fusion(max(chosen))
            self._substitute(chosen, place)
        elif self._miss:
            self._rewriting.note_near_miss(self._call, self._miss.reason, self._miss.blocker)

    def _kept(self, chosen: Mapping[fx.Node, Sequence[fx.Node]]) -> list[fx.Node]:
        """Return the nodes that the new launch's results stand for."""
        taken = {node for nodes in chosen.values() for node in nodes}
        return [*(result for result in self._results if result not in taken), *sorted(chosen)]

    def _place_for(self, chosen: Mapping[fx.Node, Sequence[fx.Node]]) -> fx.Node:
        """Return the node that the new launch goes before: the first with every operand ready."""
        rewriting, call = self._rewriting, self._call
        reads = [
            (operand, node)
            for nodes in chosen.values()
            for node in nodes
            for operand in tensor_inputs(rewriting, node)
            if operand not in self._formulas and operand is not call
        ]
        place = max([call, *(operand.next for operand, _ in reads)])
        while place.target is operator.getitem and place is not call:
            place = place.next  # The items of a tuple stay beside the call that makes it.
        for end in self._kept(chosen):
            sizes_for(rewriting, shape_of(rewriting.value(end)), end)
            if early := [user for user in end.users if user < place]:
                raise NearMissError("an operand is computed after a result's first use.", early[0])
        check_movable(rewriting, call, place)
        for operand, reader in reads:
            check_unchanged(rewriting, operand, reader, place)
        return place

    def _substitute(self, chosen: Mapping[fx.Node, Sequence[fx.Node]], place: fx.Node) -> None:
        rewriting, launch = self._rewriting, Launch.of(self._call)
        own = dict(zip(self._results, launch.formulas, strict=True))

        def columns_of(node: fx.Node, columns: range, dim: int) -> fx.Node:
            shape = shape_of(rewriting.value(node))
            if not shape or shape[dim] in (1, len(columns)):
                return node
            part = slice(columns.start, columns[-1] + 1, columns.step)
            index = (..., part, *[slice(None)] * (-1 - dim))
            return rewriting.insert(operator.getitem, (node, index), {}, place)

        def expanded(formula: Formula) -> Formula:
            """Put the launch's own formula, with a view of its weight, in place of each product."""
            name, *arguments = formula
            if name == "product":
                if (leaf := arguments[0]) not in products:
                    products[leaf] = map_tensors(
                        own[leaf.node],
                        lambda kind, x: columns_of(
                            x, leaf.columns, -2 if kind == "product" else -1
                        ),
                    )
                return products[leaf]
            if name == "operand":
                return name, columns_of(arguments[0].node, arguments[0].columns, -1)
            return formula if name == "number" else (name, *map(expanded, arguments))

        products: dict[_Columns, Formula] = {}
        kept = self._kept(chosen)
        formulas = [expanded(self._formulas[node] or ()) for node in kept]
        results = replace(launch, formulas=formulas).insert(rewriting, place)
        new = [
            reshaped(rewriting, result, shape_of(rewriting.value(node)), place)
            for node, result in zip(kept, results, strict=True)
        ]
        inner = sorted({x for nodes in chosen.values() for x in nodes[1:]} - {*self._results})
        for node, replacement in zip(kept, new, strict=True):
            rewriting.replace(node, replacement)
        # Some of these work in place, so they would not count as unused.
        for node in sorted([*inner, *chosen, *self._results], reverse=True):
            for unused in [*node.users]:
                rewriting.graph.erase_node(unused)
            rewriting.graph.erase_node(node)
        rewriting.graph.erase_node(self._call)


def _name_of(op: OpCall) -> str:
    return op.name.removeprefix("aten::").removesuffix("_")


def number(value: float) -> Formula:
    return "number", float(value)


def _scaled(formula: Formula, factor: Formula) -> Formula:
    return formula if factor == number(1) else ("mul", formula, factor)


def _divided(self: Formula, other: Formula, rounding_mode: str | None = None) -> Formula:
    if rounding_mode is not None:
        raise ValueError
    return "div", self, other


def _power(self: Formula, exponent: Formula) -> Formula:
    square = "mul", self, self
    return {number(1): self, number(2): square, number(3): ("mul", square, self)}[exponent]


def _clamped(self: Formula, min: Formula | None = None, max: Formula | None = None) -> Formula:
    above = self if min is None else ("maximum", self, min)
    return above if max is None else ("minimum", above, max)


def _gelu(self: Formula, approximate: str) -> Formula:
    if approximate == "none":
        curve = "erf", _scaled(self, number(0.5**0.5))
    else:
        cubic = "add", self, _scaled(_power(self, number(3)), number(0.044715))
        curve = "tanh", _scaled(cubic, number((2 / torch.pi) ** 0.5))
    return "mul", _scaled(self, number(0.5)), ("add", curve, number(1))


def _plainly(name: str) -> Callable[..., Formula]:
    return lambda **arguments: (name, *arguments.values())


# The formula of each aten op, from those of its arguments, by their names in its schema.
_TRANSLATED: dict[str, Callable[..., Formula]] = {
    **{name: _plainly(name) for name in FUNCTIONS},
    **dict.fromkeys(_COPIES, lambda self, **_: self),
    "add": lambda self, other, alpha: ("add", self, _scaled(other, alpha)),
    "sub": lambda self, other, alpha: ("sub", self, _scaled(other, alpha)),
    "rsub": lambda self, other, alpha: ("sub", other, _scaled(self, alpha)),
    "neg": lambda self: _scaled(self, number(-1)),
    "reciprocal": lambda self: ("div", number(1), self),
    "relu": lambda self: _clamped(self, number(0)),
    "hardtanh": lambda self, min_val, max_val: _clamped(self, min_val, max_val),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamped),
    "div": _divided,
    "pow": _power,
    "gelu": _gelu,
}


def evaluated(formula: Formula, tensors: Mapping[str, Sequence[Tensor]]) -> Tensor:
    """Return the formula's value. `tensors` has the "product"s and "operand"s, in float32."""
    name, *arguments = formula
    if name == "number":
        return tensors["product"][0].new_full((), arguments[0])
    if name in tensors:
        return tensors[name][arguments[0]]
    return FUNCTIONS[name](*(evaluated(argument, tensors) for argument in arguments))


def steps_of(formula: Formula) -> list[Formula]:
    """Return a step for each distinct term. A function's arguments are earlier steps' indices."""
    steps: dict[Formula, int] = {}

    def index_of(term: Formula) -> int:
        name, *arguments = term
        step = (name, *map(index_of, arguments)) if name in FUNCTIONS else term
        return steps.setdefault(step, len(steps))

    index_of(formula)
    return [*steps]


@constexpr_function
def code_of(name: str) -> int:
    """Return the number by which a kernel knows a kind of step. Its tuples can hold no string."""
    return int.from_bytes(name[:3].encode())  # No two names start alike.


@device_function
def load_operands(steps: tl.tuple, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return each step's operand, or else a zero. They arrive while the weights are streamed."""
    operands: tl.tuple = ()
    for index in tl.static_range(len(steps)):
        if steps[index][0] == code_of("operand"):
            operands += (read_float(at(steps[index][1], rows, cols), mask),)
        else:
            operands += (tl.zeros((1, 1), tl.float32),)
    return operands


@device_function
def run_steps(steps: tl.tuple, products: tl.tuple, operands: tl.tuple) -> tl.tensor:
    values: tl.tuple = ()
    for index in tl.static_range(len(steps)):
        if steps[index][0] == code_of("product"):
            values += (products[steps[index][1]],)
        elif steps[index][0] == code_of("operand"):
            values += (operands[index],)
        elif steps[index][0] == code_of("number"):
            values += (tl.full((1, 1), steps[index][1], tl.float32),)
        elif len(steps[index]) == 2:
            values += (_unary(steps[index][0], values[steps[index][1]]),)
        else:
            values += (_binary(steps[index][0], values[steps[index][1]], values[steps[index][2]]),)
    return values[len(steps) - 1]


@device_function
def _unary(CODE: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if code_of("erf") == CODE:
        return tl.erf(x)
    elif code_of("exp") == CODE:
        return tl.exp(x)
    elif code_of("sigmoid") == CODE:
        return tl.sigmoid(x)
    elif code_of("silu") == CODE:
        return x * tl.sigmoid(x)
    else:
        # Near zero the closed form of tanh cancels, so its series is used there.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        return tl.where(square < 0.02, series, 2 * tl.sigmoid(2 * x) - 1)


@device_function
def _binary(CODE: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if code_of("add") == CODE:
        return a + b
    elif code_of("sub") == CODE:
        return a - b
    elif code_of("mul") == CODE:
        return a * b
    elif code_of("div") == CODE:
        return a / b
    elif code_of("maximum") == CODE:
        return tl.maximum(a, b, tl.PropagateNan.ALL)
    else:
        return tl.minimum(a, b, tl.PropagateNan.ALL)
