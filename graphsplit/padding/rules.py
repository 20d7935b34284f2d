"""The rules that say when each aten op keeps padding rows out of the real ones.

The claim for every tensor is: without its padding, it is what eager mode computes. A rule takes one
call of an op, and returns whether the call preserves that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphsplit.padding.symbols import TokenSymbols
from graphsplit.utils.nesting import leaves, tensors_in


@dataclass(frozen=True)
class SymbolicCall:
    """One call of an op on fake tensors with a symbolic token count."""

    tokens: TokenSymbols
    arguments: dict[str, Any]
    """The arguments, by their names in the op's schema."""
    result: Any

    @property
    def first(self) -> Tensor:
        """The first tensor argument."""
        return tensors_in(self.arguments)[0]

    def avoids(self, tensor: Tensor, *dims: int) -> bool:
        """Whether none of `dims` is a token dim."""
        if not tensor.dim():
            return True
        return {dim % tensor.dim() for dim in dims}.isdisjoint(self.tokens.dims(tensor))


def always_safe(call: SymbolicCall) -> bool:
    """Accept an op that never mixes rows."""
    return True


def _along_other_dims(call: SymbolicCall) -> bool:
    """Accept an op that works along no token dim. No dim, or an empty list, means all dims."""
    named = next(
        (call.arguments[n] for n in ("dim", "dims", "dimension") if n in call.arguments), None
    )
    dims = [dim for dim in leaves(named) if dim is not None]
    return all(call.avoids(t, *(dims or range(t.dim()))) for t in tensors_in(call.arguments))


def _cat_rule(call: SymbolicCall) -> bool:
    """Accept a single tensor, or a concatenation along another dim."""
    return len(tensors_in(call.arguments)) == 1 or _along_other_dims(call)


def _tensor_split_rule(call: SymbolicCall) -> bool:
    """Accept fixed splits of another dim, or a split whose first part is the whole token dim."""
    dim = call.arguments["dim"]
    if call.avoids(call.first, dim):
        return not call.tokens.are_in(call.arguments.get("indices", call.arguments.get("sections")))
    return "indices" in call.arguments and statically_known_true(
        call.arguments["indices"][0] == call.first.shape[dim]
    )


def _reshape_rule(call: SymbolicCall) -> bool:
    """Accept a reshape that keeps the product of the sizes before each token dim.

    The real rows then still come first.
    """

    def outer_sizes(tensor: Tensor) -> list[Any]:
        return [math.prod(tensor.shape[:dim]) for dim in call.tokens.dims(tensor)]

    before, after = outer_sizes(call.first), outer_sizes(call.result)
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(statically_known_true(a == b) for a, b in pairs)


def is_whole_slice(call: SymbolicCall) -> bool:
    dim = call.arguments["dim"]
    return statically_known_true(call.first.shape[dim] == call.result.shape[dim])


def slice_rule(call: SymbolicCall) -> bool:
    """Accept the whole of a token dim, or a range of another dim with a fixed start."""
    dim = call.arguments["dim"]
    start = call.arguments["start"] or 0
    return is_whole_slice(call) or (
        call.avoids(call.first, dim)
        and (call.avoids(call.result, dim) or statically_known_true(start >= 0))
    )


def _matmul_rule(call: SymbolicCall) -> bool:
    """Accept a product that contracts no token dim."""
    *_, left, right = tensors_in(call.arguments | {"out": None})
    return call.avoids(left, -1) and call.avoids(right, -2 if right.dim() > 1 else -1)


def _linear_rule(call: SymbolicCall) -> bool:
    return call.avoids(call.first, -1)


def _norm_rule(call: SymbolicCall) -> bool:
    return call.avoids(call.first, *range(-len(call.arguments["normalized_shape"]), 0))


def _attention_rule(call: SymbolicCall) -> bool:
    """Accept attention whose keys have no token dim in their last two dims."""
    return call.avoids(call.arguments["key"], -2, -1)


def _convolution_rule(call: SymbolicCall) -> bool:
    """Accept a convolution with the tokens as its batch."""
    others = tensors_in(call.arguments)[1:]
    return call.tokens.dims(call.first) == [0] and not call.tokens.are_in(others)


def _repeat_rule(call: SymbolicCall) -> bool:
    """Accept a repeat that tiles no token dim."""
    repeats = call.arguments["repeats"][::-1]
    return call.avoids(
        call.first, *(~i for i, n in enumerate(repeats[: call.first.dim()]) if n != 1)
    )


def _constant_pad_rule(call: SymbolicCall) -> bool:
    """Accept constant padding of other dims."""
    return call.avoids(
        call.first, *(~(i // 2) for i, n in enumerate(call.arguments["pad"]) if n != 0)
    )


def _scatter_rule(call: SymbolicCall) -> bool:
    """Accept a scatter in which each token's row writes to its own row."""
    own, index = (call.tokens.padded_dims(call.arguments[name]) for name in ("self", "index"))
    return _along_other_dims(call) and (
        index is None or (own is not None and own.dims == index.dims)
    )


def _index_write_rule(call: SymbolicCall) -> bool:
    """Accept a write along another dim, at indices that do not depend on the token count."""
    return _along_other_dims(call) and not call.tokens.are_in(call.arguments["index"])


def indexed_dims(call: SymbolicCall) -> list[int]:
    return [dim for dim, index in enumerate(call.arguments["indices"]) if index is not None]


def _has_mask(call: SymbolicCall) -> bool:
    return any(index.dtype == torch.bool for index in tensors_in(call.arguments["indices"]))


def _index_put_rule(call: SymbolicCall) -> bool:
    """Accept a scalar fill by one mask, or a write at fixed indices of other dims."""
    if _has_mask(call):
        return (
            len(tensors_in(call.arguments["indices"])) == 1 and not call.arguments["values"].dim()
        )
    at_tokens = call.tokens.are_in(call.arguments["indices"])
    return call.avoids(call.first, *indexed_dims(call)) and not at_tokens


def index_rule(call: SymbolicCall) -> bool:
    """Accept indexing without a mask. The analysis unpads it if it indexes a token dim."""
    return not _has_mask(call)


_OPS_BY_RULE: dict[Callable[[SymbolicCall], bool], str] = {
    always_safe: """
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
    _cat_rule: "cat",
    _tensor_split_rule: "tensor_split",
    _reshape_rule: "_unsafe_view reshape view view_as_complex view_as_real",
    slice_rule: "narrow slice",
    _matmul_rule: "addmm baddbmm bmm dot matmul mm mv",
    _linear_rule: "linear",
    _norm_rule: "layer_norm native_layer_norm rms_norm _fused_rms_norm",
    _attention_rule: "scaled_dot_product_attention",
    _convolution_rule: "convolution",
    _repeat_rule: "repeat",
    _constant_pad_rule: "constant_pad_nd",
    _scatter_rule: "scatter scatter_add scatter_reduce",
    _index_write_rule: "index_add index_copy index_fill",
    _index_put_rule: "index_put",
    index_rule: "index",
}
RULES = {name: rule for rule, names in _OPS_BY_RULE.items() for name in names.split()}
"""The rule of each aten op, by name. `fill_` and the like go by the name without the underscore."""
