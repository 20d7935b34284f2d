"""Epilogues, and the checks that run when one is declared.

An epilogue is the extra work that a fused op does on the result of another op.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from graphsplit import _torch
from graphsplit.errors import GraphsplitError, summary_of
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.targets import named_arguments, written_arguments


@dataclass(frozen=True, eq=False)
class Epilogue:
    """A declaration that `fused` computes `function(op(...), *operands)`."""

    op: _torch.OpOverload
    fused: _torch.OpOverload
    function: Callable[..., Any]
    outline: fx.Graph
    """The calls that `function` makes, without shapes. Its first input is the op's result."""
    shared: Mapping[str, str]
    """The name that `fused` has for each argument of `op`."""
    operands: Sequence[str]
    """The other arguments of `fused`, in the order in which `function` takes them."""

    def fused_arguments(
        self, args: Any, kwargs: Any, operands: Sequence[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments of the `fused` call that replaces `op(*args, **kwargs)`."""
        given = named_arguments(self.op, args, kwargs)
        values = {theirs: given[ours] for ours, theirs in self.shared.items()}
        values |= zip(self.operands, operands, strict=True)
        declared = _torch.schema_of(self.fused).arguments
        return (
            tuple(values[a.name] for a in declared if not a.kwarg_only),
            {a.name: values[a.name] for a in declared if a.kwarg_only},
        )


def paired_arguments(
    op: _torch.OpOverload, fused: _torch.OpOverload
) -> tuple[dict[str, str], list[str]]:
    """Return the name that `fused` has for each argument of `op`, and its other arguments.

    Arguments pair up by position, or else by name, which lets the operands precede arguments with
    defaults.
    """
    ours, theirs = ({a.name: a.type for a in _torch.schema_of(x).arguments} for x in (op, fused))
    pairings = [
        dict(zip(ours, names, strict=True))
        for names in dict.fromkeys([(*ours,), (*theirs,)[: len(ours)]])
        if [theirs.get(name) for name in names] == list(ours.values())
    ]
    if len(pairings) > 1:
        raise GraphsplitError(
            f"by name, {fused.name()} takes the arguments of {op.name()} as {[*ours]}, but by "
            f"position as {[*pairings[1].values()]}. Give them the same names and put them first."
        )
    if op.name() == fused.name() or not pairings:
        raise GraphsplitError(
            f"the fused op must be another op that takes the arguments of {op.name()}, and then "
            f"the epilogue's operands.\n    op:    {_torch.schema_of(op)}\n"
            f"    fused: {_torch.schema_of(fused)}"
        )
    (shared,) = pairings
    written = {shared[name] for name in written_arguments(op)}
    if written != set(written_arguments(fused)):
        raise GraphsplitError(
            f"{fused.name()} must write to the same arguments as {op.name()}. Give it "
            f"mutates_args={sorted(written)}."
        )
    return shared, [name for name in theirs if name not in shared.values()]


def outline_of(
    function: Callable[..., Any],
    op: _torch.OpOverload,
    fused: _torch.OpOverload,
    operands: Sequence[str],
) -> fx.Graph:
    """Trace an epilogue without shapes, and check that its result depends on every argument."""
    names, results = ["result", *operands], len(_torch.schema_of(op).returns)
    if not results:
        raise GraphsplitError(f"{op.name()} returns nothing, so it can have no epilogue.")
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise GraphsplitError(
            f"the epilogue for {fused.name()} must be a function of ({', '.join(names)}): {error}."
        ) from None
    tracer = fx.proxy.GraphAppendingTracer(fx.Graph())
    inputs: list[Any] = [tracer.create_proxy("placeholder", name, (), {}) for name in names]
    if results > 1:
        inputs[0] = tuple(inputs[0][index] for index in range(results))
    try:
        output = tracer.graph.output(tracer.create_arg(function(*inputs)))
        if tensors_in([(node.args, node.kwargs) for node in tracer.graph.nodes]):
            raise ValueError("it uses a tensor that is not among its arguments")
    except Exception as error:
        raise GraphsplitError(
            f"the epilogue for {fused.name()} cannot be traced ({summary_of(error)}). Write it as "
            "torch calls on its arguments, with no branch or loop on them and no other tensors."
        ) from error
    placeholders = tracer.graph.find_nodes(op="placeholder")
    needed = {output}
    for node in reversed(tracer.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    if unused := [name for name, x in zip(names, placeholders, strict=True) if x not in needed]:
        raise GraphsplitError(
            f"what the epilogue for {fused.name()} returns does not depend on its argument "
            f"{unused[0]!r}. Use it, and go on with what each in-place call returns; or take it "
            "out of the epilogue and the fused op."
        )
    return tracer.graph
