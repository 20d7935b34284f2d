"""Check that a call between graphs returns what the graphs after it were made for.

Each result has an `OutputSpec`. Compiled mode takes the specs from Dynamo's trace, and breakable
mode from the call's first result. A copy corrects other strides. Any other mismatch is an error.
"""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor

from graphsplit.errors import CaptureError, GraphsplitError, Reason, counted
from graphsplit.guards.flatten import FlatInputs, objects_in
from graphsplit.guards.guard_set import GuardSet
from graphsplit.padding.plan import CallPadding, Counts, PaddedDims
from graphsplit.runtime.executor import Body
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.tensors import (
    copy_into,
    empty_strided_like,
    is_dense,
    storage_address,
    strides_like,
)

FIXED_RESULTS = (
    "return tensors of fixed size, or split at a function or module class that also holds the "
    "code which uses them."
)
_CORRECT_THE_FAKE = (
    "make its fake function describe what it returns. "
    "A size that varies from call to call must follow from the arguments' sizes, unless the code "
    'that uses the result is named in "split_ops" too.'
)
_CLONE = "return a clone, so that the result is a new tensor on every call."

SymbolValues = Mapping[sympy.Symbol, sympy.Integer]


class Mismatch(enum.Enum):
    """How a result differs from the recorded one."""

    SHAPE = enum.auto()
    ALIAS = enum.auto()
    STRUCTURE = enum.auto()


class CallSite(Protocol):
    """A place in uncompiled code that makes a call between graphs."""

    name: str

    @property
    def can_resume(self) -> bool: ...
    def is_loose(self, position: int) -> bool: ...
    def note_mismatch(self, error: "ResultMismatchError") -> None: ...


class ResultMismatchError(CaptureError):
    """A call in uncompiled code has returned something that the graphs after it cannot take."""

    def __init__(self, reason: Reason, kind: Mismatch, site: CallSite) -> None:
        super().__init__(reason)
        self.kind, self.site, self.can_resume = kind, site, site.can_resume


class _SpecMismatchError(Exception):
    """A result does not meet its spec. `CallOutputs` turns this into an error for the user."""

    def __init__(
        self, found: str, wanted: str, kind: Mismatch = Mismatch.STRUCTURE, why: str = ""
    ) -> None:
        """`why` says why the mismatch matters, where that is not plain."""
        self.found, self.wanted, self.kind = found, wanted, kind
        self.fix = _CLONE if kind is Mismatch.ALIAS else None
        self.why = why and f", and {why}"


@dataclass(frozen=True)
class OutputSpec:
    """What one result must be like. This base class is the dynamic spec, which accepts anything."""

    def at(self, sizes: SymbolValues) -> "OutputSpec":
        """Return the spec with a number for each symbolic size."""
        return self

    def unpadded(self, dims: PaddedDims, counts: Counts) -> "OutputSpec":
        """Return the spec of the result without its padding, which is how a body returns it."""
        return self

    def check(self, result: Any, arguments: Any) -> Any:
        """Return the result, or a copy of it with the right strides."""
        return result


@dataclass(frozen=True)
class ScalarOutput(OutputSpec):
    """An integer that must have a known value."""

    value: Any

    def at(self, sizes: SymbolValues) -> OutputSpec:
        return ScalarOutput(_evaluate(self.value, sizes))

    def check(self, result: Any, arguments: Any) -> Any:
        if isinstance(result, Tensor) or result != self.value:
            raise _SpecMismatchError(_describe(result), repr(self.value))
        return result


