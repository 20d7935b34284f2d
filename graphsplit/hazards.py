"""Notice code inside a piece that a graph would freeze or could not hold.

The traced graph does not show what the body of an ordinary custom op does. So whatever is
unsafe to capture reports itself here, and whoever is running the piece decides what follows.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphsplit.errors import Reason
from graphsplit.source import source_of_stack

MAKE_SPLIT_OP = (
    "move this code into a function marked with `@graphsplit.split_op`, or name the op that it "
    'belongs to in the "split_ops" option.'
)
HOST_SYNC = "it waits for the device, which a CUDA graph cannot do."

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[Reason], None], piece_source: str | None) -> Iterator[None]:
    # Less this frame and contextlib's. The caller's own lines are not to blame.
    depth = len(list(traceback.walk_stack(inspect.currentframe()))) - 2

    def locate(cause: str) -> None:
        inside_piece = traceback.extract_stack()[depth:]
        listener(Reason(cause, MAKE_SPLIT_OP, source_of_stack(inside_piece) or piece_source))

    token = _listener.set(locate)
    try:
        yield
    finally:
        _listener.reset(token)


def report(cause: str) -> None:
    """Does nothing unless a piece is being tried out or captured."""
    listener = _listener.get()
    if listener is not None:
        listener(cause)
