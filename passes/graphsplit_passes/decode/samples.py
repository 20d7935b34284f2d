"""Tell what part of a graph computes by running it on the CPU, on random samples.

Only calls that are analytic functions of their tensors are run. Two such computations that agree
on random samples agree everywhere, however they are spelled. A `clamp` or a `where` could agree on
the samples alone, and a `roll` on their one token count, so those end the search.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from graphsplit.passes import Rewriting, usual_name
from graphsplit_passes.shapes import leaves, numel_of, shape_of, size_of, tensors_in

CASTS = {"bfloat16", "dropout", "float", "half", "to", "type", "type_as"}
REDUCTIONS = {"layer_norm", "mean", "rms_norm", "sum", "var", "var_mean"}
JOINS = {"cat", "concat", "concatenate", "stack"}
_ANALYTIC = CASTS | REDUCTIONS | JOINS | {"add", "addcmul", "div", "mul", "neg", "pow", "sub"}
_ANALYTIC |= {"reciprocal", "rsqrt", "sqrt", "square", "chunk", "clone", "contiguous", "expand"}
_ANALYTIC |= {"expand_as", "flatten", "flip", "getitem", "narrow", "permute", "reshape"}
_ANALYTIC |= {"reshape_as", "select", "split", "squeeze", "transpose", "unbind", "unflatten"}
_ANALYTIC |= {"unsqueeze", "view", "view_as"}
_TAKE_SIZES = {"expand", "reshape", "unflatten", "view"}
_MAX_NODES = 64
_TOLERANCE = 1e-5

Samples = Mapping[fx.Node, Tensor]


def is_torchs(node: fx.Node) -> bool:
    """Whether the node calls one of torch's or Python's functions, and not a user's namesake."""
    module = getattr(node.target, "__module__", None) or ""
    return node.op == "call_method" or module.partition(".")[0] in ("torch", "_operator")


def tensor_inputs(rewriting: Rewriting, node: fx.Node) -> list[fx.Node]:
    """Return the nodes whose elements the node reads. A cast takes only a dtype from the others."""
    found = [x for x in node.all_input_nodes if tensors_in(rewriting.value(x))]
    name = usual_name(node)
    return found[:1] if name in CASTS or name.endswith("_as") else found


