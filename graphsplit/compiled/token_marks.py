"""How `wrap` and `explain` tell a trace which dims of its inputs count the tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from graphsplit import _torch
from graphsplit.declarations.options import AxisDims
from graphsplit.errors import Reason

# `wrap` sets this attribute on its token arguments: the rank of each among them, and its dims.
TOKEN_DIM = "graphsplit_token_dim"


class TokenMarks:
    """The marks of one call. They must be removed, or they would affect other compilations."""

    def __init__(self, token_dims: Sequence[tuple[Tensor, AxisDims]]) -> None:
        self._before = [(tensor, set(vars(tensor))) for tensor, _ in token_dims]
        self.refusal: Reason | None = None
        """Why the model has failed to trace with a symbolic token count, if it has."""

    def remove(self) -> None:
        for tensor, attributes in self._before:
            for name in vars(tensor).keys() - attributes:
                if _torch.is_tensor_mark(tensor, name):  # The model may have set others.
                    vars(tensor).pop(name, None)


current: ContextVar[TokenMarks | None] = ContextVar("marks", default=None)


@contextmanager
def symbolic(token_dims: Sequence[tuple[Tensor, AxisDims]]) -> Iterator[TokenMarks]:
    """Mark these dims of these tensors as dynamic token dims, for traces in this block."""
    token = current.set(marks := TokenMarks(token_dims))
    try:
        for rank, (tensor, dims) in enumerate(token_dims):
            setattr(tensor, TOKEN_DIM, (rank, dims))
            for dim in dims:
                if dim is not None:
                    _torch.mark_dynamic(tensor, dim)
        yield marks
    finally:
        marks.remove()
        current.reset(token)