@dataclass(frozen=True)
class TensorOutput(OutputSpec):
    """A new tensor of a fixed shape. Under padding, that is its shape at the bucket."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    """The strides that it must have, or () if any will do."""
    dtype: torch.dtype
    device: torch.device
    must_not_alias: tuple[int, ...] = ()
    """The positions, among the tensor arguments, of those that it must not be a view of.

    A result is copied. That differs from a view if the model later writes to either tensor. Such
    writes are known by storage only, so a view that does not overlap the argument counts too.
    """

    def at(self, sizes: SymbolValues) -> "TensorOutput":
        return replace(
            self,
            shape=tuple(_evaluate(size, sizes) for size in self.shape),
            strides=tuple(_evaluate(stride, sizes) for stride in self.strides),
        )

    def unpadded(self, dims: PaddedDims, counts: Counts) -> "TensorOutput":
        # The rows are copied into a padded buffer next, so their strides do not matter.
        return replace(self, shape=dims.shape(self.shape, counts), strides=())

    def check(self, result: Any, arguments: Any) -> Any:
        if isinstance(result, Tensor) and type(result) is not Tensor and not is_dense(result):
            raise _SpecMismatchError(f"a {type(result).__name__}", "a plain tensor")
        if not (
            isinstance(result, Tensor)
            and result.shape == self.shape
            and result.dtype is self.dtype
            and result.device == self.device
        ):
            has_moved = getattr(result, "device", None) != self.device
            wanted = f"{self.dtype}{[*self.shape]}{f' on {self.device}' * has_moved}"
            kind = Mismatch.SHAPE if isinstance(result, Tensor) else Mismatch.STRUCTURE
            raise _SpecMismatchError(_describe(result, with_device=has_moved), wanted, kind)
        if result.layout is not torch.strided:
            raise _SpecMismatchError("a sparse tensor", "a dense one")
        _check_is_no_alias(result, arguments, self.must_not_alias)
        if not self.strides or result.stride() == self.strides:
            return result
        dims = list(zip(self.shape, result.stride(), self.strides, strict=True))
        if all(size == 1 or real == wanted for size, real, wanted in dims) or not result.numel():
            return result
        if any(size > 1 and real and not wanted for size, real, wanted in dims):
            raise _SpecMismatchError("a full tensor", "an expanded one")
        return copy_into(empty_strided_like(result, self.strides), result)


@dataclass(frozen=True)
class LooseOutput(OutputSpec):
    """A tensor that no graph reads. It goes to later calls as it is, and may have any shape."""

    must_not_alias: tuple[int, ...] = ()

    def check(self, result: Any, arguments: Any) -> Any:
        _check_is_no_alias(result, arguments, self.must_not_alias)
        return result


def _check_is_no_alias(result: Tensor, arguments: Any, positions: Sequence[int]) -> None:
    if positions and result.numel():
        tensors = tensors_in(arguments)
        if storage_address(result) in [storage_address(tensors[index]) for index in positions]:
            why = "the model writes to one of the two"
            raise _SpecMismatchError("its own argument", "a new tensor", Mismatch.ALIAS, why)


@dataclass(frozen=True)
class AliasOutput(OutputSpec):
    """One of the call's own arguments, or a view of one. It stays in place, and is not copied."""

    view: TensorOutput | None = None
    """The layout of the exact view that it must be, or None if any view of an argument will do."""
    address_and_strides: tuple[int, tuple[int, ...]] | None = None
    """Where that exact view is in memory."""

    def unpadded(self, dims: PaddedDims, counts: Counts) -> OutputSpec:
        return replace(self, view=self.view and self.view.unpadded(dims, counts))

    def check(self, result: Any, arguments: Any) -> Any:
        if self.view is not None:
            is_alias = (
                self.view.check(result, arguments).data_ptr(),
                result.stride(),
            ) == self.address_and_strides
        else:
            addresses = map(storage_address, tensors_in(arguments))
            is_alias = isinstance(result, Tensor) and storage_address(result) in addresses
        if not is_alias:
            raise _SpecMismatchError("a new tensor", "its own argument", Mismatch.ALIAS)
        return result


def spec_of_traced(value: Any) -> OutputSpec:
    """Return the spec of a fake value whose sizes follow from those of the graph's inputs."""
    if isinstance(value, Tensor):
        shape, strides = (tuple(map(_expression, dims)) for dims in (value.shape, value.stride()))
        return TensorOutput(shape, strides, value.dtype, value.device)
    return (
        ScalarOutput(_expression(value)) if isinstance(value, torch.SymInt | int) else OutputSpec()
    )


