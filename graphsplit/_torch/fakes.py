"""Make fake tensors and symbolic sizes, run code on them, and read the guards that this adds."""

import copy
import dataclasses
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    FakeCopyMode,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)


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


def copy_with_fake_tensors(
    value: Any, mode: FakeTensorMode, memo: dict[int, Any] | None = None
) -> Any:
    with FakeCopyMode(mode):
        return copy.deepcopy(value, memo)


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

    assert mode.shape_env is not None
    _ = mode.shape_env._check_frozen  # If torch drops it, nothing would call the replacement.
    vars(mode.shape_env)["_check_frozen"] = refuse
    try:
        with without_logs():
            yield
    finally:
        vars(mode.shape_env).pop("_check_frozen", None)


@contextmanager
def without_logs() -> Iterator[None]:
    """Keep torch from logging the failures of ops on fake tensors."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    names = (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.recording",
    )
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(drop)


def new_unbacked_size(mode: FakeTensorMode) -> torch.SymInt:
    """Return a size of which nothing is known. The next node that Dynamo adds must return it."""
    assert mode.shape_env is not None
    size = mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def let_attention_ask(mode: FakeTensorMode, examples: Mapping[Any, Any]) -> None:
    """Answer what traced attention asks of an unbacked size, from that size's `examples`.

    It asks whether the size is its mask's, where other ops only assert. On a GPU it also asks in
    order to choose a kernel, which the real call does again.
    """
    from torch._dynamo.utils import get_current_node

    sizes = mode.shape_env
    assert sizes is not None
    evaluate = sizes.evaluate_expr

    def answer(question: Any, *args: Any, **kwargs: Any) -> Any:
        op = getattr(get_current_node(), "target", None)
        is_ours = not examples.keys().isdisjoint(getattr(question, "free_symbols", ()))
        if not is_ours or op is not torch.nn.functional.scaled_dot_product_attention:
            return evaluate(question, *args, **kwargs)
        with sizes.suppress_guards():
            found = evaluate(question.xreplace(examples))
        is_of_mask = isinstance(question, sympy.Ne) and not found and 1 not in question.args
        if is_of_mask and all(side.is_Atom or side.is_Add for side in question.args):
            sizes.guard_or_defer_runtime_assert(~question, "the mask does not fit the keys")
        return found

    vars(sizes)["evaluate_expr"] = answer


@contextmanager
def running_node(node: torch.fx.Node) -> Iterator[None]:
    """Say which node runs on fake tensors in this block, as Dynamo does."""
    from torch._dynamo.utils import set_current_node

    with set_current_node(node):
        yield


@contextmanager
def sizes_from_data(mode: FakeTensorMode) -> Iterator[None]:
    """Let ops such as `nonzero` run on fake tensors, as they do under `fullgraph`."""
    assert mode.shape_env is not None
    settings = mode.shape_env.settings
    mode.shape_env.settings = dataclasses.replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        mode.shape_env.settings = settings


@contextmanager
def unguarded_sizes(
    mode: FakeTensorMode, examples: Mapping[Any, Any], *, pins: bool = False, others: bool = False
) -> Iterator[set[Any]]:
    """Answer some questions about sizes for this call alone, and add no guard for them.

    Those are the questions about a symbol that has one of the `examples`. With `pins`, they are
    also those that pin a size to one value, whose symbols this yields. `others` adds all the rest.
    """
    sizes, pinned = mode.shape_env, set[Any]()
    assert sizes is not None

    def answering(method: Callable[..., Any]) -> Callable[..., Any]:
        def answer(question: Any, *args: Any, **kwargs: Any) -> Any:
            concrete = question.xreplace(examples)
            with sizes.suppress_guards():
                found = method(concrete, *args, **kwargs)
            if others or concrete != question:
                return found
            if pins and _pins_a_size(question, found):
                pinned.update(question.free_symbols)
                return found
            return method(question, *args, **kwargs)

        return answer

    names = ("evaluate_expr", "guard_or_defer_runtime_assert")
    methods = {name: getattr(sizes, name) for name in names}
    was_cached = mode.cache_enabled
    if pins or others or examples:
        vars(sizes).update({name: answering(method) for name, method in methods.items()})
        # A cached result would let a later op skip the guards that were left out here.
        mode.cache_enabled = False
    try:
        yield pinned
    finally:
        mode.cache_enabled = was_cached
        vars(sizes).update(methods)


def _pins_a_size(question: Any, answer: Any) -> bool:
    if isinstance(question, sympy.Eq | sympy.Ne):
        return bool(answer) == isinstance(question, sympy.Eq)
    return isinstance(question, sympy.Expr)
