"""What all the assertions have in common."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from graphsplit.errors import GraphsplitError


class MismatchError(GraphsplitError, AssertionError):
    """An assertion does not hold. One that cannot be checked raises a plain `GraphsplitError`."""


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A sole argument needs no tuple."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def tallied(lines: Iterable[str]) -> list[str]:
    return [line if n == 1 else f"{line} ({n} times)" for line, n in Counter(lines).items()]
