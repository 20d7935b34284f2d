"""The backend's options, checked before anything runs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from graphsplit.errors import GraphsplitError, suggest
from graphsplit.targets import Target, resolve

_CHOICES = {"compiler": ("inductor", "eager"), "graphs": ("piecewise", "none")}


@dataclass(frozen=True)
class Options:
    split_ops: tuple[Target, ...] = ()
    compiler: str = "inductor"
    graphs: str = "piecewise"
    simulate: bool = False
    borrow_outputs: bool = False
    max_recordings: int = 64

    @classmethod
    def parse(cls, given: object) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise GraphsplitError(f"options must be a dict, not {type(given).__name__}.")
        return cls(**{name: _checked(name, value) for name, value in given.items()})


def _checked(name: str, value: Any) -> Any:
    names = [option.name for option in fields(Options)]
    if name not in names:
        raise GraphsplitError(
            f"unknown option {name!r}.{suggest(name, names)} The options are {', '.join(names)}."
        )
    if name == "split_ops":
        several = isinstance(value, list | tuple | set | frozenset)
        return tuple(map(resolve, value if several else [value]))
    if name in _CHOICES:
        valid, expected = value in _CHOICES[name], " or ".join(map(repr, _CHOICES[name]))
    elif name == "max_recordings":
        valid, expected = type(value) is int and value > 0, "a positive integer"
    else:
        valid, expected = isinstance(value, bool), "True or False"
    if not valid:
        hint = suggest(value, _CHOICES.get(name, ()))
        raise GraphsplitError(f"option {name!r} must be {expected}, not {value!r}.{hint}")
    return value
