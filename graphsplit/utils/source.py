"""Find the user's own line, as "path:line", in a stack that is mostly library frames."""

import contextlib
import functools
import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import fx

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (
    OUR_FOLDER,
    TORCH_FOLDER,
    contextlib.__file__,
    os.path.join(os.path.dirname(contextlib.__file__), "warnings.py"),
    "<eval_with_key>",
)
# Our passes, Triton's own code, and Inductor's generated code.
_OTHER_LIBRARIES = re.compile(
    r"[/\\](graphsplit_passes[/\\]|triton[/\\](runtime|testing|backends)|c[a-z2-7]{51}\.py$)"
)
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


@functools.lru_cache(maxsize=1024)
def is_user_file(path: str) -> bool:
    """Whether the file is not graphsplit's, torch's or Triton's, nor generated code."""
    return not path.startswith(_LIBRARIES) and not _OTHER_LIBRARIES.search(path)


def _innermost_user_line(frames: Iterable[tuple[str, object]]) -> str | None:
    lines = [f"{path}:{line}" for path, line in frames if is_user_file(path)]
    return lines[-1] if lines else None


def source_of_stack(stack: Iterable[traceback.FrameSummary]) -> str | None:
    return _innermost_user_line((frame.filename, frame.lineno) for frame in stack)


def source_of_error(error: BaseException) -> str | None:
    """Return the user's line that raised. For Dynamo's errors, that is the line being traced."""
    traced = getattr(error, "real_stack", None)
    return source_of_stack(traced or traceback.extract_tb(error.__traceback__))


def calling_line() -> str | None:
    return line_of_frame(inspect.currentframe())


def line_of_frame(frame: FrameType | None) -> str | None:
    """Return the line of `frame`, or of its nearest caller that is the user's code."""
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def source_of_node(node: fx.Node) -> str | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    # A model made of torch's own modules has no other line to offer.
    others = [":".join(frame) for frame in frames if not frame[0].startswith(OUR_FOLDER)]
    return _innermost_user_line(frames) or (others[-1] if others else None)


def name_and_line(subject: Any) -> tuple[str, str | None]:
    """Return the name and first line of a module's `forward`, a function or a code object."""
    code: Any = subject.forward if isinstance(subject, torch.nn.Module) else subject
    if not isinstance(code, CodeType):
        code = getattr(inspect.unwrap(code), "__code__", None)
    line = f"{code.co_filename}:{code.co_firstlineno}" if isinstance(code, CodeType) else None
    if isinstance(subject, torch.nn.Module):
        return f"{type(subject).__name__}.forward", line
    name = code.co_qualname if line else type(subject).__name__
    name = name.rpartition("<locals>.")[2]
    return re.sub(r"torch_dynamo_resume_in_(.+)_at_\d+$", r"\1, after a graph break", name), line


def calling_from(source: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of (args, kwargs) that calls `function` from a frame at `source`."""
    return functools.partial(_caller_at(source), function)


@functools.cache
def _caller_at(source: str | None) -> Callable[..., Any]:
    path, _, line = (source or f"{__file__}:1").rpartition(":")
    caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    return FunctionType(caller.__code__.replace(co_filename=path, co_firstlineno=int(line)), {})
