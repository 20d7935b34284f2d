"""`assert_epilogue`: hold a fused op to the op and the epilogue that it replaces."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit.base.nesting import map_leaves, tensors_in
from graphsplit.base.targets import custom_op, named_arguments, written_arguments
from graphsplit.base.tensors import clone_strided, have_same_bits
from graphsplit.declarations import registry
from graphsplit.errors import GraphsplitError
from graphsplit.testing.basics import MismatchError, as_arguments
from graphsplit.testing.comparing import Tolerance, difference
from graphsplit.testing.fakes import fake_problem

__tracebackhide__ = True


def assert_epilogue(
    fused: object,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> None:
    """Check that `fused(*args, **kwargs)` does what its op and its epilogue do.

    Both sides run on copies. An element may be off by `tolerance` times its own size plus the mean
    size; by default, that is the rounding of its dtype. NaN in a result fails.
    """
    op, bound = custom_op(fused), Tolerance(tolerance)
    if (declared := registry.epilogues.get(op.name())) is None:
        raise GraphsplitError(
            f"{op.name()} is no fused op. Name the one that `graphsplit.epilogue` got as `fused`."
        )

    def copies() -> Any:
        given = as_arguments(args), dict(kwargs or {})
        return map_leaves(lambda x: clone_strided(x) if isinstance(x, Tensor) else x, given)

    devices = {tensor.device for tensor in tensors_in((args, kwargs)) if tensor.is_cuda}
    with torch.no_grad():
        ours, before, theirs = copies(), named_arguments(op, *copies()), copies()
        with torch.random.fork_rng(devices):
            got = tensors_in(returned := op(*ours[0], **ours[1]))
        after, named = named_arguments(op, *ours), named_arguments(op, *theirs)
        with torch.random.fork_rng(devices):
            raw = declared.op(**{own: named[name] for own, name in declared.shared.items()})
            wanted = tensors_in(declared.function(raw, *[named[x] for x in declared.operands]))

    def fail(problem: str) -> None:
        raise MismatchError(f"{op.name()} is not {declared.op.name()} and its epilogue: {problem}")

    if len(got) != len(wanted):
        fail(f"it returns {len(got)} tensors, and the epilogue {len(wanted)}.")
    for index, (result, expected) in enumerate(zip(got, wanted, strict=True)):
        if problem := difference(result, expected, None, bound):
            fail(f"{f'result {index}' if got[1:] else 'its result'} {problem}")
    if problem := fake_problem(op, ours[0], ours[1], returned):
        fail(problem)
    for name in before:
        sides = (tensors_in(side[name]) for side in (before, after, named))
        for old, new, expected in zip(*sides, strict=True):
            if name in written_arguments(op):
                if problem := difference(new, expected, old, bound):
                    fail(f"what it leaves in `{name}` {problem}")
            elif not (have_same_bits(old, new) and have_same_bits(old, expected)):
                writer = "the op or the epilogue" if have_same_bits(old, new) else "it"
                fail(f"{writer} writes to `{name}`, which is not in its mutates_args.")
