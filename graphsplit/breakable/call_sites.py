"""Say where in an uncompiled model a call is made, in terms that are the same in every run."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from graphsplit import _torch
from graphsplit.utils.source import is_user_file

Site = tuple[str, str | None]
"""The name of what runs between graphs, and the model's line that calls it."""


def call_model(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the model. This frame marks where `model_frames` ends."""
    return model(*args, **kwargs)


def model_frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames inside the running model, innermost first."""
    frame = innermost or inspect.currentframe()
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back


def line_in_model(innermost: FrameType | None = None) -> str | None:
    """Return the user's line inside the model. One made of torch's own modules has none."""
    frame = next((x for x in model_frames(innermost) if is_user_file(x.f_code.co_filename)), None)
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_in_compiled_code() -> bool:
    """Whether the model has called `torch.compile`d code, whose torch calls a run may not see."""
    return any(map(_torch.is_compiled_call, model_frames()))


class TorchCall(NamedTuple):
    """One call of a torch function in a run."""

    function: Any
    line: str | None
    earlier: int
    """How often that line has called the function before."""


class TorchCalls:
    """Numbers the torch calls of one run."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Any, str | None]] = Counter()

    def add(self, function: Any) -> TorchCall:
        site = function, line_in_model()
        self._counts[site] += 1
        return TorchCall(*site, self._counts[site] - 1)
