"""Show that an op keeps padding rows out of the real ones.

The claim for every tensor is: without its padding, it is what eager mode computes. Each rule says
when an op preserves that. An op with no rule is judged by its decomposition, or else refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.declarations import registry
from graphsplit.padding.plan import MOVE_TO_SPLIT_OP, CallPadding, PaddedDims
from graphsplit.padding.symbols import TokenSymbols, UnpaddableError
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import Target, is_custom_op, named_arguments, written_by
from graphsplit.utils.tensors import SYMBOLIC, storage_ids

_NEGATIVE_INDEX = "`index` may count from the end of the tokens.", "use `index_select`."
_STRAYS = (
    "padding rows could give it an index that is out of range, or a zero to divide by.",
    MOVE_TO_SPLIT_OP,
)
_STRAYING = {"arange", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_STRAYING |= {"tril", "triu"}
_RANKINGS = {"argmax", "argmin", "argsort", "sort", "topk"}
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}
_SIZE_ARGUMENTS = {"size", "sizes", "shape", "stride", "end", "length", "indices"}
_QUERIES = ("sym_", "is_", "size", "stride", "numel", "dim", "storage_offset", "_assert")


@dataclass(frozen=True)
class _SymbolicCall:
    tokens: TokenSymbols
    given: dict[str, Any]
    result: Any

    @property
    def first(self) -> Tensor:
        return tensors_in(self.given)[0]

    def avoids(self, tensor: Tensor, *dims: int) -> bool:
        """Whether none of `dims` is a token dim."""
        if not tensor.dim():
            return True
        return {dim % tensor.dim() for dim in dims}.isdisjoint(self.tokens.dims(tensor))


def _always(call: _SymbolicCall) -> bool:
    return True


def _along_other_dims(call: _SymbolicCall) -> bool:
    """No dim, or an empty list, means all of them."""
    named = next((call.given[n] for n in ("dim", "dims", "dimension") if n in call.given), None)
    dims = [dim for dim in leaves(named) if dim is not None]
    return all(call.avoids(t, *(dims or range(t.dim()))) for t in tensors_in(call.given))


def _joined(call: _SymbolicCall) -> bool:
    return len(tensors_in(call.given)) == 1 or _along_other_dims(call)


def _split_at_indices(call: _SymbolicCall) -> bool:
    """Along a token dim, the first part must be all of it."""
    dim = call.given["dim"]
    if call.avoids(call.first, dim):
        return not call.tokens.are_in(call.given.get("indices", call.given.get("sections")))
    return "indices" in call.given and statically_known_true(
        call.given["indices"][0] == call.first.shape[dim]
    )


def _regrouped(call: _SymbolicCall) -> bool:
    """Real rows come first after a reshape if as much lies outside each token dim as before."""

    def outer_sizes(tensor: Tensor) -> list[Any]:
        return [math.prod(tensor.shape[:dim]) for dim in call.tokens.dims(tensor)]

    before, after = outer_sizes(call.first), outer_sizes(call.result)
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(statically_known_true(a == b) for a, b in pairs)


def _is_whole_slice(call: _SymbolicCall) -> bool:
    dim = call.given["dim"]
    return statically_known_true(call.first.shape[dim] == call.result.shape[dim])


def _sliced(call: _SymbolicCall) -> bool:
    """The whole of a token dim, or a stretch of another dim with a fixed start."""
    dim = call.given["dim"]
    start = call.given["start"] or 0
    return _is_whole_slice(call) or (
        call.avoids(call.first, dim)
        and (call.avoids(call.result, dim) or statically_known_true(start >= 0))
    )


def _multiplied(call: _SymbolicCall) -> bool:
    *_, left, right = tensors_in(call.given | {"out": None})
    return call.avoids(left, -1) and call.avoids(right, -2 if right.dim() > 1 else -1)


def _linear(call: _SymbolicCall) -> bool:
    return call.avoids(call.first, -1)


def _normalised(call: _SymbolicCall) -> bool:
    return call.avoids(call.first, *range(-len(call.given["normalized_shape"]), 0))


def _attended(call: _SymbolicCall) -> bool:
    return call.avoids(call.given["key"], -2, -1)


def _batched(call: _SymbolicCall) -> bool:
    others = tensors_in(call.given)[1:]
    return call.tokens.dims(call.first) == [0] and not call.tokens.are_in(others)


def _repeated(call: _SymbolicCall) -> bool:
    repeats = call.given["repeats"][::-1]
    return call.avoids(
        call.first, *(~i for i, n in enumerate(repeats[: call.first.dim()]) if n != 1)
    )


def _padded(call: _SymbolicCall) -> bool:
    return call.avoids(call.first, *(~(i // 2) for i, n in enumerate(call.given["pad"]) if n != 0))


def _scattered(call: _SymbolicCall) -> bool:
    """Each row writes to its own row."""
    own, index = (call.tokens.padded_dims(call.given[name]) for name in ("self", "index"))
    return _along_other_dims(call) and (
        index is None or (own is not None and own.dims == index.dims)
    )


def _put_at_other_dims(call: _SymbolicCall) -> bool:
    return _along_other_dims(call) and not call.tokens.are_in(call.given["index"])


def _indexed_dims(call: _SymbolicCall) -> list[int]:
    return [dim for dim, index in enumerate(call.given["indices"]) if index is not None]


def _has_mask(call: _SymbolicCall) -> bool:
    return any(index.dtype == torch.bool for index in tensors_in(call.given["indices"]))


def _put(call: _SymbolicCall) -> bool:
    if _has_mask(call):
        return len(tensors_in(call.given["indices"])) == 1 and not call.given["values"].dim()
    at_tokens = call.tokens.are_in(call.given["indices"])
    return call.avoids(call.first, *_indexed_dims(call)) and not at_tokens


def _is_gather(call: _SymbolicCall) -> bool:
    return not _has_mask(call)


_NAMES: dict[Callable[[_SymbolicCall], bool], str] = {
    _always: """
        _to_copy alias arange bernoulli clone contiguous copy detach embedding empty empty_like
        empty_strided expand fill full full_like gather index_select lift_fresh masked_fill
        native_dropout new_empty new_empty_strided new_full new_ones new_zeros normal one_hot ones
        ones_like permute rand rand_like randint randint_like randn randn_like squeeze stack t
        transpose tril triu uniform unsqueeze where zero zeros zeros_like floor_divide
        exponential gelu silu""",
    _along_other_dims: """
        _log_softmax _softmax all amax amin aminmax any argmax argmin argsort count_nonzero
        cummax cummin cumprod cumsum flip glu kthvalue linalg_vector_norm log_softmax logcumsumexp
        logsumexp max mean median min prod roll select select_scatter slice_scatter softmax sort
        split split_with_sizes std std_mean sum topk unbind unfold var var_mean""",
    _joined: "cat",
    _split_at_indices: "tensor_split",
    _regrouped: "_unsafe_view reshape view view_as_complex view_as_real",
    _sliced: "narrow slice",
    _multiplied: "addmm baddbmm bmm dot matmul mm mv",
    _linear: "linear",
    _normalised: "layer_norm native_layer_norm rms_norm _fused_rms_norm",
    _attended: "scaled_dot_product_attention",
    _batched: "convolution",
    _repeated: "repeat",
    _padded: "constant_pad_nd",
    _scattered: "scatter scatter_add scatter_reduce",
    _put_at_other_dims: "index_add index_copy index_fill",
    _put: "index_put",
    _is_gather: "index",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


class PaddingAnalysis(Interceptor):
    """Under `seeing_ops`, and past autograd, where `linear` and its like arrive whole."""

    def __init__(self, tokens: TokenSymbols) -> None:
        self.tokens = tokens
        self.problem: UnpaddableError | None = None
        self.calls: list[CallPadding] = []
        self.trusts_an_op = False
        self.picked_rows = 0
        """Counts the ops that must be given real rows only, though they keep rows apart."""
        self.why_picked = _NEGATIVE_INDEX
        self._outermost: str | None = None
        self._strays: dict[int, Tensor] = {}
        """By storage, the tensors whose padding rows do not repeat the last real one.

        Those may hold anything, so they are fit neither to index with nor to divide by.
        """

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.problem is not None or not self.tokens.are_in((args, kwargs)):
            return op(*args, **kwargs)
        name = op.__name__.partition(".")[0]
        if isinstance(op, _torch.HigherOrderOperator):
            self.refuse(UnpaddableError(f"it is not known whether `{name}` keeps rows apart."))
            return op(*args, **kwargs)
        if op.namespace == "prim" or (op.namespace == "aten" and name.startswith(_QUERIES)):
            return op(*args, **kwargs)
        rule = _always if torch.Tag.pointwise in op.tags else _RULES.get(name.removesuffix("_"))
        if is_custom_op(op) and op.namespace != "prims":
            rule = None
        elif rule is None and (decomposition := _torch.decomposition(op)):
            outermost, self._outermost = self._outermost, self._outermost or name
            try:
                with self.seeing_ops():
                    result = decomposition(*args, **kwargs)
            finally:
                self._outermost = outermost
            if result is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        try:
            self._check(
                op, rule, _SymbolicCall(self.tokens, named_arguments(op, args, kwargs), result)
            )
        except UnpaddableError as error:
            self.refuse(error)
        return result

    def stands_for(self, result: Any, traced: Any) -> None:
        """Later ops will be given `traced` in place of `result`."""
        for ours, theirs in zip(tensors_in(result), tensors_in(traced), strict=False):
            if _torch.storage_id(ours) in self._strays:
                self._mark_strays(theirs)

    def plan_call(
        self,
        flat_arguments: Sequence[Any],
        written: set[int],
        outputs: Sequence[PaddedDims | None],
        target: Target | None = None,
    ) -> CallPadding:
        """Add a call that runs between graphs. It writes to or returns the `written` storages."""
        unpads = {}
        for position, value in enumerate(flat_arguments):
            is_written = bool(storage_ids(value) & written)
            if (unpad := self.tokens.unpad(value, written=is_written)) is None:
                continue
            unpads[position] = unpad
            if is_written and isinstance(unpad, PaddedDims):
                if unpad.refills:
                    self._strays.pop(_torch.storage_id(value), None)
                else:
                    self._mark_strays(value)
        self.calls.append(call := CallPadding(unpads, outputs, target))
        return call

    def refuse(self, error: UnpaddableError) -> None:
        self.problem = self.problem or error.at(self.blamed_line())

    def blamed_line(self) -> str | None:
        return calling_line()

    def _check(self, op: _torch.OpOverload, rule: Any, call: _SymbolicCall) -> None:
        name, schema = self._outermost or op.overloadpacket.__name__, _torch.schema_of(op)
        if rule is None and schema.name in registry.padding_safe:
            self.trusts_an_op = True
            self._mark_strays([call.result, written_by(op, (), call.given)])
        elif rule is None:
            vouch = "if it does, say so with `graphsplit.allow_padding`. Otherwise, "
            raise UnpaddableError(
                f"it is not known whether `{name}` keeps rows apart.",
                vouch + MOVE_TO_SPLIT_OP if is_custom_op(op) else MOVE_TO_SPLIT_OP,
            )
        else:
            self._check_known_op(op, name, rule, call)
        for tensor in tensors_in(call.result):
            self.tokens.padded_dims(tensor)

    def _check_known_op(
        self, op: _torch.OpOverload, name: str, rule: Any, call: _SymbolicCall
    ) -> None:
        for argument, value in call.given.items():
            numbers = [leaf for leaf in leaves(value) if isinstance(leaf, SYMBOLIC)]
            is_size = argument in _SIZE_ARGUMENTS and torch.Tag.pointwise not in op.tags
            # `x[-count:]` takes every row, whatever the count.
            is_size |= rule is _sliced and _is_whole_slice(call)
            if not is_size and self.tokens.are_in(numbers):
                raise UnpaddableError(f"`{name}` uses the token count as a number.")
        for target in written_by(op, (), call.given):
            if not self.tokens.are_in(target.untyped_storage().nbytes()):
                raise UnpaddableError(f"`{name}` would write padding rows to state or a buffer.")
        if not rule(call):
            raise UnpaddableError(f"`{name}` mixes the rows of different tokens.")
        if rule is _is_gather and not call.avoids(call.first, *_indexed_dims(call)):
            self.picked_rows, self.why_picked = self.picked_rows + 1, _NEGATIVE_INDEX
        self._follow_strays(op.overloadpacket.__name__.removesuffix("_"), call)

    def _follow_strays(self, name: str, call: _SymbolicCall) -> None:
        def is_stray(value: Any) -> bool:
            return not self._strays.keys().isdisjoint(storage_ids(value))

        given = call.given
        indices = given.get("self" if name == "one_hot" else "index", given.get("indices"))
        divisor = given.get("other") if name in _DIVISIONS else None
        is_integer = divisor is not None and not call.result.is_floating_point()
        if is_stray(indices) or (is_integer and is_stray(divisor)):
            self.picked_rows, self.why_picked = self.picked_rows + 1, _STRAYS
        elif name in _STRAYING or is_stray(given):
            # The indices that a ranking gives are in range, whatever it has ranked.
            results = tensors_in(call.result)
            self._mark_strays(results[:-1] if name in _RANKINGS else results)

    def _mark_strays(self, value: Any) -> None:
        # Holding the tensor keeps its storage's id from coming again.
        self._strays |= {
            _torch.storage_id(x): x for x in tensors_in(value) if self.tokens.are_in(x)
        }
