"""`assert_op`: hold a custom op's body to what the op declares."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.bodies import direct_body
from graphsplit.base.nesting import map_leaves, tensors_in
from graphsplit.base.targets import custom_op, named_arguments, written_arguments, written_by
from graphsplit.base.tensors import copy_into, storage_address, storage_ids
from graphsplit.declarations.context import metadata
from graphsplit.declarations.options import METADATA_PREFIX, Options
from graphsplit.errors import GraphsplitError, counted, suggest, warn
from graphsplit.testing.basics import MismatchError, as_arguments
from graphsplit.testing.comparing import is_unchanged
from graphsplit.testing.fakes import declares_alias, fake_problem, symbolic_problem
from graphsplit.testing.saving import Saved, named_metadata, place_of
from graphsplit.watching.sightings import Sightings, WriteSpy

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
        fail(symbolic_problem(overload, args, kwargs, dims, count))
    # No failure: other arguments may take a path that writes, or a kernel wrote what was there.
    for name in unwritten:
        warn(
            f"{overload.name()} has `{name}` in its mutates_args, but this call left it as it "
            "was. Check a call that writes to it; if none does, take it out."
        )


def _check_call(op: _torch.OpOverload, args: Any, kwargs: Any) -> tuple[str | None, list[str]]:
    """The first problem, and the declared arguments that were not seen to be written to."""
    named, seen = named_arguments(op, args, kwargs), Sightings()
    before = Saved(named | named_metadata())
    places = {path: place_of(tensor) for path, tensor in before.tensors.items()}
    # As a replay calls it. The dispatcher would raise its own error for some of the faults.
    body = direct_body(op, args, kwargs)
    try:
        with torch.no_grad():
            with WriteSpy(seen).seeing_ops():
                returned = body(*args, **kwargs)
            for path, tensor in before.tensors.items():
                if place_of(tensor) != places[path]:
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
                or fake_problem(op, args, kwargs, returned)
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


def _aliasing(op: _torch.OpOverload, returned: Any, before: Saved, earlier: Any = ()) -> str | None:
    results = [] if declares_alias(op) else tensors_in(returned)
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
    """A view that went through numpy or DLPack has a storage of its own."""
    offset = tensor.data_ptr() - storage_address(other)
    return tensor.device == other.device and 0 <= offset < other.untyped_storage().nbytes()


def _undeclared_write(declared: list[Tensor], before: Saved, seen: Sightings) -> str | None:
    """It undoes the writes that are allowed. Any byte that then differs should not."""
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
    """The dims by the id of a tensor, and the token count."""
    named, dims, counts = arguments | named_metadata(), dict[int, int](), set[int]()
    for name, dim in Options.parse({"token_dims": given}).token_dims:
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
