"""How `wrap` and `explain` tell a trace which dims of its inputs count the tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from graphsplit import _torch

# `wrap` sets this attribute on its token arguments: the rank of each among them, and its dim.
TOKEN_DIM = "graphsplit_token_dim"


@contextmanager
def symbolic(token_dims: Sequence[tuple[Tensor, int]]) -> Iterator[None]:
    """The marks come off again, since they would affect the caller's other compilations."""
    before = [(tensor, set(vars(tensor))) for tensor, _ in token_dims]
    for rank, (tensor, dim) in enumerate(token_dims):
        setattr(tensor, TOKEN_DIM, (rank, dim))
        _torch.mark_dynamic(tensor, dim)
    try:
        yield
    finally:
        for tensor, attributes in before:
            for name in vars(tensor).keys() - attributes:
                vars(tensor).pop(name, None)
