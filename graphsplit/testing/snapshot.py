"""Snapshot all that a call could change, to compare it later or to restore it in place.

Copies would not do: graphs are bound to addresses, and a function may close over its state.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.declarations.context import metadata_fields
from graphsplit.declarations.options import METADATA_PREFIX
from graphsplit.errors import GraphsplitError
from graphsplit.guards.flatten import as_key
from graphsplit.guards.guard_set import GuardSet, is_indirect
from graphsplit.testing.comparison import comparable
from graphsplit.utils.tensors import is_ordinary


def named_metadata() -> dict[str, Any]:
    return {METADATA_PREFIX + name: value for name, value in metadata_fields().items()}


class StateSnapshot:
    """A copy of the tensors and Python values under some roots, and of the random generators."""

    def __init__(self, roots: Mapping[str, Any], like: "StateSnapshot | None" = None) -> None:
        """Memory that is unchanged since the snapshot `like` is not copied again."""
        self._guard_set = found = GuardSet(dict(roots), defers=is_indirect)
        self.tensors = {e.path: e.value for e in found.guards if isinstance(e.value, Tensor)}
        self.memory: dict[int, tuple[Tensor, Tensor]] = {}
        """For each storage, a view of all of it as integers, and a copy of that view."""
        self.values = {entry.path: comparable(entry.value) for entry in found.guards}
        """The value at each path when the snapshot was taken."""
        for path, tensor in self.tensors.items():
            if not is_ordinary(tensor) or tensor.is_meta:
                raise GraphsplitError(
                    f"cannot compare `{path}`, which is a meta, sparse, nested, conjugated or "
                    "subclassed tensor. Use ordinary dense tensors."
                )
            self.values[path] = _view_like(tensor, self._copy_of_memory(tensor, like))
        self._layouts = [(tensor, tensor.detach()) for tensor in found.tensors]
        self._mutable = [
            (entry.value, copy.copy(entry.value), entry.path)
            for entry, _ in found.mutable
            if isinstance(entry.value, set) or hasattr(entry.value, "tobytes")
        ]
        self.values |= {path: _array_as_tensor(before) for _, before, path in self._mutable}
        self._cpu_generator = torch.get_rng_state()
        self._gpu_generators = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def _copy_of_memory(self, tensor: Tensor, like: "StateSnapshot | None") -> Tensor:
        if (key := _torch.storage_id(tensor)) not in self.memory:
            storage = tensor.untyped_storage()
            # Wide words compare several times faster.
            word = torch.uint8 if storage.nbytes() % 8 else torch.int64
            live = tensor.new_empty(0, dtype=word).set_(storage)
            known = like.memory[key][1] if like and key in like.memory else None
            is_same = known is not None and torch.equal(known, live)
            self.memory[key] = live, known if known is not None and is_same else live.clone()
        return self.memory[key][1]

    def restore(self) -> None:
        self._guard_set.restore(self._guard_set.changes(of_tensors=False))
        for live, before in self.memory.values():
            if not torch.equal(live, before):
                with torch.inference_mode(live.is_inference()):
                    live.copy_(before)
        for tensor, before in self._layouts:
            if layout_of(tensor) != layout_of(before):
                tensor.data = before
        for value, contents, _ in self._mutable:
            if isinstance(value, set):
                value.clear()
                value.update(contents)
            elif as_key(value) != as_key(contents):
                value[slice(None) if getattr(value, "ndim", 1) else ...] = contents
        torch.set_rng_state(self._cpu_generator)
        torch.cuda.set_rng_state_all(self._gpu_generators)

    def release(self, storages: Collection[int]) -> None:
        """Free the values, and the copies of these storages. `restore` still restores the rest."""
        self.values = {}
        self.memory = {key: pair for key, pair in self.memory.items() if key not in storages}


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a tensor's storage id, offset, shape and strides."""
    return _torch.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _view_like(tensor: Tensor, memory: Tensor) -> Tensor:
    _, *layout = layout_of(tensor)
    return tensor.new_empty(0).set_(memory.untyped_storage(), *layout)


def _array_as_tensor(value: Any) -> Any:
    """Convert a floating-point array to a tensor, so that it is compared with a tolerance."""
    is_numeric = getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")
    return torch.as_tensor(value) if is_numeric else value