class CallOutputs(ABC):
    """The specs of all results of one call, in the order in which it flattens them."""

    def __init__(self, name: str, source: str | None, specs: Sequence[OutputSpec]) -> None:
        self.name, self.source, self.specs = name, source, specs
        self.around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
        """Wraps the function whose results these are, inside their check."""
        self._passed_layout: Any = None
        """The layout of the last result, if that was one tensor and its layout alone decides."""

    @property
    def is_known(self) -> bool:
        """False until `observe` has taken the specs from a result."""
        return True

    def observe(self, result: Any, arguments: Any) -> Sequence[Any]:
        """Take the specs from a call's first result, and return what `check` would."""
        raise AssertionError("Only specs that are not yet known are observed.")

    def take_first_result(self) -> GuardSet | None:
        """Return the result that the specs came from, once. Traced specs have none."""
        return None

    def checked(self, function: Callable[..., Any]) -> Body:
        """Return a body that calls `function`, and returns its results that are not aliases."""
        with_strides = any(isinstance(spec, TensorOutput) and spec.strides for spec in self.specs)

        def body(*args: Any, **kwargs: Any) -> Sequence[Any]:
            result, layout = function(*args, **kwargs), None
            if type(result) is Tensor and not result.__dict__:  # Most op bodies return one tensor.
                strides = with_strides and result.stride()
                layout = result.shape, result.dtype, result.get_device(), strides
                if layout == self._passed_layout:
                    return (result,)
            if not self.is_known:
                return self.observe(result, (args, kwargs))
            return self.check(result, (args, kwargs), layout)

        return body

    def check(self, result: Any, arguments: Any, layout: Any = None) -> Sequence[Any]:
        """Return the flat results that are not aliases, or raise if one is not as its spec says."""
        values = []
        try:
            results = self._flatten(result, arguments)
            if len(results) != len(self.specs):
                raise _SpecMismatchError(
                    counted(len(results), "value"), counted(len(self.specs), "value")
                )
            for spec, each in zip(self.specs, results, strict=True):
                each = spec.check(each, arguments)
                if type(spec) is not AliasOutput:
                    values.append(each)
        except _SpecMismatchError as mismatch:
            raise self._error(mismatch) from None
        if layout and values and values[0] is result and not getattr(spec, "must_not_alias", ()):
            self._passed_layout = layout
        return values

    def by_spec(self, values: Sequence[Any]) -> list[Any]:
        """Return what `check` has returned, with None at the position of each alias."""
        remaining = iter(values)
        return [None if type(spec) is AliasOutput else next(remaining) for spec in self.specs]

    def unpadded(self, dims: Sequence[PaddedDims | None], counts: Counts) -> "CallOutputs":
        """Return a copy whose specs are those at the real token count."""
        outputs = copy.copy(self)
        pairs = zip(self.specs, dims, strict=True)
        outputs.set_specs([spec.unpadded(each, counts) if each else spec for spec, each in pairs])
        return outputs

    def set_specs(self, specs: Sequence[OutputSpec]) -> None:
        self.specs, self._passed_layout = specs, None

    @abstractmethod
    def _flatten(self, result: Any, arguments: Any) -> Sequence[Any]:
        """Return the values in `result`, one for each spec."""

    @abstractmethod
    def _error(self, mismatch: _SpecMismatchError) -> GraphsplitError:
        """Return the error that tells the user of `mismatch`."""


class TracedOutputs(CallOutputs):
    """The outputs of a node or a piece of Dynamo's graph."""

    def _flatten(self, result: Any, arguments: Any) -> Sequence[Any]:
        return [result] if isinstance(result, torch.Size) else leaves(result)

    def _error(self, mismatch: _SpecMismatchError) -> GraphsplitError:
        cause = (
            f"{self.name} returned {mismatch.found} where {mismatch.wanted} was traced"
            f"{mismatch.why}. State may be partly updated."
        )
        reason = Reason(cause, mismatch.fix or _CORRECT_THE_FAKE, self.source)
        return GraphsplitError(reason.message("cannot go on after"))


