"""`assert_op` and `assert_epilogue`: check a custom op's body against its declarations.

Those are its fake function, its `mutates_args` and, for a fused op, its epilogue.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.accesses import StorageAccesses, WriteTracker
from graphsplit.declarations import registry
from graphsplit.declarations.context import metadata
from graphsplit.declarations.options import METADATA_PREFIX, Options
from graphsplit.errors import GraphsplitError, counted, suggest, summary_of
from graphsplit.events import warn
from graphsplit.testing.comparison import (
    MismatchError,
    Tolerance,
    as_arguments,
    describe_tensor,
    difference,
    is_unchanged,
)
from graphsplit.testing.snapshot import StateSnapshot, layout_of, named_metadata
from graphsplit.utils.nesting import leaves, map_leaves, tensors_in
from graphsplit.utils.op_bodies import direct_body
from graphsplit.utils.targets import custom_op, named_arguments, written_arguments, written_by
from graphsplit.utils.tensors import (
    SYMBOLIC,
    clone_strided,
    copy_into,
    have_same_bits,
    padded_layout,
    storage_address,
    storage_ids,
)

__tracebackhide__ = True


def assert_op(
    op: object,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    token_dims: Mapping[str, int] | None = None,
) -> None:
    """Check a custom op's fake function and `mutates_args` against `op(*args, **kwargs)`.

    With `token_dims`, as in the option, it is also checked with fewer tokens, and its fake function
    with a symbolic count. The arguments and the metadata are put back.
    """
    overload, args, kwargs = custom_op(op), as_arguments(args), dict(kwargs or {})
    dims, count = _token_dims(named_arguments(overload, args, kwargs), token_dims)

    def fail(problem: str | None, where: str = "") -> None:
        if problem:
            raise MismatchError(f"{overload.name()} is not as declared{where}: {problem}")

    problem, unwritten = _check_call(overload, args, kwargs)
    fail(problem)
    for tokens in sorted({count - 1, 1}, reverse=True) if dims else ():
        fewer, fewer_kwargs, fields = _first_rows((args, kwargs, named_metadata()), dims, tokens)
        with metadata(**{name.removeprefix(METADATA_PREFIX): x for name, x in fields.items()}):
            fail(_check_call(overload, fewer, fewer_kwargs)[0], f" at {counted(tokens, 'token')}")
    if dims:
        fail(_symbolic_problem(overload, args, kwargs, dims, count))
    # Only a warning: other arguments may take a path that writes, or a kernel may have written the
    # values that were there.
    for name in unwritten:
        warn(
            f"{overload.name()} has `{name}` in its mutates_args, but this call left it as it "
            "was. Check a call that writes to it; if none does, take it out."
        )


def _check_call(op: _torch.OpOverload, args: Any, kwargs: Any) -> tuple[str | None, list[str]]:
    """Return the first problem, and the declared arguments that were not seen to be written to."""
    named, seen = named_arguments(op, args, kwargs), StorageAccesses()
    before = StateSnapshot(named | named_metadata())
    layouts = {path: layout_of(tensor) for path, tensor in before.tensors.items()}
    # Call the body as a replay does. The dispatcher would raise its own error for some faults.
    body = direct_body(op, args, kwargs)
    try:
        with torch.no_grad():
            with WriteTracker(seen).intercept_ops():
                returned = body(*args, **kwargs)
            for path, tensor in before.tensors.items():
                if layout_of(tensor) != layouts[path]:
                    return f"it changes the shape, strides or storage of `{path}`.", []
            written = {
                _root(path)
                for path, tensor in before.tensors.items()
                if storage_address(tensor) in seen.writes
                or not is_unchanged(tensor, before.values[path])
            }
            problem = (
                _aliasing(op, returned, before)
                or _undeclared_write(written_by(op, args, kwargs), before, seen)
                or _fake_problem(op, args, kwargs, returned)
            )
            if not problem:  # A workspace that the body keeps shows only in a second call.
                before.restore()
                problem = _aliasing(op, body(*args, **kwargs), before, returned)
    finally:
        before.restore()
    declared = [n for n in written_arguments(op) if any(x.numel() for x in tensors_in(named[n]))]
    return problem, [name for name in declared if name not in written]


def _root(path: str) -> str:
    return path.partition("[")[0]


def _aliasing(
    op: _torch.OpOverload, returned: Any, before: StateSnapshot, earlier: Any = ()
) -> str | None:
    """Describe a result that shares memory with an argument or another result, if there is one."""
    results = [] if _declares_alias(op) else tensors_in(returned)
    names = [f"result {index}" for index in range(len(results))] if results[1:] else ["its result"]
    ours = [(name, x) for name, x in zip(names, results, strict=False) if x.numel()]
    given = [(f"`{path}`", tensor) for path, tensor in before.tensors.items()]
    given += [("a result of the call before", tensor) for tensor in tensors_in(earlier)]
    pairs = [*itertools.product(ours, given), *itertools.combinations(ours, 2)]
    for (name, result), (other_name, other) in pairs:
        if storage_ids(result) == storage_ids(other) or _starts_inside(result, other):
            return f"{name} shares memory with {other_name}. Return a clone."
    return None


def _starts_inside(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor` starts in the memory of `other`.

    A view that went through numpy or DLPack has a storage of its own, so ids do not show this.
    """
    offset = tensor.data_ptr() - storage_address(other)
    return tensor.device == other.device and 0 <= offset < other.untyped_storage().nbytes()