class Upstream:
    """The analytic calls that lead to `end`, which compute in its dtype or in float32."""

    def __init__(self, rewriting: Rewriting, end: fx.Node) -> None:
        self._rewriting, self._end, self._like = rewriting, end, rewriting.value(end)
        self._generator = torch.Generator().manual_seed(0)
        self._symbols: dict[sympy.Symbol, int] = {}
        self._inputs: dict[fx.Node, list[fx.Node]] = {}
        """The tensors that each call reads."""
        self.nodes = [end]
        for node in self.nodes:
            if len(self._inputs) < _MAX_NODES and self._can_run(node):
                self._inputs[node] = tensor_inputs(rewriting, node)
                self.nodes += [x for x in self._inputs[node] if x not in self.nodes]
        self.nodes.sort()
        self._inputs = dict(sorted(self._inputs.items()))
        self._constants = {*filter(rewriting.is_weight, self.nodes)}
        """The weights, and what is computed from them alone."""
        for node, inputs in self._inputs.items():
            if self._constants.issuperset(inputs):
                self._constants.add(node)

    def _can_run(self, node: fx.Node) -> bool:
        rewriting, name = self._rewriting, usual_name(node)
        if name not in _ANALYTIC or not is_torchs(node) or rewriting.is_weight(node):
            return False
        # Samples have one value of a symbolic number, so it may only say what shape a result has.
        given = rewriting.value(node.all_input_nodes)
        if name not in _TAKE_SIZES and not all(map(tensors_in, given)):
            return False
        # A weight may have any precision, since the kernels read it as float32.
        inputs = [x for x in tensor_inputs(rewriting, node) if not rewriting.is_weight(x)]
        return rewriting.is_pure(node) and all(
            x.dtype in (self._like.dtype, torch.float32)
            and x.device == self._like.device
            and self._has_whole_rows(x)
            for x in tensors_in(rewriting.value([node, *inputs]))
        )

    def _has_whole_rows(self, tensor: Tensor) -> bool:
        """Whether it has all of the tokens, or none. Samples have only one count of them."""
        count = numel_of(tensor)
        return isinstance(count, int) or bool((count / numel_of(self._like)).is_number)

    def sources(self) -> list[fx.Node]:
        """Return the earlier tensors that are as large as `end`, the earliest first."""
        count, value = numel_of(self._like), self._rewriting.value
        tensors = [x for x in self.nodes[:-1] if isinstance(value(x), Tensor)]
        return [x for x in tensors if numel_of(value(x)) == count and x not in self._constants]

    def since(self, source: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
        """Return the calls that make `end` from `source` and weights, and their other inputs."""
        follows = {source}
        for node, inputs in self._inputs.items():
            if not follows.isdisjoint(inputs):
                follows.add(node)
        calls, others, pending = set(), set(), [self._end]
        while pending:
            if (node := pending.pop()) is source or node in calls:
                continue
            if node in self._inputs and (node in follows or node in self._constants):
                calls.add(node)
                pending += self._inputs[node]
            else:
                others.add(node)
        return sorted(calls), sorted(others)

    def comparison(
        self, source: fx.Node, eps: float | None
    ) -> Callable[[Callable[[Samples], Tensor]], bool]:
        """Return a test of whether a reference makes `end` from `source` as the graph does."""
        calls, others = self.since(source)
        # At the first scale `eps` matters as much as the variance.
        samples = [
            {source: self._sample(source, scale)} | {node: self._sample(node) for node in others}
            for scale in ((eps or 1.0) ** 0.5, 1.0)
        ]
        runs = [(given, self._run(calls, given)) for given in samples]
        return lambda reference: all(_agree(reference(given), result) for given, result in runs)

    def _sample(self, node: fx.Node, scale: float = 1.0) -> Tensor:
        """Return random values for a node. Their mean is not zero, so that centering shows."""
        shape = [*map(self._sample_size, shape_of(self._rewriting.value(node)))]
        noise = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (noise + 0.5) * scale

    def _sample_size(self, size: Any) -> Any:
        size = size_of(size)
        if not isinstance(size, sympy.Expr):
            return size
        for symbol in sorted(size.free_symbols, key=str):
            self._symbols.setdefault(symbol, 3 + 2 * len(self._symbols))
        return int(size.subs(self._symbols))

    def _run(self, calls: Collection[fx.Node], given: Samples) -> Tensor | None:
        """Return the value of `end` in float32, or None if the calls fail on these samples."""
        values: dict[fx.Node, Any] = dict(given)

        def value(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            traced = self._rewriting.value(node)
            if isinstance(traced, Tensor):  # Only its shape is read.
                return self._sample(node)
            return fx.node.map_aggregate(traced, self._sample_size)

        try:
            for node in calls:
                args, kwargs = fx.map_arg((node.args, node.kwargs), value)
                first: Any = args[0] if args else None
                if usual_name(node) in CASTS:
                    values[node] = value(self._inputs[node][0])
                elif isinstance(node.target, str):
                    values[node] = getattr(first, node.target)(*args[1:], **kwargs)
                else:
                    values[node] = node.target(*args, **kwargs)
        except (IndexError, RuntimeError, TypeError, ValueError):
            return None
        return values[self._end]


def _agree(ours: Tensor, theirs: Tensor | None) -> bool:
    """Whether a reference gives the graph's result, element by element in row-major order."""
    if theirs is None:
        return False
    error = (ours.flatten() - theirs.flatten()).abs().max()
    return bool(error <= _TOLERANCE * theirs.abs().max())


def possible_epsilons(calls: Collection[fx.Node]) -> list[float]:
    """Return the small numbers that the calls are given, and then the defaults of torch's norms."""
    given = [x for node in calls for x in leaves((node.args, node.kwargs)) if type(x) is float]
    small = [x for x in given if 0 < x < 1]
    return [*dict.fromkeys([*sorted(small), 1e-5, torch.finfo(torch.float32).eps])]


def has_any(calls: Collection[fx.Node], names: Collection[str]) -> bool:
    return any(usual_name(node) in names for node in calls)
