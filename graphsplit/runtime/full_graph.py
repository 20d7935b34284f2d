"""Support for full graphs, which capture split points too and so freeze their metadata.

That metadata therefore becomes an input of the call, with a key of its own.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from graphsplit.analysis import hazards
from graphsplit.declarations import registry
from graphsplit.declarations.context import Metadata, metadata_fields
from graphsplit.declarations.options import METADATA_PREFIX, Options
from graphsplit.errors import GraphsplitError, Reason, suggest
from graphsplit.guards.flatten import FlatInputs
from graphsplit.guards.guard_set import GuardSet, ModuleGuards, is_costly
from graphsplit.guards.mutations import changed, changes_in
from graphsplit.padding.arguments import dims_in, padded_axes
from graphsplit.padding.plan import Padding
from graphsplit.runtime.executor import CheckedRun, PaddedLayout
from graphsplit.utils.nesting import map_leaves
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import layout_of, padded_layout

NOT_IN_FULL_GRAPH = "leaving out of the full graph"
UNUSUAL_TENSOR = Reason(
    "the call is given a sparse, nested, conjugated, subclassed or uninitialized tensor.",
    "use ordinary dense tensors, and call a lazy module once before you wrap it.",
)
_NO_INPUTS = FlatInputs(None)


def joins_full_graph(target: Target, source: str | None, *, is_padded: bool) -> bool | Reason:
    """Whether a full graph captures this split point. A `Reason` means no, with a warning."""
    if not registry.is_capturable(target):
        return False
    if not is_padded or registry.is_padding_safe(target):
        return True
    return Reason(
        f"{target.name} would be given padding rows there, so it stays between graphs.",
        "have its body leave out the rows past `graphsplit.token_count()`, and say so with "
        "`graphsplit.allow_padding`; or declare it with `capturable=False`.",
        source,
    )


class MetadataReads:
    """The fields of the metadata that a model's full graphs read. Only those become inputs."""

    def __init__(self, options: Options) -> None:
        self.read: set[str] = set()
        self.unread: set[str] = set()
        self._module_guards = ModuleGuards()
        self._token_dims = {
            name.removeprefix(METADATA_PREFIX): dim
            for name, dim in options.token_dims
            if isinstance(name, str) and name.startswith(METADATA_PREFIX)
        }

    def flatten(self, modules: Sequence[Any], padding: Padding | None) -> "MetadataInputs | Reason":
        """Flatten the present metadata, and the `modules` that split points read."""
        fields = {
            name: value
            for name, value in metadata_fields().items()
            if name not in self.unread or name in self._token_dims
        }
        flat = (
            FlatInputs((fields, modules), self._module_guards) if fields or modules else _NO_INPUTS
        )
        if not flat.is_ordinary:
            return UNUSUAL_TENSOR
        padded: dict[int, PaddedLayout] = {}
        if padding is not None:
            for name, dims in self._token_dims.items():
                value = _token_field(fields, name)
                dims = dims_in(value, METADATA_PREFIX + name, dims)
                if axes := padded_axes(value.shape, dims, padding.counts):
                    padded[id(value)] = padded_layout(value, axes, padding.bucket)
        return MetadataInputs(self, fields, modules, flat, padded)


def _token_field(fields: dict[str, Any], name: str) -> Tensor:
    """Return the metadata tensor that `token_dims` names, or raise if there is none."""
    if not isinstance(value := fields.get(name), Tensor):
        hint = "" if name in fields else suggest(name, metadata_fields())
        raise GraphsplitError(
            f"token_dims names the metadata {name!r}, but this call has no such tensor.{hint}"
        )
    return value


class MetadataInputs:
    """The metadata of one call, as further inputs of its full graph."""

    def __init__(
        self,
        reads: MetadataReads,
        fields: dict[str, Any],
        modules: Sequence[Any],
        flat: FlatInputs,
        padded: dict[int, PaddedLayout],
    ) -> None:
        self._reads, self._fields, self._modules, self._flat = reads, fields, modules, flat
        self.inputs = flat.tensors + flat.weights
        self._padded: list[PaddedLayout | None] = []
        key = [flat.key]
        for index, tensor in enumerate(flat.tensors):
            layout = None if index in flat.static else padded.get(id(tensor))
            self._padded.append(layout)
            key.append((layout, tensor.dtype, tensor.device) if layout else layout_of(tensor))
        self.key = tuple(key)

    def static_inputs(self) -> Sequence[int]:
        return self._flat.all_static

    @contextmanager
    def installed(self, executor: CheckedRun, inputs: Sequence[Any]) -> Iterator[None]:
        """Make captured code in this block read the metadata at the addresses that graphs use."""
        placed = {
            id(tensor): executor.place(value, padded)
            for tensor, value, padded in zip(self._flat.tensors, inputs, self._padded, strict=False)
            if tensor.device == executor.device.device
        }
        current = metadata_fields()
        # In a warm-up run, bodies get the caller's own lists and dicts, in case they change them.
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
        executor.add_keyed_state(GuardSet({"module": self._modules}, defers=is_costly))
        reads, left_out = self._reads, current.keys() - fields.keys()
        # A cycle through the executor would keep the fields alive until a garbage collection.
        is_recording, weak_executor = executor.records, weakref.ref(executor)

        def note_read(name: str) -> None:
            if name in before and not is_recording and (running := weak_executor()):
                running.add_keyed_state(before.pop(name))
            reads.read.add(name)
            reads.unread.discard(name)
            if name in left_out and is_recording:
                hazards.report(f"it reads the metadata {name!r}, which its first call did not.")

        executor.scope.metadata = _TrackedMetadata(current | fields, note_read)
        yield
        for name in reads.read & before.keys():
            for guard in changes_in(before[name]):
                executor.scope.note(changed(guard.path, None))
        reads.unread |= current.keys() - reads.read


class _TrackedMetadata(Metadata):
    """Metadata that reports the name of each field that is read."""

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
