"""The options of the backend and of `wrap`, checked before anything runs."""

import bisect
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from graphsplit.errors import GraphsplitError, suggest
from graphsplit.fusion.discovery import check_names
from graphsplit.utils.targets import Target, resolve

GRAPHS = ("piecewise", "full", "none")
_CHOICES = {"compiler": ("inductor", "eager"), "graphs": GRAPHS}
METADATA_PREFIX = "metadata."
_ENVIRONMENT_VARIABLES = {
    "dump_dir": "GRAPHSPLIT_DUMP_DIR",
    "dump_timings": "GRAPHSPLIT_DUMP_TIMINGS",
    "cache_dir": "GRAPHSPLIT_CACHE_DIR",
}


@dataclass(frozen=True)
class Options:
    """The checked options of one model. Make them with `parse`."""

    split_ops: tuple[Target, ...] = ()
    compiler: str = "inductor"
    graphs: str = "piecewise"
    capture_sizes: tuple[int, ...] = ()
    """The buckets, in ascending order."""
    token_dims: tuple[tuple[str | int, int], ...] = ()
    simulate: bool = False
    passes: tuple[str, ...] | None = None
    """The names of the passes to run, or None for all that are installed."""
    borrow_outputs: bool = False
    max_recordings: int = 64
    dump_dir: str | None = None
    dump_timings: bool = False
    cache_dir: str | None = None
    """The folder of the cache, or None for no cache. `parse` defaults to the user's cache."""

    @classmethod
    def parse(cls, given: object) -> "Options":
        """Check the user's dict of options, and fill in the defaults from the environment."""
        if not isinstance(given, Mapping | None):
            raise GraphsplitError(f"options must be a dict, not {type(given).__name__}.")
        given = dict(given or {})
        unset = {
            name: _from_environment(name)
            for name in _ENVIRONMENT_VARIABLES
            if given.get(name) is None
        }
        options = cls(**{name: _checked(name, value) for name, value in (given | unset).items()})
        if given.get("dump_timings") and not options.dump_dir:
            raise GraphsplitError('"dump_timings" needs a dump. Set the "dump_dir" option too.')
        return options

    @property
    def affecting_code(self) -> dict[str, Any]:
        """All options except those for the dump and the cache folder."""
        return {
            name: value for name, value in vars(self).items() if name not in _ENVIRONMENT_VARIABLES
        }

    def bucket_for(self, count: int) -> int | None:
        """Return the smallest capture size that holds `count`, or None if none does.

        Traces assume at least two tokens, so counts of 0 and 1 are not padded.
        """
        if count < 2:
            return count
        index = bisect.bisect_left(self.capture_sizes, count)
        return self.capture_sizes[index] if index < len(self.capture_sizes) else None

    @property
    def argument_token_dims(self) -> dict[str | int, int]:
        """The `token_dims` that name arguments, and not metadata."""
        return {k: dim for k, dim in self.token_dims if not str(k).startswith(METADATA_PREFIX)}

    @property
    def recording_limit(self) -> int:
        """The number of tapes to keep.

        The limit rises by two for each capture size, and by two for single-token calls, so that
        each has room for both kinds of graphs.
        """
        return self.max_recordings + 2 * len(self.capture_sizes) + 2 * bool(self.capture_sizes)


def _checked(name: str, value: Any) -> Any:
    """Return an option's value in its normal form, or raise if it is not valid."""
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
    if name in ("dump_dir", "cache_dir"):
        if value is False:
            return None
        if (
            isinstance(value, str | os.PathLike)
            and (path := os.fsdecode(value))
            and "\0" not in path
        ):
            return _folder(name, path)
        valid, expected = False, "the path of a folder, or False for none"
    elif name == "passes":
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


def _from_environment(name: str) -> Any:
    value = os.environ.get(_ENVIRONMENT_VARIABLES[name], "")
    if name == "dump_timings":
        return value.lower() not in ("", "0", "false", "no", "off")
    if value or name == "dump_dir":
        return value or False
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "graphsplit")


def _folder(name: str, given: str) -> str:
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.exists(path) and not os.path.isdir(path):
        raise GraphsplitError(
            f"{name} must be a folder, but {path!r} is a file. Name another in the option, or in "
            f"{_ENVIRONMENT_VARIABLES[name]}."
        )
    return path


def _is_positive(value: Any) -> bool:
    return type(value) is int and value > 0
