"""The calls of an uncompiled model as Python-like text, for a dump."""

import itertools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit.debug import render
from graphsplit.debug.dump_file import StoredText, never_raising
from graphsplit.utils.nesting import map_leaves, tensors_in
from graphsplit.utils.tensors import is_ordinary


class Listing:
    """Launches as text. It keeps no tensor alive.

    Views launch nothing, so a tensor is named after its storage.
    """

    def __init__(self, *, shows_views: bool = False) -> None:
        self._shows_views, self.module_names = shows_views, dict[int, str]()
        self._names = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, _Layout]]()
        self._inputs: list[str] = []
        self._unnamed = itertools.count()
        self._lines: list[str] = []

    def declare(self, name: str, tensor: Tensor) -> None:
        """Name an input, unless its memory has a name."""
        if is_ordinary(tensor) and tensor.untyped_storage() not in self._names:
            self._names[tensor.untyped_storage()] = name, _Layout.of(tensor)
            self._inputs.append(f"{name}: {render.type_of(tensor)}")

    @never_raising
    def add(
        self,
        function: str,
        args: Any,
        kwargs: Any,
        result: Any,
        source: str | None,
        *,
        is_python: bool = False,
    ) -> None:
        args, kwargs = map_leaves(self._name_of, (args, kwargs))
        if is_python:
            expression = render.python_call(function, args, kwargs, self.module_names)
        else:
            expression = render.call(function, args, kwargs)
        results = [*filter(is_ordinary, tensors_in(result))]
        results = [x for x in results if x.untyped_storage() not in self._names]
        name = f"{function.rpartition('::')[2].split('.')[:2][-1].strip('<>')}_{len(self._lines)}"
        for index, tensor in enumerate(results):
            own = f"{name}[{index}]" if results[1:] else name
            self._names[tensor.untyped_storage()] = own, _Layout.of(tensor)
        self._lines.append(
            render.statement(name, result, expression, source)
            if results
            else render.statement("", None, expression, source)
        )

    def text(self) -> StoredText:
        return StoredText("".join(f"{line}\n" for line in [*self._inputs, *self._lines]))

    def _name_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not is_ordinary(leaf):
            return leaf
        if leaf.untyped_storage() not in self._names:
            self.declare(f"input_{next(self._unnamed)}", leaf)
        name, base = self._names[leaf.untyped_storage()]
        return render.ValueName(name + (base.view_for(leaf) if self._shows_views else ""))


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_contiguous: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        offset = int(tensor.storage_offset())
        return cls((*tensor.shape,), tensor.stride(), offset, tensor.is_contiguous())

    def view_for(self, tensor: Tensor) -> str:
        """Return the call that gives `tensor` from one of this layout. A reshape is left out."""
        other = _Layout.of(tensor)
        if other.offset == self.offset and tensor.numel() == math.prod(self.shape):
            if other == self or (other.is_contiguous and self.is_contiguous):
                return ""
            if (other.shape[::-1], other.strides[::-1]) == (self.shape, self.strides):
                return ".T"
        return f".as_strided({[*other.shape]}, {[*other.strides]}, {other.offset - self.offset})"
