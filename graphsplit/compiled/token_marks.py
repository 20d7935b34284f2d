"""How `wrap` and `explain` tell a trace which dims of its inputs count the tokens."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from torch import Tensor

from graphsplit import _torch
from graphsplit.declarations.options import AxisDims
from graphsplit.errors import Reason
from graphsplit.padding.plan import MOVE_TO_SPLIT_OP
from graphsplit.utils.source import source_of_error

# `wrap` sets this attribute on its token arguments: the rank of each among them, and its dims.
TOKEN_DIM = "graphsplit_token_dim"


class TokenMarks:
    """The marks of one call, for the traces in a `with` block.

    Most calls trace nothing, and Dynamo's guards accept an unmarked tensor. So the tensors are
    found and marked only by `add`.
    """

    def __init__(self, find: Callable[[], Sequence[tuple[Tensor, AxisDims]]]) -> None:
        self._find = find
        self._before: list[tuple[Tensor, set[str]]] = []
        self.refusal: Reason | None = None
        """Why the model has failed to trace with a symbolic token count, if it has."""

    def __enter__(self) -> "TokenMarks":
        self._token = current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
        current.reset(self._token)

    def add(self) -> None:
        """Mark the token dims as dynamic. Call this before a trace."""
        if self._before or self.refusal:
            return
        token_dims = self._find()
        self._before = [(tensor, set(vars(tensor))) for tensor, _ in token_dims]
        for rank, (tensor, dims) in enumerate(token_dims):
            setattr(tensor, TOKEN_DIM, (rank, dims))
            for dim in dims:
                if dim is not None:
                    _torch.mark_dynamic(tensor, dim)

    def remove(self) -> None:
        """Remove the marks, which would affect other compilations."""
        for tensor, attributes in self._before:
            for name in vars(tensor).keys() - attributes:
                if _torch.is_tensor_mark(tensor, name):  # The model may have set others.
                    vars(tensor).pop(name, None)


current: ContextVar[TokenMarks | None] = ContextVar("marks", default=None)


def refusal_for(error: BaseException) -> Reason:
    """Return why a model is not padded, given the error of its trace with symbolic sizes."""
    cause = "an op here cannot be traced with a symbolic token count."
    return Reason(cause, MOVE_TO_SPLIT_OP, source_of_error(error))
