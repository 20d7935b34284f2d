"""A full graph freezes the metadata that op bodies read, so that metadata becomes an input."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from graphsplit.base.nesting import map_leaves
from graphsplit.base.tensors import layout_of, padded_layout
from graphsplit.declarations.context import Metadata, metadata_fields
from graphsplit.declarations.options import METADATA_PREFIX, Options
from graphsplit.errors import GraphsplitError, Reason, suggest
from graphsplit.guards.flatten import FlatInputs
from graphsplit.guards.guard_set import GuardSet, ModuleGuards, is_costly
from graphsplit.guards.mutations import changed, changes_in
from graphsplit.runtime.runner import Instead, Recordable, Runner
from graphsplit.runtime.trial import Padded, Trial
from graphsplit.watching import hazards

UNUSUAL_TENSOR = Reason(
    "the call is given a sparse, nested, conjugated, subclassed or uninitialized tensor.",
    "use ordinary dense tensors, and call a lazy module once before you wrap it.",
)
_NOTHING = FlatInputs(None)


class FullGraphs:
    """Of the metadata, only the fields that captured code reads take part."""

    def __init__(self, options: Options) -> None:
        self.read: set[str] = set()
        self.unread: set[str] = set()
        self._guards = ModuleGuards()
        self._token_dims = {
            name.removeprefix(METADATA_PREFIX): dim
            for name, dim in options.token_dims
            if isinstance(name, str) and name.startswith(METADATA_PREFIX)
        }

    def call(
        self,
        runner: Runner,
        function: Recordable,
        inputs: Sequence[Any],
        instead: Instead,
        size: int | None = None,
        padding: tuple[int, int] | None = None,
        modules: Sequence[Any] = (),
    ) -> Sequence[Any]:
        """`padding` is the real count and the size. Captured code also reads the `modules`."""
        fields = {
            name: value
            for name, value in metadata_fields().items()
            if name not in self.unread or name in self._token_dims
        }
        contents = FlatInputs((fields, modules), self._guards) if fields or modules else _NOTHING
        if not contents.is_ordinary:
            return runner.fall_back(UNUSUAL_TENSOR, instead)
        padded: dict[int, Padded] = {}
        if padding is not None:
            for name, dim in self._token_dims.items():
                value = _token_field(fields, name, dim)
                if value.size(dim) == padding[0]:
                    padded[id(value)] = padded_layout(value, dim, padding[1])
        call = _FullCall(self, function, len(inputs), fields, modules, contents, padded)
        return runner(call, [*inputs, *contents.tensors, *contents.weights], instead, size)


def _token_field(fields: dict[str, Any], name: str, dim: int) -> Tensor:
    value = fields.get(name)
    if not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim():
        hint = "" if name in fields else suggest(name, metadata_fields())
        raise GraphsplitError(
            f"token_dims names dim {dim} of the metadata {name!r}, but this call has no such "
            f"tensor or dim.{hint}"
        )
    return value


class _FullCall:
    def __init__(
        self,
        graphs: FullGraphs,
        function: Recordable,
        input_count: int,
        fields: dict[str, Any],
        modules: Sequence[Any],
        contents: FlatInputs,
        padded: dict[int, Padded],
    ) -> None:
        self._graphs, self._function, self._input_count = graphs, function, input_count
        self._fields, self._modules, self._contents = fields, modules, contents
        self._padded = [
            None if index in contents.static else padded.get(id(tensor))
            for index, tensor in enumerate(contents.tensors)
        ]

    sizes = property(lambda self: self._function.sizes)
    written = property(lambda self: self._function.written)
    parameters = property(lambda self: self._function.parameters)
    known = property(lambda self: self._function.known)

    @property
    def bound(self) -> Sequence[int]:
        own = (self._input_count + index for index in self._contents.all_static)
        return [*self._function.bound, *own]

    def key(self, inputs: Sequence[Any]) -> Hashable:
        layouts = [
            (padded, tensor.dtype, tensor.device) if padded else layout_of(tensor)
            for tensor, padded in zip(self._contents.tensors, self._padded, strict=True)
        ]
        return self._function.key(inputs), self._contents.key, *layouts

    def execute(self, executor: Trial, inputs: Sequence[Any]) -> Sequence[Any]:
        placed = {
            id(tensor): executor.place(value, padded)
            for tensor, value, padded in zip(
                self._contents.tensors, inputs[self._input_count :], self._padded, strict=False
            )
            if tensor.device == executor.device.device
        }
        given = metadata_fields()
        # A trial's bodies get the caller's own lists and dicts, in case they change them.
        fields = {
            name: map_leaves(lambda leaf: placed.get(id(leaf), leaf), value)
            if executor.records
            else placed.get(id(value), value)
            for name, value in self._fields.items()
        }
        before = {
            name: GuardSet(
                {METADATA_PREFIX + name: value},
                defers=is_costly if isinstance(value, nn.Module) else None,
            )
            for name, value in fields.items()
        }
        executor.given(GuardSet({"module": self._modules}, defers=is_costly))
        graphs, left_out = self._graphs, given.keys() - fields.keys()
        # A cycle through the executor would keep the fields alive until a garbage collection.
        is_recording, trial = executor.records, weakref.ref(executor)

        def note_read(name: str) -> None:
            if name in before and not is_recording and (running := trial()):
                running.given(before.pop(name))
            graphs.read.add(name)
            graphs.unread.discard(name)
            if name in left_out and is_recording:
                hazards.report(f"it reads the metadata {name!r}, which its first call did not.")

        executor.scope.metadata = _NotingReads(given | fields, note_read)
        results = self._function.execute(executor, inputs[: self._input_count])
        for name in graphs.read & before.keys():
            for row in changes_in(before[name]):
                executor.scope.note(changed(row.path, None))
        graphs.unread |= given.keys() - graphs.read
        return results


class _NotingReads(Metadata):
    __slots__ = ("_note",)

    def __init__(self, fields: dict[str, Any], note: Callable[[str], None]) -> None:
        super().__init__(**fields)
        SimpleNamespace.__setattr__(self, "_note", note)

    def __getattribute__(self, name: str) -> Any:
        get = super().__getattribute__
        fields = get("__dict__")
        for read in fields if name == "__dict__" else fields.keys() & {name}:
            get("_note")(read)
        return get(name)
