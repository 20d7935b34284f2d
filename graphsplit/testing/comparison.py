"""Compare a value with the one that it should equal, and report a mismatch."""

import enum
import math
import numbers
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit.errors import GraphsplitError
from graphsplit.guards.flatten import CONSTANTS, as_key
from graphsplit.utils.tensors import have_same_bits

# A few units in the last place. A fused op rounds at other points than its parts.
_ROUNDING = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}
_MASK_SIZE, _MASK_RATIO = 1000, 100


class MismatchError(GraphsplitError, AssertionError):
    """An assertion does not hold. One that cannot be checked raises a plain `GraphsplitError`."""


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Return `args` as a tuple. A sole argument may be given without one."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def tallied(lines: Iterable[str]) -> list[str]:
    """Return each distinct line once, with its count if it repeats."""
    return [line if n == 1 else f"{line} ({n} times)" for line, n in Counter(lines).items()]


@dataclass(frozen=True)
class Tolerance:
    """The relative error that is allowed: the one given, or a multiple of the dtype's rounding."""

    given: float | None
    roundings: int = 1
    """The number of rounding errors that an element may be off by, if no tolerance is given."""

    def __post_init__(self) -> None:
        given = self.given
        if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
            raise GraphsplitError(f"tolerance must be a number, 0 or more, not {given!r}.")

    def at(self, dtype: torch.dtype) -> float:
        rounding = _ROUNDING.get(dtype, torch.finfo(dtype).eps)
        return self.roundings * rounding if self.given is None else self.given


def describe_tensor(tensor: Tensor) -> str:
    """Describe a tensor's dtype, shape and device."""
    return f"{tensor.dtype}{[*tensor.shape]} on {tensor.device}"


def is_unchanged(now: Any, before: Any) -> bool:
    """Whether two values are equal, and in the case of tensors, bit for bit."""
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        if describe_tensor(now) != describe_tensor(before):
            return False
        is_one_copy = (now.data_ptr(), now.stride()) == (before.data_ptr(), before.stride())
        return is_one_copy or have_same_bits(now, before)
    return type(now) is type(before) and as_key(now) == as_key(before)


def difference(
    got: Tensor, wanted: Tensor, before: Tensor | None, tolerance: Tolerance
) -> str | None:
    """Describe how `got` differs from `wanted`, or return None if they agree.

    NaN passes only where it was in `before` and both sides have left it there.
    """
    if describe_tensor(got) != describe_tensor(wanted):
        return f"is {describe_tensor(got)}, and should be {describe_tensor(wanted)}."
    if before is not None and describe_tensor(before) != describe_tensor(got):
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
        # The scale comes from what was written, and not from the rest of a cache.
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
    """Find the stand-ins for minus infinity, which must not set the scale of other values."""
    largest = values.nan_to_num(0, 0, 0).max().item() if values.numel() else 0
    return values < -max(_MASK_SIZE, _MASK_RATIO * largest)


def first_difference(
    got: Mapping[str, Any],
    wanted: Mapping[str, Any],
    before: Mapping[str, Any],
    tolerance: Tolerance,
) -> str | None:
    """Describe the first path whose value differs, or return None.

    Each mapping is from paths to values. A container's items have paths of their own.
    """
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
    """Return what to compare for a value that is not a tensor.

    Each call may make an object of its own, so most objects are compared by their type alone.
    """
    is_plain = type(value) in CONSTANTS or isinstance(value, numbers.Number | enum.Enum | type)
    return value if is_plain else _InstanceOf(type(value))


@dataclass(frozen=True)
class _InstanceOf:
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
        return describe_tensor(value)
    if isinstance(value, _InstanceOf):
        return f"a {value.kind.__name__}"
    return f"{value:.6g}" if isinstance(value, float | complex) else reprlib.repr(value)
