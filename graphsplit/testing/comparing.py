"""Say how a value differs from the one that it should equal."""

import enum
import math
import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit.base.tensors import have_same_bits
from graphsplit.errors import GraphsplitError
from graphsplit.guards.flatten import CONSTANTS, as_key

# A few units in the last place. A fused op rounds at other points than its parts.
_ROUNDING = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}
_MASK_SIZE, _MASK_RATIO = 1000, 100


@dataclass(frozen=True)
class Tolerance:
    given: float | None
    roundings: int = 1
    """How many of its dtype's an element may be off by, if no tolerance is given."""

    def __post_init__(self) -> None:
        given = self.given
        if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
            raise GraphsplitError(f"tolerance must be a number, 0 or more, not {given!r}.")

    def at(self, dtype: torch.dtype) -> float:
        rounding = _ROUNDING.get(dtype, torch.finfo(dtype).eps)
        return self.roundings * rounding if self.given is None else self.given


def form_of(tensor: Tensor) -> str:
    return f"{tensor.dtype}{[*tensor.shape]} on {tensor.device}"


def is_unchanged(now: Any, before: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        if form_of(now) != form_of(before):
            return False
        is_one_copy = (now.data_ptr(), now.stride()) == (before.data_ptr(), before.stride())
        return is_one_copy or have_same_bits(now, before)
    return type(now) is type(before) and as_key(now) == as_key(before)


def difference(
    got: Tensor, wanted: Tensor, before: Tensor | None, tolerance: Tolerance
) -> str | None:
    """NaN passes only where it was `before` and both sides have left it."""
    if form_of(got) != form_of(wanted):
        return f"is {form_of(got)}, and should be {form_of(wanted)}."
    if before is not None and form_of(before) != form_of(got):
        before = None
    if not (got.is_floating_point() or got.is_complex()):
        is_right = got == wanted
    else:
        bound = tolerance.at(got.dtype.to_real())
        wide = torch.complex128 if got.is_complex() else torch.float64
        got, wanted = got.to(wide), wanted.to(wide)
        sizes = wanted.abs().where(wanted.isfinite(), torch.nan)
        is_right = got == wanted
        if before is not None:
            before = before.to(wide)
            is_right |= got.isnan() & wanted.isnan() & before.isnan()
        # What the rest of a cache holds says nothing of the size of what was written.
        counts = ~_is_mask(wanted.real)
        written = sizes[counts if before is None else counts & (wanted != before)]
        is_right |= (got - wanted).abs() <= bound * (sizes + written.nanmean().nan_to_num())
    if not len(wrong := (~is_right).nonzero()):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong):,} of {got.numel():,} elements. At {[*first]} it is "
        f"{_shown(got[first].item())}, and should be {_shown(wanted[first].item())}."
    )


def _is_mask(values: Tensor) -> Tensor:
    """A stand-in for minus infinity says nothing of the size of the other values."""
    largest = values.nan_to_num(0, 0, 0).max().item() if values.numel() else 0
    return values < -max(_MASK_SIZE, _MASK_RATIO * largest)


def first_difference(
    got: Mapping[str, Any],
    wanted: Mapping[str, Any],
    before: Mapping[str, Any],
    tolerance: Tolerance,
) -> str | None:
    """Each maps paths to values. A container's items have paths of their own."""
    for path, expected in wanted.items():
        if path not in got:
            return f"`{path}` is missing, and should be {_shown(expected)}."
        if path in before and all(is_unchanged(x[path], before[path]) for x in (got, wanted)):
            continue
        if problem := _value_difference(got[path], expected, before.get(path), tolerance):
            return f"`{path}` {problem}"
    extra = next((path for path in got if path not in wanted), None)
    return extra and f"`{extra}` is {_shown(got[extra])}, and should not exist."


def comparable(value: Any) -> Any:
    """What stands for a value that is no tensor. Each call may make an object of its own."""
    is_plain = type(value) in CONSTANTS or isinstance(value, numbers.Number | enum.Enum | type)
    return value if is_plain else _Instance(type(value))


@dataclass(frozen=True)
class _Instance:
    kind: type


def _value_difference(got: Any, wanted: Any, before: Any, tolerance: Tolerance) -> str | None:
    if isinstance(got, Tensor) and isinstance(wanted, Tensor):
        return difference(got, wanted, before if isinstance(before, Tensor) else None, tolerance)
    if isinstance(got, float) and isinstance(wanted, float):
        # It has most likely come out of a float32 tensor.
        is_right = math.isclose(got, wanted, rel_tol=2 * tolerance.at(torch.float32))
    else:
        is_right = is_unchanged(got, wanted)
    return None if is_right else f"is {_shown(got)}, and should be {_shown(wanted)}."


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return form_of(value)
    if isinstance(value, _Instance):
        return f"a {value.kind.__name__}"
    return f"{value:.6g}" if isinstance(value, float | complex) else reprlib.repr(value)
