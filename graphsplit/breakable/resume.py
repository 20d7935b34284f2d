"""Finish a call without graphs, once a body has returned something else than was recorded.

Nobody has promised that an automatic cut returns the same shapes on every call. So a `Journal`
keeps the bodies' results, and the model's Python runs again from its start: bodies that have run
give their kept results, and writes that have been made are skipped. `PrefixCheck` looks in a
warm-up run for what could not be repeated in that way, and in the bodies' code for what they could
do in other branches.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsplit import _torch
from graphsplit.analysis.accesses import StorageAccesses
from graphsplit.analysis.intercept import Interceptor
from graphsplit.analysis.patching import Patches
from graphsplit.breakable.branches import UnseenBranches
from graphsplit.breakable.call_sites import Site, call_model, line_in_model
from graphsplit.breakable.split_points import SplitPoints
from graphsplit.utils.nesting import Slot, map_leaves, tensors_in
from graphsplit.utils.targets import Target, is_random, named_arguments, written_by
from graphsplit.utils.tensors import clone_strided, copy_into, is_dense, storage_address

MAY_OVERWRITE = "a body could overwrite a tensor that captured code has read by then"


class JournalEntry(NamedTuple):
    """What one body has done in a call."""

    site: Site
    result: Any
    """Its result, with a `Slot` in place of each of its own tensor arguments."""
    overwritten: Mapping[int, Tensor]
    """The new values of the tensor arguments that it may have written to, by position."""


Journal = deque[JournalEntry]
journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


class JournaledArguments(NamedTuple):
    """The tensor arguments of one call, by position."""

    given: int
    """How many the model gives it."""
    watched: Sequence[int]
    """Those that a resumed call computes anew, and that the body could write to."""
    written: Sequence[int]
    """Those that a resumed call computes anew, and that the op says it writes to."""


def journaling(
    site: Site, arguments: JournaledArguments, function: Callable[..., Any], *, clones: bool
) -> Callable[..., Any]:
    """Wrap a body so that it adds an entry to the journal.

    The entry `clones` the result in a run that hands that to the model, which may write to it.
    """
    count, watched, written = arguments

    def journaled(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((*args, *kwargs.values()))
        before = [_write_count(given[index]) for index in watched]
        result = function(*args, **kwargs)
        overwritten = {index: given[index].clone() for index in written}
        for index, writes in zip(watched, before, strict=True):
            if writes is None or writes != _write_count(given[index]):
                overwritten[index] = given[index].clone()
        kept = None if result is None else _kept(result, given, count, clones)
        if (entries := journal.get()) is not None:
            entries.append(JournalEntry(site, kept, overwritten))
        return result

    return journaled


def _write_count(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch.write_count(tensor)


def _kept(result: Any, given: Sequence[Tensor], count: int, clones: bool) -> Any:
    """Return the result in memory that no graph reuses. `count` of the `given` may be slots."""
    storages = [*map(storage_address, given)]

    def keep(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not is_dense(leaf):
            return leaf
        if storage_address(leaf) not in storages:
            return clone_strided(leaf) if clones else leaf
        position = next((index for index in range(count) if given[index] is leaf), None)
        return clone_strided(leaf) if position is None else Slot(position)

    return map_leaves(keep, result)


class PrefixCheck:
    """Follows a warm-up run, and notes when what it has done could no longer be done again."""

    def __init__(self, accesses: StorageAccesses) -> None:
        self.obstacle: str | None = None
        self.made: set[int] = set()
        """The storages that captured code has allocated."""
        self._accesses, self._writes_seen = accesses, 0
        # These two hold their storages, so that no other takes their addresses.
        self._read: dict[int, Any] = {}
        self._results: dict[int, Any] = {}
        self._marks: list[tuple[Any, int]] = []
        """Each call between graphs, and how many storages had been read before it."""
        self._given_to_code: set[int] = set()

    def launched(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        given, results = _storages((args, kwargs)), _storages(result)
        writes = self._new_writes() & (given.keys() | self._accesses.outside.keys())
        if lasting := writes - self.made - self._results.keys():
            is_op = isinstance(function, _torch.OpOverload)
            if not (is_op and results.keys() | writes <= lasting and not lasting & {*self._read}):
                self._note("the model has overwritten state by then")
        if _draws(function, args, kwargs):
            self._note("the model has drawn random numbers by then")
        self._read |= {key: given[key] for key in given.keys() - self.made - writes}
        self.made |= results.keys() - given.keys()

    def escaped(self, tensor: Tensor) -> None:
        """Note that captured code gives a raw kernel this tensor."""
        address = storage_address(tensor)
        is_lasting = address not in self.made and address not in self._results
        if is_lasting and not isinstance(tensor, nn.Parameter):
            self._note("a raw kernel may have overwritten state by then")

    def called(
        self,
        given: Sequence[Tensor],
        results: Sequence[Tensor],
        escaped: set[int],
        journaled: set[int],
    ) -> None:
        """Note a call between graphs. Its body has given raw kernels the `escaped` storages.

        The journal has its writes to the `journaled` ones.
        """
        storages, ids = _storages(given), {*map(id, given)}
        writes = self._new_writes() | escaped
        if writes & self._read.keys() or (writes - journaled) & storages.keys() & self.made:
            self._note("a tensor that captured code uses has been overwritten by then")
        if any(id(x) not in ids and storage_address(x) in self.made & {*storages} for x in results):
            self._note("a view of an argument has been returned by then")
        new = {key: x for key, x in _storages(results).items() if key not in storages}
        self._results |= new
        self.made -= new.keys()

    def mark(self, call: Any, given_to_code: Sequence[Tensor]) -> None:
        """Note where in the run `call` is made, and the tensors that it gives to Python code."""
        self._marks.append((call, len(self._read)))
        self._given_to_code |= _storages(given_to_code).keys()

    def endangered_by(self, unseen: UnseenBranches) -> list[Any]:
        """Return the marked calls before which captured code reads what a body could overwrite."""
        written = unseen.written(self._given_to_code)
        first = next((i for i, address in enumerate(self._read) if address in written), math.inf)
        return [call for call, count in self._marks if count > first]

    def _new_writes(self) -> set[int]:
        start, self._writes_seen = self._writes_seen, len(self._accesses.writes)
        return {*self._accesses.writes[start:]}

    def _note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (x for x in tensors_in(value) if is_dense(x) and x.numel())
    return {storage_address(tensor): tensor.untyped_storage() for tensor in tensors}


def _draws(function: Any, args: Any, kwargs: Any) -> bool:
    if not isinstance(function, _torch.OpOverload) or not is_random(function):
        return False
    given = named_arguments(function, args, kwargs)
    return given.get("dropout_p") != 0 and given.get("train") is not False


class Resumption(Interceptor):
    """Runs the model eagerly, but repeats nothing that the journal's part of the call has done."""

    def __init__(
        self,
        points: SplitPoints,
        entries: Journal,
        inputs: Collection[int],
        outside: "weakref.WeakSet[torch.UntypedStorage]",
    ) -> None:
        """`inputs` has the storages of the call's inputs, and `outside` others that outlast it."""
        self._points, self._remaining = points, entries
        self._inputs, self._outside = inputs, outside
        self._is_inside = False

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with Patches() as patches, self.intercept_all():
            self._points.patch_functions(patches, self._on_split_point)
            return call_model(model, args, kwargs)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if target := self._points.called_by(function) or self._points.cut_at(function):
            return self._on_split_point(target, function, args, kwargs)
        return self._call_as_a_whole(function, args, kwargs)

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not self._remaining or not isinstance(op, _torch.OpOverload):
            return op(*args, **kwargs)
        if (target := self._points.run_by(op)) and self._is_next(target):
            return self._take_result(args, kwargs)
        if self._points.has_aten_ops and op.namespace == "aten" and _torch.is_composite(op):
            with self.intercept_ops():  # One of the ops that it runs may be a split point.
                return _torch.call_composite(op, args, kwargs)
        written = written_by(op, args, kwargs)
        if not (written and all(map(self._is_lasting, written))):
            return op(*args, **kwargs)
        count = len(_torch.schema_of(op).returns)
        return (*written,) if count > 1 else written[0] if count else None

    def _on_split_point(self, target: Target, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_inside and self._is_next(target):
            return self._take_result(args, kwargs)
        return self._call_as_a_whole(function, args, kwargs)

    def _is_next(self, target: Target) -> bool:
        """Whether the journal has this call. It lacks those that a full graph has captured."""
        return bool(self._remaining) and self._remaining[0].site == (target.name, line_in_model())

    def _take_result(self, args: Any, kwargs: Any) -> Any:
        given, (_, kept, overwritten) = tensors_in((args, kwargs)), self._remaining.popleft()
        with self.suspended():
            for index, value in overwritten.items():
                copy_into(given[index], value)
        return map_leaves(lambda leaf: given[leaf.index] if type(leaf) is Slot else leaf, kept)

    def _call_as_a_whole(self, function: Any, args: Any, kwargs: Any) -> Any:
        was_inside, self._is_inside = self._is_inside, True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_inside = was_inside

    def _is_lasting(self, tensor: Tensor) -> bool:
        if not is_dense(tensor) or not tensor.numel():
            return False
        return storage_address(tensor) in self._inputs or tensor.untyped_storage() in self._outside
