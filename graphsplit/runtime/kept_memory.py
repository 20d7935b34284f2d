"""Keep results right when an op body keeps memory from one call to the next.

A body may keep a tensor that it is given, though graphs reuse that memory: see `RetentionCheck`.
It may also return a workspace that it keeps, though a replay copies that: see `WorkspaceCheck`.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from sys import getrefcount
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.errors import CaptureError, Reason
from graphsplit.guards.flatten import objects_in
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.rebuild import builder
from graphsplit.utils.nesting import ArgumentTemplate, map_leaves, tensors_in
from graphsplit.utils.tensors import (
    is_dense,
    is_ordinary,
    storage_address,
    unowned_view,
    view_of_storage,
)


class RetentionCheck:
    """A check that one call of an op body on a tape retains none of its tensor arguments.

    `call` takes the place of the body's function. The recording passes the body copies, and sees
    whether any outlives the call. If one does, every replay passes copies too. Otherwise replays
    pass the graphs' own memory, and count the references to it.
    """

    def __init__(
        self, function: Callable[..., Any], source: str | None, retaining_lines: set[Any]
    ) -> None:
        """`retaining_lines` has the lines whose calls have been seen to keep a tensor."""
        self._function, self._source, self._retaining_lines = function, source, retaining_lines
        # Unlike a method, a partial can be pointed at the function itself, and then costs nothing.
        self.call = functools.partial(self._pass_copies)
        self.pooled: Collection[int] = ()
        """The addresses of the storages that graphs will write to again."""
        self.arguments = ArgumentTemplate((), {})
        self._views: list[Tensor] = []
        self._storages: list[int] = []
        self._owners: Mapping[int, weakref.ref[torch.UntypedStorage]] = {}
        self._references = 0

    def _point_at(self, function: Callable[..., Any]) -> None:
        self.call.__setstate__((function, (), {}, {}))  # type: ignore[attr-defined]

    def _pass_copies(self, *args: Any, **kwargs: Any) -> Any:
        """Call the body on copies. Stop doing so unless its line is known to retain a tensor."""
        result, copies = self._call_with_copies(args, kwargs)
        if any(copy() is not None for copy in copies):
            self._retaining_lines.add(self._source)
        if self._source not in self._retaining_lines:
            self._point_at(self._function)
        return result

    def track(self, arguments: ArgumentTemplate, owners: Mapping[int, Any]) -> None:
        """Track the views in the tape's `arguments`. `owners` own their memory outside the pool."""
        self.arguments, self._owners = arguments, owners
        self._views[:] = {id(view): view for view in arguments.tensors()}.values()
        self._storages[:] = {*map(_torch.storage_id, self._views)}

    def set_baseline(self) -> None:
        """Count the references to the views. Call this once only the tape refers to them."""
        self._references = self._count_references()

    def checked(self, call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Return a tape entry that makes the call, and then counts the references to the views."""
        views, storages, count = self._views, self._storages, _torch.storage_use_count

        def entry(slots: list[Any]) -> None:
            call(slots)
            references = 0  # This inlines `_count_references`, to save a call.
            for storage in storages:
                references += count(storage)
            for view in views:
                references += getrefcount(view)
            if references > self._references:
                del view
                self._move_retained()
                self.set_baseline()

        return entry if views else call

    def _count_references(self) -> int:
        shared = sum(map(_torch.storage_use_count, self._storages))
        return shared + sum(getrefcount(view) for view in self._views)

    def _call_with_copies(self, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """Call the body on copies of its pooled tensors. Also return weak references to those."""
        pairs: dict[int, tuple[Any, Any]] = {}
        copies: dict[int, Tensor] = {}
        counted: list[tuple[Tensor, Tensor, int]] = []

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or not is_dense(leaf):
                return leaf
            if (address := storage_address(leaf)) not in self.pooled:
                return leaf
            if address not in pairs:
                pairs[address] = leaf.untyped_storage(), leaf.untyped_storage().clone()
            if id(leaf) not in copies:
                with torch.inference_mode(leaf.is_inference()):
                    copies[id(leaf)] = view = view_of_storage(pairs[address][1], leaf)
                if not leaf.is_inference():
                    counted.append((leaf, view, _torch.write_count(view)))
            return copies[id(leaf)]

        copied_arguments = map_leaves(copy, (args, kwargs))
        try:
            result = self._function(*copied_arguments[0], **copied_arguments[1])
        finally:  # A raw kernel may have written to any of them.
            for storage, its_copy in pairs.values():
                storage.copy_(its_copy)
        written = [leaf for leaf, view, count in counted if _torch.write_count(view) != count]
        torch.autograd.graph.increment_version(written)
        originals = {id(copies[id(x)]): x for x in tensors_in((args, kwargs)) if id(x) in copies}
        storages = {its_copy.data_ptr(): storage for storage, its_copy in pairs.values()}
        result = _with_originals(result, originals, storages, (args, kwargs))
        return result, [weakref.ref(its_copy) for _, its_copy in pairs.values()]

    def _move_retained(self) -> None:
        """Move the tensors that the body has begun to keep out of the pool. This happens once."""
        self._retaining_lines.add(self._source)
        self._point_at(self._pass_copies)
        old = {_torch.storage_id(view): view.untyped_storage() for view in self._views}
        self.track(self.arguments.mapped(_new_unowned_view), self._owners)
        for storage in old.values():
            if owner := self._owners.get(storage.data_ptr()):
                vars(storage)["owner"] = owner()
        retained = {
            storage_id: storage.clone()
            for storage_id, storage in old.items()
            if storage.data_ptr() in self.pooled and _torch.storage_use_count(storage_id) > 1
        }
        if retained:
            _move_tensors(retained)
        if any(_torch.storage_use_count(storage_id) > 1 for storage_id in retained):
            cause = "the op has begun to keep its argument outside any tensor, as in an array."
            raise CaptureError(Reason(cause, "keep a clone of it.", self._source))


def _new_unowned_view(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    view = unowned_view(leaf, inference=leaf.is_inference())
    vars(view.untyped_storage()).update(vars(leaf.untyped_storage()))
    return view


def _move_tensors(copies: Mapping[int, torch.UntypedStorage]) -> None:
    """Point every tensor of each storage at that storage's copy.

    This searches the heap: nothing leads from a storage to its tensors, and torch 2.11 cannot move
    a storage's memory.
    """
    tensors = [x for x in gc.get_objects() if type(x) in (Tensor, torch.nn.Parameter)]
    tensors = [x for x in tensors if is_dense(x) and _torch.storage_id(x) in copies]
    # The list itself marks the tuple of arguments, which some versions of Python report too.
    holders = gc.get_referrers(tensors, *tensors)
    holders = [
        x for x in holders if x is not tensors and (type(x) is not tuple or x[0] is not tensors)
    ]
    # A tensor that no Python object holds is the base of an array, which would not move with it.
    held = {id(x) for x in gc.get_referents(*holders)}
    held |= {id(_torch.base_of(x)) for x in tensors}
    for tensor in tensors:
        if id(tensor) in held:
            tensor.data = view_of_storage(copies[_torch.storage_id(tensor)], tensor)


def _with_originals(
    result: Any, originals: Mapping[int, Tensor], storages: Any, arguments: Any
) -> Any:
    """Replace each copied argument in `result`, and each view of one, by the original."""
    if type(result) is Tensor and storage_address(result) not in storages:
        return result
    objects = {*map(id, objects_in(arguments))}
    found = GuardSet({"result": result}, opaque=objects).tensors
    aliases = [t for t in found if is_dense(t) and t.numel() and storage_address(t) in storages]
    if not aliases:
        return result
    replacements = {
        id(t): originals[id(t)] if id(t) in originals else view_of_storage(storages[address], t)
        for t, address in zip(aliases, map(storage_address, aliases), strict=True)
    }
    build = builder(result, {id(tensor): index for index, tensor in enumerate(found)}, objects)
    return build([replacements.get(id(tensor), tensor) for tensor in found])


_CLONE = "return a clone of it."
_WRITTEN = "the op returns memory that it keeps, and the model then writes to it."
_STALE = "the op returns memory that it keeps, and reuses it while the model still needs it."


class WorkspaceCheck:
    """A check, in a warm-up run, for where a copy of an op's workspace would differ from it.

    The two differ if the model writes to the result, or uses it once the body has returned the same
    memory again.
    """

    def __init__(self) -> None:
        self._latest = weakref.WeakKeyDictionary[torch.UntypedStorage, Any]()
        """The line that last returned each storage, and the alias that the model was given."""
        self._kept: dict[int, str | None] = {}
        self._stale = weakref.WeakKeyDictionary[torch.UntypedStorage, str | None]()
        self.hazards: list[Reason] = []

    def returned(
        self, results: Sequence[Any], arguments: Any, source: str | None, reachable: Collection[int]
    ) -> Sequence[Any]:
        """Note a body's results, and return them as the model should get them.

        Memory that is returned again gets a storage object of its own, which tells the new result
        from the old one. `reachable` has the addresses that the body's own state holds.
        """
        skipped, aliases = {0, *map(storage_address, tensors_in(arguments))}, {}
        for tensor in filter(is_ordinary, tensors_in(results)):
            storage, address = tensor.untyped_storage(), storage_address(tensor)
            if address in skipped or tensor.requires_grad:
                continue
            skipped.add(address)
            alias = None
            if storage in self._latest:
                line, earlier = self._latest[storage]
                self._stale[storage if earlier is None else earlier] = line
                aliases[id(tensor)] = view = unowned_view(tensor, inference=tensor.is_inference())
                alias = view.untyped_storage()
                vars(alias)["owner"] = storage
            if alias is not None or address in reachable:
                self._kept[address] = source
            self._latest[storage] = source, alias
        return [aliases.get(id(result), result) for result in results]

    def forget(self, result: Tensor) -> None:
        """Stop following a result that a replay does not copy."""
        if is_ordinary(result):
            self._latest.pop(result.untyped_storage(), None)
            self._kept.pop(storage_address(result), None)

    def used(self, tensors: Iterable[Tensor]) -> None:
        """Note a hazard for each of these tensors whose memory a body has since returned again."""
        for tensor in filter(is_ordinary, tensors) if self._stale else ():
            if (storage := tensor.untyped_storage()) in self._stale:
                self.hazards.append(Reason(_STALE, _CLONE, self._stale.pop(storage)))

    def written(self, addresses: Iterable[int]) -> None:
        """Note a hazard for each of these addresses that is a body's workspace."""
        for address in self._kept.keys() & addresses if self._kept else ():
            self.hazards.append(Reason(_WRITTEN, _CLONE, self._kept.pop(address)))
