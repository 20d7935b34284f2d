"""Helpers for testing a model's split points and fused ops. They need no GPU."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch, registry
from graphsplit.errors import GraphsplitError, summary_of
from graphsplit.explaining import explain
from graphsplit.targets import custom_op, named_arguments, resolve, written_arguments
from graphsplit.tensors import clone_strided, have_same_bits, map_leaves, tensors_in

__all__ = ["assert_epilogue", "assert_splits"]

# A few units in the last place. A fused op rounds at other points than its parts.
_ROUNDING = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


class MismatchError(GraphsplitError, AssertionError):
    pass


def assert_splits(
    model: Callable[..., Any],
    args: Any,
    expected: Iterable[object],
    *,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Call `model(*args, **kwargs)` once, and check that it is cut at `expected`, in that order.

    Each expected item is a name as `explain` gives it, or the op or function itself.
    """
    __tracebackhide__ = True
    if isinstance(expected, str) or not isinstance(expected, Iterable):
        raise GraphsplitError(f"expected must be a list of split points, such as [{expected!r}].")
    wanted = [item if isinstance(item, str) else resolve(item).name for item in expected]
    args = args if isinstance(args, tuple | list) else (args,)
    report = explain(model, *args, options=options, **(kwargs or {}))
    found = [point.op for point in report.split_points]
    if found != wanted:
        diff = difflib.unified_diff(wanted, found, "expected", "found", lineterm="")
        headline = f"split points differ: expected {len(wanted)}, found {len(found)}"
        raise MismatchError("\n".join([headline, *diff, str(report)]))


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
    __tracebackhide__ = True
    op = custom_op(fused)
    if (declared := registry.epilogues.get(op.name())) is None:
        raise GraphsplitError(
            f"{op.name()} is no fused op. Name the one that `graphsplit.epilogue` got as `fused`."
        )

    def copies() -> Any:
        given = args if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
        return map_leaves(lambda x: clone_strided(x) if isinstance(x, Tensor) else x, given)

    devices = {tensor.device for tensor in tensors_in((args, kwargs)) if tensor.is_cuda}
    with torch.no_grad():
        ours, before, theirs = copies(), named_arguments(op, *copies()), copies()
        with torch.random.fork_rng(devices):
            got = tensors_in(op(*ours[0], **ours[1]))
        after, named = named_arguments(op, *ours), named_arguments(op, *theirs)
        with torch.random.fork_rng(devices):
            raw = declared.op(**{own: named[name] for own, name in declared.shared.items()})
            wanted = tensors_in(declared.function(raw, *[named[x] for x in declared.operands]))

    def fail(problem: str) -> None:
        raise MismatchError(f"{op.name()} is not {declared.op.name()} and its epilogue: {problem}")

    if len(got) != len(wanted):
        fail(f"it returns {len(got)} tensors, and the epilogue {len(wanted)}.")
    for index, (result, expected) in enumerate(zip(got, wanted, strict=True)):
        if problem := _difference(result, expected, None, tolerance):
            fail(f"{f'result {index}' if got[1:] else 'its result'} {problem}")
    if (promised := _fake_layouts(op, *ours)) != (found := _layouts(got)):
        fail(f"its fake function gives {promised}, and its body {found}.")
    for name in before:
        sides = (tensors_in(side[name]) for side in (before, after, named))
        for old, new, expected in zip(*sides, strict=True):
            if name in written_arguments(op):
                if problem := _difference(new, expected, old, tolerance):
                    fail(f"what it leaves in `{name}` {problem}")
            elif not (have_same_bits(old, new) and have_same_bits(old, expected)):
                writer = "the op or the epilogue" if have_same_bits(old, new) else "it"
                fail(f"{writer} writes to `{name}`, which is not in its mutates_args.")


def _layouts(results: Any) -> str:
    return ", ".join(
        f"{x.dtype}{[*x.shape]} with strides "
        f"{[stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]}"
        for x in tensors_in(results)
    )


def _fake_layouts(op: _torch.OpOverload, args: Any, kwargs: Any) -> str:
    mode = _torch.symbolic_mode()
    args, kwargs = map_leaves(
        lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    try:
        with _torch.fake_execution(mode):
            return _layouts(op(*args, **kwargs))
    except Exception as error:
        return summary_of(error)


def _difference(
    got: Tensor, wanted: Tensor, before: Tensor | None, tolerance: float | None
) -> str | None:
    """NaN passes only where it was `before` and both sides have left it."""
    forms = [f"{x.dtype}{[*x.shape]} on {x.device}" for x in (got, wanted)]
    if forms[0] != forms[1]:
        return f"is {forms[0]}, and should be {forms[1]}."
    if not got.dtype.is_floating_point:
        is_right = got == wanted
    else:
        if tolerance is None:
            tolerance = _ROUNDING.get(got.dtype, torch.finfo(got.dtype).eps)
        got, wanted = got.double(), wanted.double()
        sizes = wanted.abs().where(wanted.isfinite(), torch.nan)
        is_right = ((got - wanted).abs() <= tolerance * (sizes + sizes.nanmean())) | (got == wanted)
        if before is not None:
            is_right |= got.isnan() & wanted.isnan() & before.double().isnan()
    if not len(wrong := (~is_right).nonzero()):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong):,} of {got.numel():,} elements. At {[*first]} it is "
        f"{got[first].item():.6g}, and should be {wanted[first].item():.6g}."
    )
