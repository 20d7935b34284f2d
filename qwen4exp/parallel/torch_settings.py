"""torch's global settings that change a result. All ranks take rank 0's.

Otherwise ranks would round differently, and in the end choose different tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import backends

Values = tuple[Any, ...]
_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: Any, name: str) -> _Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


def _set_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _precision(backend: Any, older: Callable[[str], None]) -> _Setting:
    """Set both of torch's TF32 switches, since reading the older one raises if they disagree."""
    read, write = _attribute(backend, "fp32_precision")

    def write_both(value: str) -> None:
        older(value)
        write(value)

    return read, write_both


def _set_older_matmul(value: str) -> None:
    backends.cuda.matmul.allow_tf32 = value == "tf32"


def _set_older_conv(value: str) -> None:
    backends.cudnn.allow_tf32 = value == "tf32"


_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_determinism, _set_determinism),
    _precision(backends.cuda.matmul, _set_older_matmul),
    _precision(backends.cudnn.conv, _set_older_conv),  # type: ignore[attr-defined]
    _attribute(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    _attribute(backends.mkldnn, "enabled"),
    *(_attribute(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _attribute(backends.cuda.matmul, "allow_fp16_accumulation"),
    _attribute(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
]


def current() -> Values:
    return tuple(read() for read, _ in _SETTINGS)


def adopt(values: Values) -> None:
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if read() != value:
            write(value)
