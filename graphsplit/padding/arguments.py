"""Find which of a call's arguments have a row for each token."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.declarations.options import AxisDims, Options
from graphsplit.errors import GraphsplitError, suggest
from graphsplit.padding.plan import Counts
from graphsplit.utils.nesting import tensors_in


class TokenArguments:
    """Applies the "token_dims" option to the arguments of one model."""

    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        try:
            signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
            parameters = list(signature.parameters.values())
        except (TypeError, ValueError):
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._dims = {
            self.name_of(key) if isinstance(key, int) else key: dim
            for key, dim in options.argument_token_dims.items()
        }
        self.are_named = bool(self._dims)
        """Whether the user has named the arguments. Otherwise they are guessed."""
        names = [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for name in options.argument_token_dims:
                if isinstance(name, str) and name not in names:
                    raise GraphsplitError(
                        f"token_dims names {name!r}, but the model takes no such argument."
                        f"{suggest(name, names)}"
                    )

    def name_of(self, position: int) -> str:
        known = 0 <= position < len(self._positional)
        return self._positional[position] if known else f"args[{position}]"

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """Return all the arguments of a call by name."""
        return {self.name_of(position): arg for position, arg in enumerate(args)} | kwargs

    def candidates(self, args: Any, kwargs: Any) -> list[tuple[Tensor, AxisDims]]:
        """Return the tensors that may have a row for each token, each with its token dims.

        If the user has named none, the caller must leave out those that turn out to be mutated.
        """
        if not self.are_named:
            tensors = tensors_in((args, kwargs))
            return [(t, (0,)) for t in tensors if t.dim() and not _torch.is_marked_static(t)]
        found: list[tuple[Tensor, AxisDims]] = []
        given = self.named(args, kwargs)
        for name, dims in self._dims.items():
            for tensor in tensors_in(given.get(name)):
                # The first tensor has the counts. Another may lack one of two axes, as labels do.
                may_lack = bool(found) and len(dims) > 1
                found.append((tensor, dims_in(tensor, name, dims, may_lack=may_lack)))
        if not found:
            raise GraphsplitError(
                f"this call has no tensor in {', '.join(map(repr, self._dims))}, which token_dims "
                f"names. Its arguments are {', '.join(map(repr, given))}. Tensors inside objects "
                "are never padded: pass them directly, or in tuples, lists and dicts."
            )
        return found


def dims_in(tensor: Tensor, name: str, dims: AxisDims, *, may_lack: bool = False) -> AxisDims:
    """Return `dims` counted from the front. Raise for one that the tensor `name` must not lack."""
    rank, found = tensor.dim(), list[int | None]()
    for dim in dims:
        is_there = dim is not None and -rank <= dim < rank and dim % rank not in found
        if not (is_there or may_lack or dim is None):
            raise GraphsplitError(
                f"token_dims gives {name!r} dim {dim}, but its shape is {[*tensor.shape]}."
            )
        found.append(dim % rank if is_there else None)  # type: ignore[operator]
    return tuple(found)


def counts_of(shapes: Sequence[tuple[Sequence[Any], AxisDims]]) -> tuple[Any, ...]:
    """Return the count along each axis: its size in the first shape that has the axis, or 1."""
    return tuple(
        [
            next((shape[dims[axis]] for shape, dims in shapes if dims[axis] is not None), 1)  # type: ignore[index]
            for axis in range(len(shapes[0][1]))
        ]
    )


def padded_axes(shape: Sequence[int], dims: AxisDims, counts: Counts) -> dict[int, int]:
    """Return the axis of each dim to pad. A size of 1, or other than the count, is not padded."""
    return {
        dim: axis
        for axis, dim in enumerate(dims)
        if dim is not None and shape[dim] == counts[axis] > 1
    }
