"""The options of the backend and of `wrap`, checked before anything runs."""

import bisect
import itertools
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from graphsplit.errors import GraphsplitError, suggest
from graphsplit.fusion.discovery import check_names, selected_passes
from graphsplit.utils.targets import Target, resolve

GRAPHS = ("piecewise", "full", "none")
_CHOICES = {"compiler": ("inductor", "eager"), "graphs": GRAPHS}
# These are the default capture sizes of [batch, length]. Short texts are bound by launches, so they
# share a few buckets, which traffic soon records. Calls past the largest are bound by the GPU.
_BATCH_SIZES = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_LENGTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
_MAX_TOKENS_OF_A_PAIR = 4096

AxisDims = tuple[int | None, ...]
"""A tensor's dim for each padded axis, or None for an axis that it lacks."""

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
    token_dims: tuple[tuple[str | int, AxisDims], ...] = ()
    simulate: bool = False
    passes: tuple[str, ...] | None = None
    """The names of the passes to run or to leave out, or None for all that are installed."""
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
        # A package of passes declares ops as it loads, which would outdate a call under way.
        selected_passes(None)
        unset = {
            name: _from_environment(name)
            for name in _ENVIRONMENT_VARIABLES
            if given.get(name) is None
        }
        options = cls(**{name: _checked(name, value) for name, value in (given | unset).items()})
        if given.get("dump_timings") and not options.dump_dir:
            raise GraphsplitError('"dump_timings" needs a dump. Set the "dump_dir" option too.')
        if options.axis_count > 1 and given.get("capture_sizes") is None:
            return replace(options, capture_sizes=_LENGTHS)
        return options

    @property
    def axis_count(self) -> int:
        """How many dims are padded: one, or two for `[batch, length]`."""
        return len(self.token_dims[0][1]) if self.token_dims else 1

    @property
    def affecting_code(self) -> dict[str, Any]:
        """All options except those for the dump and the cache folder."""
        return {
            name: value for name, value in vars(self).items() if name not in _ENVIRONMENT_VARIABLES
        }

    def bucket_for(self, counts: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the smallest capture size that holds each count, or None if there is none.

        Traces assume at least two tokens, so counts of 0 and 1 are not padded.
        """
        bucket = []
        for count, sizes in zip(counts, self._sizes_by_axis, strict=True):
            if (index := bisect.bisect_left(sizes, count)) == len(sizes):
                return None
            bucket.append(sizes[index] if count > 1 else count)
        is_too_large = self.capture_sizes is _LENGTHS and math.prod(bucket) > _MAX_TOKENS_OF_A_PAIR
        return None if is_too_large else tuple(bucket)

    @property
    def buckets(self) -> list[tuple[int, ...]]:
        """Every bucket, those of one token included, with the largest first."""
        by_axis = [{1, *sizes} if sizes else () for sizes in self._sizes_by_axis]
        found = filter(self.bucket_for, itertools.product(*by_axis))
        return sorted(found, key=lambda bucket: (math.prod(bucket), bucket), reverse=True)

    @property
    def _sizes_by_axis(self) -> tuple[tuple[int, ...], ...]:
        sizes = self.capture_sizes
        return (_BATCH_SIZES, sizes) if sizes is _LENGTHS else (sizes,) * self.axis_count

    @property
    def argument_token_dims(self) -> dict[str | int, AxisDims]:
        """The `token_dims` that name arguments, and not metadata."""
        return {k: dim for k, dim in self.token_dims if not str(k).startswith(METADATA_PREFIX)}

    @property
    def recording_limit(self) -> int:
        """The number of tapes to keep.

        The limit rises by two for each bucket, so that each has room for both kinds of graphs.
        """
        return self.max_recordings + 2 * len(self.buckets)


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
        if (dims := _axis_dims(value)) is not None:
            return dims
        valid = False
        expected = (
            'a dict from argument names to dims, such as {"input_ids": 1}, or to pairs of dims, '
            'such as {"input_ids": (0, 1), "labels": (0, None)}'
        )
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


def _axis_dims(given: Any) -> tuple[tuple[str | int, AxisDims], ...] | None:
    """Return the "token_dims" option with a tuple for each argument, or None if it is not valid."""
    if not isinstance(given, Mapping) or not all(type(name) in (str, int) for name in given):
        return None
    if all(type(dim) is int for dim in given.values()):
        return tuple((name, (dim,)) for name, dim in given.items())
    for pair in given.values():
        if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] == pair[1]:
            return None
        if not all(dim is None or type(dim) is int for dim in pair):
            return None
    return tuple((name, tuple(pair)) for name, pair in given.items())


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
