"""The error for bad input, and checks that raise it."""

import math
import numbers
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from graphsplit import GraphsplitError


class Qwen4ExpError(GraphsplitError, ValueError):
    """A config, checkpoint, option or request that cannot be used."""


class RankError(Qwen4ExpError):
    """One of the model's processes has ended, which stops all the others."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Start the block's errors with the name of what they are about."""
    try:
        yield
    except Qwen4ExpError as error:
        raise Qwen4ExpError(f"{name}: {error}") from None


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not is_integer(value) or not least <= value <= most:
        raise Qwen4ExpError(f"{name} must be an integer {_span(least, most)}, not {value!r:.80}.")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= min(most, sys.float_info.max):
        raise Qwen4ExpError(f"{name} must be a number {_span(least, most)}, not {value!r:.80}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise Qwen4ExpError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r:.80}.")
    return value


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"