def _undeclared_write(
    declared: list[Tensor], before: StateSnapshot, seen: StorageAccesses
) -> str | None:
    """Describe a write outside `mutates_args`, if there is one.

    The declared writes are undone first, so any byte that still differs is a fault.
    """
    allowed = {
        path: tensor
        for path, tensor in before.tensors.items()
        if path.startswith(METADATA_PREFIX) or any(tensor is each for each in declared)
    }
    for path, tensor in allowed.items():
        with torch.inference_mode(tensor.is_inference()):
            copy_into(tensor.data, before.values[path])
    # This also finds a write that happens to change none of these values.
    targets = set(seen.writes) - {0, *map(storage_address, allowed.values())}
    for path, tensor in before.tensors.items():
        if storage_address(tensor) in targets or not is_unchanged(tensor, before.values[path]):
            return f"it writes to `{path}`, which is not in its mutates_args."
    for path, tensor in before.tensors.items():
        if not torch.equal(*before.memory[_torch.storage_id(tensor)]):
            return f"it writes outside its arguments, in the memory that `{path}` is a view of."
    return None


def _token_dims(arguments: dict[str, Any], given: object) -> tuple[dict[int, int], int]:
    """Return the token dim of each tensor by its id, and the token count."""
    named, dims, counts = arguments | named_metadata(), dict[int, int](), set[int]()
    for name, (dim, *others) in Options.parse({"token_dims": given}).token_dims:
        if others or dim is None:
            raise GraphsplitError("assert_op checks one token dim at a time. Name one for each.")
        tensors = tensors_in(named.get(name) if isinstance(name, str) else None)
        if not tensors or not all(-x.dim() <= dim < x.dim() for x in tensors):
            raise GraphsplitError(
                f"token_dims names dim {dim} of {name!r}, but this call has no such tensor or dim."
                + ("" if name in named else suggest(name, named))
            )
        dims |= {id(tensor): dim for tensor in tensors}
        counts |= {tensor.size(dim) for tensor in tensors}
    if dims and (len(counts) > 1 or min(counts) < 2):
        raise GraphsplitError(
            f"the dims in token_dims must have one size, of 2 or more, but have {sorted(counts)}."
        )
    return dims, min(counts, default=0)


