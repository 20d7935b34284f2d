"""Learn how the results of each call between graphs behave, and which of them graphs read.

A result that captured code never reads is *loose*: it goes from body to body as it is, so it may
have any shape.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit.analysis import hazards
from graphsplit.errors import Reason
from graphsplit.runtime.output_specs import FIXED_RESULTS, Mismatch, ResultMismatchError
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import hint_of, is_dense, memory_order, storage_address


@dataclass(eq=False)
class SiteFacts:
    """What the calls from one site have shown so far."""

    name: str
    is_read: dict[int, bool] = field(default_factory=dict)
    """Whether captured code has read each tensor of the result, by position."""
    why_varying: str | None = None
    """The hazard of reading a result, if their shapes vary."""
    sometimes_aliases: bool = False
    """Whether it returns its own argument on some calls only."""
    is_written: bool = False
    """Whether an argument or a result is written to after the call."""
    obstacles: set[str | None] = field(default_factory=set)
    """Why each run that kept a journal could not have resumed here, or None if it could."""
    rejection: Reason | None = None
    """Why no graph can follow it."""
    layouts: set[Hashable] = field(default_factory=set)
    """The structures and shapes of its results in warm-up runs."""

    @property
    def can_resume(self) -> bool:
        """Whether a call could go on without graphs from here, were the result not as recorded."""
        return self.obstacles == {None}

    def is_loose(self, position: int) -> bool:
        return self.why_varying is not None or self.is_read.get(position) is False

    def note_varying(self) -> None:
        cause = f"it reads a result of {self.name}, whose shape changes from call to call."
        self.why_varying = self.why_varying or cause

    def note_mismatch(self, error: ResultMismatchError) -> None:
        """Treat the results more loosely from now on, or else give up on this site."""
        if error.kind is Mismatch.SHAPE and not self.why_varying:
            self.note_varying()
        elif error.kind is Mismatch.ALIAS and not (self.sometimes_aliases or self.is_written):
            self.sometimes_aliases = True
        else:
            self.rejection = error.reason


class _Watched(NamedTuple):
    tensor: weakref.ref[Tensor]
    facts: SiteFacts
    position: int
    is_loose: bool


class ResultWatch:
    """Sees which results of one run captured code reads. Reading a loose one is a hazard."""

    def __init__(self, *, learns: bool) -> None:
        """If it `learns`, the run may find that a result is read which earlier runs did not."""
        self._learns = learns
        self._watched: dict[int, _Watched] = {}
        self._is_read: dict[tuple[SiteFacts, int], bool] = {}
        self.was_misled = False
        """Whether the run took a result to be loose that is not, and so has skipped checks."""

    def add(self, tensor: Tensor, facts: SiteFacts, position: int, *, is_loose: bool) -> None:
        if is_dense(tensor) and (is_loose or self._learns):
            self._watched[id(tensor)] = _Watched(weakref.ref(tensor), facts, position, is_loose)
            self._is_read.setdefault((facts, position), False)

    def varies(self, value: Any) -> bool:
        """Whether `value` is a result whose shape varies."""
        return bool((found := self._find(value)) and found.is_loose and found.facts.why_varying)

    def is_loose(self, value: Any) -> bool:
        return bool((found := self._find(value)) and found.is_loose)

    def is_out_of_reach(self, value: Any) -> bool:
        """Whether `value` is a loose result that no graph can come to read."""
        return self.varies(value) if self._learns else self.is_loose(value)

    def has(self, value: Any) -> bool:
        return self._find(value) is not None

    def note_reads(self, *values: Any) -> None:
        """Note that captured code reads the tensors in `values`, or their shapes."""
        for tensor in tensors_in(values) if self._watched else ():
            if self._find(tensor):
                self._note_read(id(tensor))

    def note_unseen_reads(self) -> None:
        """Note that native code runs, which could read any result that is alive."""
        for key in [key for key, watched in self._watched.items() if watched.tensor() is not None]:
            self._note_read(key)

    def finish(self) -> None:
        """Add what the run has shown to the facts."""
        for (facts, position), is_read in self._is_read.items() if self._learns else ():
            facts.is_read[position] = is_read or facts.is_read.get(position, False)

    def _find(self, value: Any) -> _Watched | None:
        found = self._watched.get(id(value))
        return found if found and found.tensor() is value else None

    def _note_read(self, key: int) -> None:
        _, facts, position, is_loose = self._watched[key]
        if is_loose and facts.why_varying:
            hazards.report(facts.why_varying, is_certain=True)
        elif is_loose and not self._learns:
            cause = f"it reads a result of {facts.name}, which its first call did not."
            hazards.report(cause, FIXED_RESULTS)
        else:
            self._is_read[facts, position] = True
            self.was_misled |= is_loose
            del self._watched[key]


class _TensorLike(NamedTuple):
    shape: Sequence[int]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    argument: int | None
    """The position of the tensor argument that it is, if it is one."""
    is_view: bool


class ObservedResult:
    """The result of one real call, from which the padding check makes a fake one.

    The body is not run again, since it may have side effects. Which dims hold tokens is a guess,
    and each padded call checks it.
    """

    def __init__(
        self,
        target: Target,
        tensors: Sequence[Tensor],
        build: Callable[[Sequence[Any]], Any],
        given: Sequence[Tensor],
        writes: set[int],
    ) -> None:
        """`build` makes the result from its `tensors`. The call has written to `writes`."""
        positions = {id(tensor): index for index, tensor in enumerate(given)}
        storages = [*map(storage_address, given)]
        self.written = [index for index, address in enumerate(storages) if address in writes]
        """The positions of the tensor arguments that it wrote to."""
        self.target, self._build = target, build
        self._tensors = [
            _TensorLike(
                x.shape,
                memory_order(x),
                x.dtype,
                x.device,
                positions.get(id(x)),
                bool(x.numel()) and storage_address(x) in storages,
            )
            for x in filter(is_dense, tensors)
        ]

    def fake(self, given: Sequence[Tensor], sizes: Sequence[Any], *, may_copy: bool) -> Any:
        """Return the result for these fake arguments. `sizes` are the symbolic token counts.

        Raise ValueError if it has a view of an argument, and a copy `may` not stand for that.
        """

        def make(like: _TensorLike) -> Tensor:
            if like.is_view and not may_copy:
                if like.argument is None:
                    raise ValueError("it returns a view of its argument")
                return given[like.argument]
            shape = _symbolic_shape(like.shape, given, sizes)
            return torch.empty_permuted(shape, like.order, dtype=like.dtype, device=like.device)

        return self._build([*map(make, self._tensors)])


def _symbolic_shape(shape: Sequence[int], given: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
    """Take the leading sizes from the argument that shares the most, and guess at the rest."""

    def shared(tensor: Tensor) -> Sequence[Any]:
        pairs = enumerate(zip(tensor.shape, shape, strict=False))
        end = next((dim for dim, (a, b) in pairs if hint_of(a) != b), len(shape))
        return tensor.shape[:end]

    def symbols_of(sizes: Sequence[Any]) -> set[str]:
        return {str(size) for size in sizes if isinstance(size, torch.SymInt)}

    found = [*max(map(shared, given), key=lambda x: (len(symbols_of(x)), len(x)), default=())]
    for size in shape[len(found) :]:
        unused = (x for x in sizes if hint_of(x) == size and str(x) not in symbols_of(found))
        found.append(next(unused, size))
    return found