class ObservedOutputs(CallOutputs):
    """The outputs of a call in uncompiled code, as they were when it was recorded.

    The result may be any structure of containers and plain objects, and may hold the objects that
    the call was given. Only the other tensors have specs.
    """

    def __init__(
        self,
        site: CallSite,
        source: str | None,
        argument_storages: Collection[int],
        padding: CallPadding | None,
        bucket: Counts,
    ) -> None:
        """A result in one of the `argument_storages` must be the same view on every call."""
        super().__init__(site.name, source, ())
        self._site, self._argument_storages = site, argument_storages
        self._padding, self._bucket = padding, bucket
        self.structure: Hashable = None
        self._is_none = False
        self._item_types: list[type] | None = None
        """The types in the result, if that is a tuple of bare tensors and Nones."""
        self._first: GuardSet | None = None

    @property
    def is_known(self) -> bool:
        return self.structure is not None

    def check(self, result: Any, arguments: Any, layout: Any = None) -> Sequence[Any]:
        if result is None and self._is_none:
            return ()
        return super().check(result, arguments, layout)

    def take_first_result(self) -> GuardSet | None:
        first, self._first = self._first, None  # A tape must not keep it alive.
        return first

    def observe(self, result: Any, arguments: Any) -> Sequence[Any]:
        objects, padding = objects_in(arguments), self._padding
        self._first = GuardSet({"result": result}, opaque={*map(id, objects)})
        self.structure, self._is_none = FlatInputs(result, known=objects).key, result is None
        tensors = self._first.tensors
        if type(result) is tuple and {*map(type, result)} <= {Tensor, type(None)}:
            self._item_types = [*map(type, result)] if _bare_tensors(result) else None
        if padding and len(padding.outputs) != len(tensors):
            raise self.mismatch(Mismatch.STRUCTURE)
        specs: list[OutputSpec] = []
        for position, tensor in enumerate(tensors):
            dims = padding.outputs[position] if padding else None
            shape = dims.shape(tensor.shape, self._bucket) if dims else tensor.shape
            spec = TensorOutput(shape, (), tensor.dtype, tensor.device)
            if tensor.numel() and storage_address(tensor) in self._argument_storages:
                if padding and position in padding.unplaced:
                    raise self.mismatch(Mismatch.ALIAS)
                specs.append(AliasOutput(spec, (tensor.data_ptr(), tensor.stride())))
            elif position in padding.unplaced if padding else self._site.is_loose(position):
                specs.append(LooseOutput())
            else:
                specs.append(replace(spec, strides=strides_like(tensor, shape)) if dims else spec)
        self.specs = specs
        return [x for x, spec in zip(tensors, specs, strict=True) if type(spec) is not AliasOutput]

    def forbid_aliases(self, argument_count: int) -> None:
        """Require that no new tensor shares memory with a tensor argument, on any call."""
        positions = tuple(range(argument_count))
        specs = [
            replace(x, must_not_alias=positions) if isinstance(x, TensorOutput | LooseOutput) else x
            for x in self.specs
        ]
        self.set_specs(specs)

    def reason(self, problem: str, fix: str = FIXED_RESULTS) -> Reason:
        return Reason(f"{self.name} {problem}.", fix, self.source)

    def mismatch(self, kind: Mismatch) -> ResultMismatchError:
        reason = self.reason("returned something else than when it was recorded")
        return ResultMismatchError(reason, kind, self._site)

    def _flatten(self, result: Any, arguments: Any) -> Sequence[Any]:
        is_same_tuple = type(result) is tuple and [*map(type, result)] == self._item_types
        if is_same_tuple and (tensors := _bare_tensors(result)):
            return tensors
        flat = FlatInputs(result, known=objects_in(arguments))
        if flat.key != self.structure:
            raise self.mismatch(Mismatch.STRUCTURE)
        return flat.tensors

    def _error(self, mismatch: _SpecMismatchError) -> GraphsplitError:
        problem = f"returned {mismatch.found} where {mismatch.wanted} was recorded{mismatch.why}"
        reason = self.reason(problem, mismatch.fix or FIXED_RESULTS)
        return ResultMismatchError(reason, mismatch.kind, self._site)


def _bare_tensors(items: Sequence[Any]) -> list[Tensor]:
    """Return the items other than None, if they are distinct and none has attributes."""
    tensors = [item for item in items if item is not None]
    are_bare = len({*map(id, tensors)}) == len(tensors) and not any(map(vars, tensors))
    return tensors if are_bare else []


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _evaluate(size: Any, sizes: SymbolValues) -> Any:
    return int(size.xreplace(sizes)) if isinstance(size, sympy.Basic) else size


def _describe(result: Any, *, with_device: bool = True) -> str:
    if isinstance(result, Tensor):
        return f"{result.dtype}{[*result.shape]}{f' on {result.device}' * with_device}"
    return repr(result)