def _first_rows(values: Any, dims: Mapping[int, int], tokens: int) -> Any:
    def cut(value: Any) -> Any:
        if id(value) not in dims:
            return value
        rows = value.narrow(dims[id(value)], 0, tokens)
        return rows.contiguous() if value.is_contiguous() else rows

    return map_leaves(cut, values)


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
        fused_args, before, plain_args = copies(), named_arguments(op, *copies()), copies()
        with torch.random.fork_rng(devices):
            got = tensors_in(returned := op(*fused_args[0], **fused_args[1]))
        after, named = named_arguments(op, *fused_args), named_arguments(op, *plain_args)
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
    if problem := _fake_problem(op, fused_args[0], fused_args[1], returned):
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


def _fake_problem(op: _torch.OpOverload, args: Any, kwargs: Any, returned: Any) -> str | None:
    """Describe how the op's fake function disagrees with what its body `returned`, if it does.

    `torch.library.opcheck` is not used: it runs the body again, and misses wrong strides on torch
    2.11.
    """
    mode = _torch.symbolic_mode()
    args, kwargs = map_leaves(
        lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    try:
        with _torch.fake_execution(mode):
            predicted = leaves(op(*args, **kwargs))
    except Exception as error:
        return f"its fake function is missing, or fails. {summary_of(error)}"
    if len(predicted) != len(results := leaves(returned)):
        count = counted(len(predicted), "result")
        return f"its fake function gives {count}, and its body {len(results)}."
    for index, (fake, real) in enumerate(zip(predicted, results, strict=True)):
        place = f"as result {index}, " if results[1:] else ""
        if not _describes(fake, real):
            return (
                f"{place}its fake function gives {_describe_result(fake)}, and its body "
                f"{_describe_result(real)}."
            )
        if storage_ids(fake) & storage_ids((args, kwargs)) and not _declares_alias(op):
            return (
                f"{place}its fake function gives an argument, or a view of one. Make a new tensor."
            )
    return None


def _symbolic_problem(
    op: _torch.OpOverload, args: Any, kwargs: Any, token_dims: Mapping[int, int], count: int
) -> str | None:
    """Describe how the fake function fails or specializes on a symbolic token count, if it does.

    `token_dims` maps the id of a tensor to its token dim.
    """
    mode = _torch.symbolic_mode()
    tokens = _torch.new_size(mode, count)

    def fake(x: Any) -> Any:
        if id(x) not in token_dims:
            return mode.from_tensor(x) if isinstance(x, Tensor) else x
        with _torch.fake_execution(mode):
            shape, _ = padded_layout(x, {token_dims[id(x)]: 0}, [tokens])
            return torch.empty(shape, dtype=x.dtype, device=x.device)

    args, kwargs = map_leaves(fake, (args, kwargs))
    try:
        with _torch.fake_execution(mode):
            op(*args, **kwargs)
    except Exception as error:
        return f"its fake function fails on a symbolic token count. {summary_of(error)}"
    if _torch.with_known_sizes(mode, tokens.node.expr).is_number:
        return (
            f"its fake function fixes the token count at {count}, so a model with this op cannot "
            "be padded. Use `x.shape[0]`, not `len(x)` or `int(...)`; and have token_dims name "
            "every argument with a row per token."
        )
    return None


def _declares_alias(op: _torch.OpOverload) -> bool:
    return any(result.alias_info is not None for result in _torch.schema_of(op).returns)


def _describes(fake: Any, real: Any) -> bool:
    """Whether a fake result describes a real one. A symbol depends on data, so it matches all."""
    if not (isinstance(fake, Tensor) and isinstance(real, Tensor)):
        are_scalars = not isinstance(fake, Tensor) and not isinstance(real, Tensor)
        return are_scalars and (isinstance(fake, SYMBOLIC) or fake == real)
    if (fake.dtype, fake.device, fake.dim()) != (real.dtype, real.device, real.dim()):
        return False
    pairs = [*zip(fake.shape, real.shape, strict=True)]
    if real.numel():
        dims = zip(real.shape, fake.stride(), real.stride(), strict=True)
        pairs += [(predicted, stride) for size, predicted, stride in dims if size > 1]
    return all(isinstance(predicted, SYMBOLIC) or predicted == found for predicted, found in pairs)


def _describe_result(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{describe_tensor(value)} with strides {[*value.stride()]}"
    return repr(value)
