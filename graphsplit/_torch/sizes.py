"""Symbolic sizes, and the guards that tracing puts on them."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode


def symbolic_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv()
    vars(sizes)["_get_user_frame"] = _frame_outside_torch  # Its own imports Inductor and export.
    return FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True)


def _frame_outside_torch() -> FrameType | None:
    frame, theirs = sys._getframe().f_back, (os.path.dirname(torch.__file__) + os.sep, "<string>")
    while frame is not None and frame.f_code.co_filename.startswith(theirs):
        frame = frame.f_back
    return frame


def new_size(mode: FakeTensorMode, hint: int) -> torch.SymInt:
    """A symbol of at least 2. Python takes the branches that it would take for `hint`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    assert mode.shape_env is not None
    symbol = mode.shape_env.create_symbol(hint, ConstantSource("tokens"), DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]


def guard_count(mode: FakeTensorMode) -> int:
    assert mode.shape_env is not None
    return len(mode.shape_env.guards)


def size_guards(mode: FakeTensorMode) -> list[tuple[Any, str | None]]:
    """What tracing has assumed of the sizes, each with the "path:line" that made it assume so."""

    def source(place: Any) -> str | None:
        frame = place.framework_loc
        if found := re.search(r"# (.+):(\d+) in \S+$", place.maybe_user_loc or ""):
            # Dynamo leaves out the start of the path.
            paths = [code.co_filename for code in TracingContext.get_traced_code() or ()]
            return next((f"{path}:{found[2]}" for path in paths if path.endswith(found[1])), None)
        return f"{frame.filename}:{frame.lineno}" if hasattr(frame, "lineno") else None

    assert mode.shape_env is not None
    return [(guard.expr, source(guard.sloc)) for guard in mode.shape_env.guards]


def with_known_sizes(mode: FakeTensorMode, expression: Any) -> Any:
    """Without the symbols that were later found equal to others, or to numbers."""
    assert mode.shape_env is not None
    return mode.shape_env.replace(expression)


@contextmanager
def refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Code that would have to assume more of the sizes raises instead. torch logs no failure."""

    def refuse(expression: Any, _: Any) -> NoReturn:
        raise RuntimeError(f"it depends on whether {expression}, which can vary with the sizes")

    def drop(record: logging.LogRecord) -> bool:
        return False

    names = (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.recording",
    )
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    assert mode.shape_env is not None
    _ = mode.shape_env._check_frozen  # If torch drops it, nothing would call the replacement.
    vars(mode.shape_env)["_check_frozen"] = refuse
    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        vars(mode.shape_env).pop("_check_frozen", None)
        for logger in loggers:
            logger.removeFilter(drop)
