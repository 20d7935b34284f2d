"""Notice on every call, and quickly, that a module's weights, children or settings have changed."""

from collections.abc import Hashable
from itertools import compress
from operator import getitem, is_not
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.base.contents import accelerator_of, as_key
from graphsplit.base.tensors import is_ordinary, layout_of
from graphsplit.base.tracking import Tracked

# A model may hold a vocabulary, which is not worth reading on every call.
MAX_MODEL_CONTAINER = 4096


class Snapshots:
    """Keeps no module alive."""

    def __init__(self) -> None:
        self._snapshots = WeakIdKeyDictionary()

    def current(self, module: nn.Module) -> tuple["Snapshot", list[Tensor]]:
        """A snapshot that holds now, and the module's tensors."""
        snapshot = self._snapshots.get(module)
        if snapshot is None or (weights := snapshot.weights()) is None:
            snapshot = self._snapshots[module] = Snapshot(module)
            weights = snapshot.weights()
        return snapshot, weights or []


class _ModuleKey:
    """Equal keys are one object, so that a call hashes and compares none of their contents."""

    _all: ClassVar["WeakValueDictionary[Hashable, _ModuleKey]"] = WeakValueDictionary()

    @classmethod
    def of(cls, contents: Hashable) -> "_ModuleKey":
        return cls._all.setdefault(contents, cls())


class Snapshot:
    """A module's contents as flat lists, which are far quicker to check than to walk."""

    def __init__(self, module: nn.Module) -> None:
        found = Tracked({"": module}, MAX_MODEL_CONTAINER)
        entries = found.entries[1:]
        tensors = [entry for entry in entries if isinstance(entry.value, Tensor)]
        others = [e for e in entries if not isinstance(e.value, Tensor) and e.value is not module]
        self._tensor_places = [e.holder for e in tensors], [e.key for e in tensors]
        self._other_places = [e.holder for e in others], [e.key for e in others]
        self._values = [entry.value for entry in others]
        # A module's hook tables are mostly empty, and torch counts the hooks that it hands out.
        self._sized = [
            holder
            for holder, owner, _, _ in found.holders[1:]
            if holder or not (isinstance(owner, nn.Module) and _torch.is_hook_table(owner, holder))
        ]
        self._sizes = list(map(len, self._sized))
        self._mutable = [(entry.value, key) for entry, key in found.mutable]
        self._hooks_made = RemovableHandle.next_id
        self._structure = found.key
        self.is_ordinary = found.is_ordinary
        self._note_layouts([entry.value for entry in tensors])

    def weights(self) -> list[Tensor] | None:
        """None if the module has changed in more than its tensors' addresses and layouts."""
        try:
            if (
                self._hooks_made != RemovableHandle.next_id
                or any(map(is_not, map(getitem, *self._other_places), self._values))
                or list(map(len, self._sized)) != self._sizes
                or any(as_key(value) != key for value, key in self._mutable)
            ):
                return None
            weights: list[Any] = list(map(getitem, *self._tensor_places))
        except LookupError:
            return None
        if not self._have_same_layouts(*self._distinct(weights)):
            if not all(isinstance(w, Tensor) and is_ordinary(w) for w in weights):
                return weights if not self.is_ordinary else None
            self._note_layouts(weights)
        return weights

    def _distinct(self, weights: list[Tensor]) -> list[Tensor]:
        """torch's check fails for a tensor that it is given twice, as tied weights would be."""
        if self._ties and all(weights[index] is weights[first] for index, first in self._ties):
            return [*compress(weights, self._is_first)]
        return weights

    def _note_layouts(self, weights: list[Tensor]) -> None:
        self.accelerator = accelerator_of(weights)
        checked = weights if self.is_ordinary else []
        firsts: dict[int, int] = {}
        places = [firsts.setdefault(id(weight), index) for index, weight in enumerate(checked)]
        self._is_first = [first == index for index, first in enumerate(places)]
        self._ties = [(index, first) for index, first in enumerate(places) if first != index]
        self._have_same_layouts = _torch.layout_check(self._distinct(checked))
        self.key = _ModuleKey.of((self._structure, tuple(map(layout_of, checked))))
