"""Hold an op's fake function to what its body returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.base.nesting import leaves, map_leaves
from graphsplit.base.tensors import SYMBOLIC, padded_layout, storage_ids
from graphsplit.errors import counted, summary_of
from graphsplit.testing.comparing import form_of


def fake_problem(op: _torch.OpOverload, args: Any, kwargs: Any, returned: Any) -> str | None:
    mode = _torch.symbolic_mode()
    args, kwargs = map_leaves(
        lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    try:
        with _torch.fake_execution(mode):
            promised = leaves(op(*args, **kwargs))
    except Exception as error:
        return f"its fake function is missing, or fails. {summary_of(error)}"
    if len(promised) != len(results := leaves(returned)):
        count = counted(len(promised), "result")
        return f"its fake function gives {count}, and its body {len(results)}."
    for index, (fake, real) in enumerate(zip(promised, results, strict=True)):
        place = f"as result {index}, " if results[1:] else ""
        if not _describes(fake, real):
            return f"{place}its fake function gives {_shown(fake)}, and its body {_shown(real)}."
        if storage_ids(fake) & storage_ids((args, kwargs)) and not declares_alias(op):
            return (
                f"{place}its fake function gives an argument, or a view of one. Make a new tensor."
            )
    return None


def symbolic_problem(
    op: _torch.OpOverload, args: Any, kwargs: Any, token_dims: Mapping[int, int], count: int
) -> str | None:
    """`token_dims` is by the id of a tensor."""
    mode = _torch.symbolic_mode()
    tokens = _torch.new_size(mode, count)

    def fake(x: Any) -> Any:
        if id(x) not in token_dims:
            return mode.from_tensor(x) if isinstance(x, Tensor) else x
        with _torch.fake_execution(mode):
            shape, _ = padded_layout(x, token_dims[id(x)], tokens)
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


def declares_alias(op: _torch.OpOverload) -> bool:
    return any(result.alias_info is not None for result in _torch.schema_of(op).returns)


def _describes(fake: Any, real: Any) -> bool:
    """What is symbolic here depends on data, so any value will do."""
    if not (isinstance(fake, Tensor) and isinstance(real, Tensor)):
        are_scalars = not isinstance(fake, Tensor) and not isinstance(real, Tensor)
        return are_scalars and (isinstance(fake, SYMBOLIC) or fake == real)
    if (fake.dtype, fake.device, fake.dim()) != (real.dtype, real.device, real.dim()):
        return False
    pairs = [*zip(fake.shape, real.shape, strict=True)]
    if real.numel():
        dims = zip(real.shape, fake.stride(), real.stride(), strict=True)
        pairs += [(promised, stride) for size, promised, stride in dims if size > 1]
    return all(isinstance(promised, SYMBOLIC) or promised == found for promised, found in pairs)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{form_of(value)} with strides {[*value.stride()]}"
    return repr(value)
