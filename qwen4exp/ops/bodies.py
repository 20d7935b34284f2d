"""Choose what an op's body runs: its Triton kernels, or its reference."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import (
    HAS_TRITON,
    IS_INTERPRETED,
    KernelTooLargeError,
    has_kernels,
    version_of,
)
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.ops.fp8 import FP8

_P = ParamSpec("_P")
_R = TypeVar("_R")
_uses_kernels: ContextVar[bool] = ContextVar("uses_kernels", default=False)


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    token = _uses_kernels.set(enabled)
    try:
        yield
    finally:
        _uses_kernels.reset(token)


def reference_or_triton(
    reference: Callable[_P, _R], launcher: Callable[_P, _R]
) -> Callable[_P, _R]:
    """Return an op's body, which runs the launcher under `use_kernels`, or else the reference."""

    @functools.wraps(reference)
    def body(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return (launcher if _uses_kernels.get() else reference)(*args, **kwargs)
        except KernelTooLargeError as error:
            fix = "Pass kernels=False (--no-kernels)."
            raise Qwen4ExpError(f"at this config's sizes, {error} {fix}") from None

    return body


def with_epilogue(
    reference: Callable[..., Tensor], epilogue: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Return a fused op's reference, which takes the op's arguments and then the epilogue's."""
    own, (_, *others) = (
        inspect.signature(reference),
        inspect.signature(epilogue).parameters.values(),
    )
    count = len(own.parameters)

    def both(*args: Any) -> Tensor:
        return epilogue(reference(*args[:count]), *args[count:]).contiguous()

    vars(both)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *others])
    return both


def why_no_kernels(
    device: torch.device, dtypes: Collection[torch.dtype | None], uses_graphs: bool
) -> str | None:
    """Return why the kernels cannot run and how to fix that, or None if they can."""
    if not HAS_TRITON:
        return "Triton 3.6 or later is not installed. Install it, or pass kernels=False"
    if IS_INTERPRETED:
        fault = "with TRITON_INTERPRET set, {}. Unset it, or {}".format
        if version_of("triton") < (3, 7) and version_of("numpy") >= (2, 4):
            return fault("Triton 3.6 fails on this numpy", "install 'numpy<2.4'")
        if torch.bfloat16 in dtypes:
            return fault("bfloat16 comes out wrong", "use float32")
        if FP8 in dtypes:
            return fault("FP8 comes out wrong", "pass kernels=False")
        if uses_graphs:
            return fault("they run on the host, which no graph can record", "pass mode='eager'")
        return None
    if device.type == "cpu":
        return "they need a GPU, or TRITON_INTERPRET=1 and float32. Otherwise leave kernels unset"
    minor, where = (9, " for FP8") if FP8 in dtypes else (0, "")
    if not has_kernels(device, (8, minor)):
        return (
            f"they need an NVIDIA GPU of compute capability 8.{minor} or later{where}. "
            "Pass kernels=False"
        )
    return None
