"""The options of the backend and of `wrap`, checked before anything runs."""

import bisect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from graphsplit.errors import GraphsplitError, suggest
from graphsplit.fusing.discovery import check_names
from graphsplit.targets import Target, resolve

GRAPHS = ("piecewise", "full", "none")
_CHOICES = {"compiler": ("inductor", "eager"), "graphs": GRAPHS}
METADATA_PREFIX = "metadata."


@dataclass(frozen=True)
class Options:
    split_ops: tuple[Target, ...] = ()
    compiler: str = "inductor"
    graphs: str = "piecewise"
    capture_sizes: tuple[int, ...] = ()
    """Ascending."""
    token_dims: tuple[tuple[str | int, int], ...] = ()
    simulate: bool = False
    passes: tuple[str, ...] | None = None
    """None for all that are installed."""
    borrow_outputs: bool = False
    max_recordings: int = 64

    @classmethod
    def parse(cls, given: object) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise GraphsplitError(f"options must be a dict, not {type(given).__name__}.")
        return cls(**{name: _checked(name, value) for name, value in given.items()})

    def padded_size(self, count: int) -> int | None:
        """None past the largest size. Traces assume two rows or more, so 0 and 1 are not padded."""
        if count < 2:
            return count
        index = bisect.bisect_left(self.capture_sizes, count)
        return self.capture_sizes[index] if index < len(self.capture_sizes) else None

    @property
    def argument_token_dims(self) -> dict[str | int, int]:
        return {k: dim for k, dim in self.token_dims if not str(k).startswith(METADATA_PREFIX)}

    @property
    def recording_limit(self) -> int:
        """Each capture size, and one token, has room for both kinds of graphs besides."""
        return self.max_recordings + 2 * len(self.capture_sizes) + 2 * bool(self.capture_sizes)


def _checked(name: str, value: Any) -> Any:
    names = [option.name for option in fields(Options)]
    if name not in names:
        raise GraphsplitError(
            f"unknown option {name!r}.{suggest(name, names)} The options are {', '.join(names)}."
        )
    if name == "split_ops":
        several = isinstance(value, list | tuple | set | frozenset)
        return tuple(map(resolve, value if several else [value]))
    if name in ("capture_sizes", "token_dims") and value is None:
        return ()
    if name == "passes":
        if value is None:
            return None
        if isinstance(value, list | tuple | set) and all(isinstance(x, str) for x in value):
            check_names(value)
            return tuple(sorted(value))
        valid, expected = False, 'a list of names, such as ["demo::gated_attention"]'
    elif name == "capture_sizes":
        if isinstance(value, Collection) and all(map(_is_positive, value)):
            return tuple(sorted(set(value)))
        valid, expected = False, "a list of positive integers"
    elif name == "token_dims":
        if isinstance(value, Mapping) and all(
            type(argument) in (str, int) and type(dim) is int for argument, dim in value.items()
        ):
            return tuple(value.items())
        valid, expected = False, 'a dict from argument names to dims, such as {"input_ids": 1}'
    elif name in _CHOICES:
        valid, expected = value in _CHOICES[name], " or ".join(map(repr, _CHOICES[name]))
    elif name == "max_recordings":
        valid, expected = _is_positive(value), "a positive integer"
    else:
        valid, expected = isinstance(value, bool), "True or False"
    if not valid:
        hint = suggest(value, _CHOICES.get(name, ()))
        raise GraphsplitError(f"option {name!r} must be {expected}, not {value!r}.{hint}")
    return value


def _is_positive(value: Any) -> bool:
    return type(value) is int and value > 0
