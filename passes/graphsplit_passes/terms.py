"""Reduce code to canonical terms, which are equal only for spellings of the same computation.

A term stands for a tensor's elements in row-major order, so a reshape leaves it as it is. It is
made from the aten ops that the code runs on fake tensors.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsplit.passes import OpCall
from graphsplit_passes.shapes import describe, numel_of, shape_of, size_of, tensors_in

_RESHAPES = {"_to_copy", "_unsafe_view", "alias", "clone", "detach", "expand", "select", "slice"}
_RESHAPES |= {"squeeze", "unsqueeze", "view"}
_COMMUTING = {"add": ("self", "other"), "mul": ("self", "other"), "addcmul": ("tensor1", "tensor2")}
_COMMUTING |= dict.fromkeys(["maximum", "minimum"], ("self", "other"))
_MASKS = ("condition", "mask")


@dataclass(frozen=True)
class Term:
    """An expression for a tensor. `text` shows it in messages."""

    op: Any
    arguments: Any
    dtype: torch.dtype
    text: str = field(compare=False)


@dataclass(frozen=True)
class _TensorTerm:
    tensor: Tensor
    """The tensor is kept alive, so that its id is not reused."""
    term: Term
    explicit_dims: frozenset[int] = frozenset()
    """The dims, counted from the last, that the code explicitly made ready to broadcast."""


class TermBuilder:
    """Builds the term of each tensor. `name` the inputs first, then `note` each torch call."""

    def __init__(self) -> None:
        self._known: dict[int, _TensorTerm] = {}
        self.implicit: list[str] = []
        """A message for each implicit broadcast or type promotion."""

    def name(self, tensor: Tensor, identity: Any, text: str) -> None:
        self._known.setdefault(
            id(tensor), _TensorTerm(tensor, Term(identity, (), tensor.dtype, text))
        )

    def term(self, tensor: Tensor) -> Term:
        return self._lookup(tensor).term

    def note(self, given: Sequence[Tensor], ops: Sequence[OpCall]) -> None:
        computing = [op for op in ops if op.name.removeprefix("aten::") not in _RESHAPES]
        for op in ops:
            # Broadcasts inside a composite function such as `rms_norm` need not be explicit.
            if len(computing) == 1 and op is computing[0]:
                self._note_implicit(op)
            self._note_op(op)
        if len(computing) > 1:
            self._note_dtypes("a call", [tensor for tensor in given if tensor.is_floating_point()])

    def _note_op(self, call: OpCall) -> None:
        name, found = call.name.removeprefix("aten::"), []
        for index, tensor in enumerate(tensors_in(call.result)):
            if call.is_random:
                found.append(_unknown(tensor, "random numbers"))
            elif name in _RESHAPES and _keeps_elements(name, call.arguments["self"], tensor):
                found.append(self._reshaped(name, call.arguments, tensor))
            else:
                found.append(self._computed(name.removesuffix("_"), index, call, tensor))
        written = [tensor.untyped_storage() for tensor in call.written]
        for key, known in self._known.items():
            if any(known.tensor.untyped_storage() is storage for storage in written):
                self._known[key] = _unknown(known.tensor, "a tensor that was overwritten")
        self._known |= {id(known.tensor): known for known in found}

    def _lookup(self, tensor: Tensor) -> _TensorTerm:
        return self._known.get(id(tensor)) or _unknown(tensor, "another tensor")

    def _reshaped(self, name: str, given: dict[str, Any], result: Tensor) -> _TensorTerm:
        before = self._lookup(given["self"])
        term = _cast(_broadcast(before, result) if name == "expand" else before.term, result.dtype)
        if name == "unsqueeze":
            new = result.dim() - 1 - given["dim"] % result.dim()
            return _TensorTerm(
                result, term, frozenset({new, *(d + (d >= new) for d in before.explicit_dims)})
            )
        if shape_of(result) == shape_of(before.tensor):
            return _TensorTerm(result, term, before.explicit_dims)
        return _TensorTerm(result, term, frozenset(range(result.dim())))

    def _computed(self, name: str, index: int, call: OpCall, result: Tensor) -> _TensorTerm:
        given, defaults = call.arguments, call.defaults
        inputs = [*map(self._lookup, tensors_in(given))]
        is_pointwise = _is_pointwise(name)
        spread = {id(x.tensor): _broadcast(x, result) for x in inputs if is_pointwise}
        # The sigmoid of a broadcast is the broadcast of the sigmoid.
        outer = {x.arguments[1] if x.op == "broadcast" else None for x in spread.values()}
        runs = outer.pop() if len(outer) == 1 else None

        def plain(key: str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(plain(key, item) for item in value)
            if not isinstance(value, Tensor):
                is_dim = key in ("dim", "dims") and type(value) is int and value < 0 and inputs
                return value + inputs[0].tensor.dim() if is_dim else size_of(value)
            if not is_pointwise:
                return self.term(value), shape_of(value), value.device
            return spread[id(value)].arguments[0] if runs else spread[id(value)]

        values = {key: plain(key, value) for key, value in given.items()}
        shown = [
            _text(value) if defaults[key] is None else f"{key}={_text(value)}"
            for key, value in values.items()
            if value != plain(key, defaults[key])
        ]
        if name in _COMMUTING and values.get("alpha", 1) == 1:
            values["either"] = frozenset(values.pop(key) for key in _COMMUTING[name])
        text = f"{name}({', '.join(shown)})"
        term = Term((name, index), frozenset(values.items()), result.dtype, text)
        dims = range(result.dim())
        if not is_pointwise:
            return _TensorTerm(result, term, frozenset(dims) or frozenset({0}))
        explicit_dims = [d for d in dims or [0] if all(d in x.explicit_dims for x in inputs)]
        return _TensorTerm(result, _spread(term, runs) if runs else term, frozenset(explicit_dims))

    def _note_implicit(self, call: OpCall) -> None:
        name, given = call.name.removeprefix("aten::").removesuffix("_"), call.arguments
        tensors = tensors_in([value for key, value in given.items() if key not in _MASKS])
        if not _is_pointwise(name):
            if "::" not in name:
                self._note_dtypes(f"`{name}`", [x for x in tensors if x.is_floating_point()])
            return
        result = tensors_in(call.result)[0]
        for known in map(self._lookup, tensors_in(given)):
            tensor, sizes = known.tensor, (shape_of(x)[::-1] for x in (known.tensor, result))
            differing = {d for d, (a, b) in enumerate(itertools.zip_longest(*sizes)) if a != b}
            is_reduced = known.explicit_dims and not tensor.dim()
            if tensor.device != result.device or not (
                differing <= known.explicit_dims or is_reduced
            ):
                self.implicit.append(
                    f"`{name}` broadcasts {known.term.text} from {describe(tensor)} to "
                    f"{describe(result)}. If the fused op can do that, have the epilogue say so, "
                    "with `expand_as` or `[..., None]`."
                )
        self._note_dtypes(f"`{name}`", tensors + [result] * (result.dtype != torch.bool))

    def _note_dtypes(self, caller: str, tensors: Sequence[Tensor]) -> None:
        if len(dtypes := {_text(tensor.dtype) for tensor in tensors}) > 1:
            self.implicit.append(
                f"{caller} mixes {' and '.join(sorted(dtypes))}. If the fused op can do that, have "
                "the epilogue say so, with a cast."
            )


def _unknown(tensor: Tensor, text: str) -> _TensorTerm:
    return _TensorTerm(tensor, Term(object(), (), tensor.dtype, f"<{text}>"))


def _keeps_elements(name: str, before: Tensor, after: Tensor) -> bool:
    return (
        (name == "expand" or numel_of(before) == numel_of(after))
        and (name == "_to_copy" or before.dtype == after.dtype)
        and before.device == after.device
    )


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if "::" not in name else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in ("gelu", "silu") or any(torch.Tag.pointwise in op.tags for op in overloads)


def _cast(term: Term, dtype: torch.dtype) -> Term:
    if term.op == "broadcast":
        return _spread(_cast(term.arguments[0], dtype), term.arguments[1])
    if term.op == "cast" and _is_exact(term.arguments.dtype, term.dtype):
        term = term.arguments
    return (
        term if term.dtype == dtype else Term("cast", term, dtype, f"{_text(dtype)}({term.text})")
    )


def _is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    are_floats = source.is_floating_point and target.is_floating_point
    return are_floats and source.itemsize < target.itemsize


def _broadcast(known: _TensorTerm, result: Tensor) -> Term:
    """Return the term of a tensor as it is broadcast to `result`.

    A broadcast is described by runs of neighbouring dims, which are all repeated or all not.
    """
    pairs = itertools.zip_longest(shape_of(known.tensor)[::-1], shape_of(result)[::-1], fillvalue=1)
    dims = [(own != size, size) for own, size in pairs if size != 1]
    runs = tuple(
        (repeats, math.prod(size for _, size in run))
        for repeats, run in itertools.groupby(dims, key=lambda dim: dim[0])
    )
    return _spread(known.term, runs) if any(repeats for repeats, _ in runs) else known.term


def _spread(term: Term, runs: Any) -> Term:
    shape = [1 if repeats else size for repeats, size in reversed(runs)]
    return Term("broadcast", (term, runs), term.dtype, f"broadcast({term.text} as {shape})")


def _text(value: Any) -> str:
    if isinstance(value, tuple) and value and isinstance(value[0], Term):
        value = value[0]
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    return value.text if isinstance(value, Term) else str(value).removeprefix("torch.")
