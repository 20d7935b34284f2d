"""Make fake tensors and symbolic sizes, run code on them, and read the guards that this adds."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager


def is_plain_fake(value: Any) -> bool:
    """Whether `value` is a strided fake tensor of which nothing is known but its layout."""
    return (
        type(value) is FakeTensor
        and value.constant is None
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def new_fake(mode: FakeTensorMode, count: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a fake `torch.empty(count)`, bypassing the fake mode's dispatch."""
    with in_kernel_invocation_manager(mode):
        return FakeTensor(mode, torch.empty(count, dtype=dtype, device="meta"), device)


def fake_view(fake: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    """Return `fake.as_strided(...)`, bypassing the fake mode's dispatch and autograd."""
    with in_kernel_invocation_manager(fake.fake_mode):
        view = fake.as_strided(shape, strides, offset)
    return FakeTensor(fake.fake_mode, view, fake.fake_device)


def fake_has_dynamic_size(op: OpOverload, args: Any, kwargs: Any) -> bool | None:
    """Whether the op's fake function says that a size depends on data. None if it cannot say."""
    from torch._subclasses.fake_tensor import DynamicOutputShapeException
    from torch.utils._pytree import tree_map_only

    mode = FakeTensorMode(allow_fallback_kernels=False)
    try:
        args, kwargs = tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
        with mode:
            op(*args, **kwargs)
    except Exception as error:
        return isinstance(error, DynamicOutputShapeException) or None
    return False


@contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run code on fake tensors again, leaving no trace in Dynamo's bookkeeping."""
    assert mode.shape_env is not None
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        mode.allow_non_fake_inputs = allowed


def below_autograd() -> Any:
    """Let ops like `linear` reach a dispatch mode whole, as inference mode does.

    Unlike inference mode, this cannot be seen from Python.
    """
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined]


def copy_with_fake_tensors(value: Any, mode: FakeTensorMode) -> Any:
    from torch._dynamo.utils import deepcopy_to_fake_tensor

    return deepcopy_to_fake_tensor(value, mode)


def symbolic_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv()
    # torch's own method imports Inductor and export, which is slow.
    vars(sizes)["_get_user_frame"] = _frame_outside_torch
    return FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True)


def _frame_outside_torch() -> FrameType | None:
    frame, skipped = sys._getframe().f_back, (os.path.dirname(torch.__file__) + os.sep, "<string>")
    while frame is not None and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return frame


def new_size(mode: FakeTensorMode, hint: int) -> torch.SymInt:
    """Return a symbol of at least 2. Python takes the branches that it would take for `hint`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    assert mode.shape_env is not None
    # torch gives equal sources one symbol.
    source = ConstantSource(f"tokens{len(mode.shape_env.var_to_sources)}")
    symbol = mode.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]


def without_guards(mode: FakeTensorMode) -> Any:
    """Return a context manager in which sizes are compared at their hints, and add no guard."""
    assert mode.shape_env is not None
    return mode.shape_env.suppress_guards()


def guard_count(mode: FakeTensorMode) -> int:
    assert mode.shape_env is not None
    return len(mode.shape_env.guards)


def size_guards(mode: FakeTensorMode) -> list[tuple[Any, str | None]]:
    """Return each guard on the sizes, with the "path:line" that caused it."""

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
    """Replace the symbols that were later found equal to other symbols or to numbers."""
    assert mode.shape_env is not None
    return mode.shape_env.replace(expression)


@contextmanager
def refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Make code raise where it would add a guard on the sizes. torch logs no such failure."""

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
