"""Learn what a split point returns, where that can depend on state which Dynamo does not guard.

A call that changes state, or reads a tensor's values, runs a second time. A dim that differs then
gets an unbacked symbol, so that the trace assumes nothing of it and its users run between graphs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphsplit import _torch
from graphsplit.declarations.infer_outputs import FakeCall, Guesses
from graphsplit.guards.guard_set import Guard
from graphsplit.utils.nesting import leaves, map_leaves, tensors_in
from graphsplit.utils.nodes import symbols_in
from graphsplit.utils.tensors import hint_of, storage_ids


@dataclass
class LeafOutputs:
    """What a run on fake tensors has shown of one call."""

    result: Any
    changes: list[Guard]
    """The changes that it made to the copies of its state."""
    written: set[int]
    """The storages that it writes to, of its arguments and of its state."""
    kept_arguments: set[int]
    """The storages of the arguments that its state now holds."""
    kept_results: set[int] = field(default_factory=set)
    """The storages of the results that may be part of its state."""
    varying: set[sympy.Symbol] = field(default_factory=set)
    """The symbols of the dims that can differ from call to call."""


class LeafInference:
    """The fake runs of one trace's split points. Each finds its objects as the last left them."""

    def __init__(self, mode: _torch.FakeTensorMode) -> None:
        self._mode = mode
        self._copies: dict[int, Any] = {}
        self._examples: dict[sympy.Symbol, Any] = {}
        """The size that each of the unbacked symbols stands for in this call."""
        _torch.let_attention_ask(mode, self._examples)

    def infer(
        self, function: Callable[..., Any], args: Any, kwargs: Any, objects: list[Any]
    ) -> LeafOutputs:
        """Run a call whose arguments include `objects`. Raise ValueError if it cannot be a node."""
        call = FakeCall(function, args, kwargs, self._mode, self._copies, objects)
        given, state = tensors_in((args, kwargs)), _fakes(call.reads.guarded_tensors)
        counts = [(tensor, _torch.write_count(tensor)) for tensor in (*given, *state)]
        # The sizes in an object are constants here, so a guard that a symbol equals one would fail
        # on the next call.
        is_stateful = bool(objects) and (
            any(not isinstance(each, torch.nn.Module) for each in objects)
            or call.may_change_state()
        )
        with call.undoing(), _torch.sizes_from_data(self._mode):
            with _torch.unguarded_sizes(self._mode, self._examples, pins=is_stateful) as pinned:
                first, computed = call.run(guesses := Guesses())
            changes, second, held = call.changes(), first, set[int]()
            if changes or guesses.count:
                with (
                    call.trying_again() as after,
                    _torch.unguarded_sizes(self._mode, self._examples, others=True),
                ):
                    held = storage_ids(_fakes(after.guarded_tensors))
                    second = self._run_again(call, first, must_succeed=not changes)
        if guesses.count and storage_ids((first, second)) & storage_ids(given):
            raise ValueError("whether it returns its own argument may depend on a tensor's values")
        outputs = LeafOutputs(
            first,
            changes,
            storage_ids([x for x, count in counts if _torch.write_count(x) != count]),
            (held & storage_ids(given)) - storage_ids(state),
        )
        if _kinds(first) != _kinds(second):
            raise ValueError("the number, rank or dtype of its results changes from call to call")
        pairs = zip(tensors_in(first), tensors_in(second), strict=True)
        arguments, described = storage_ids(given), {}
        for result, again in {id(pair[0]): pair for pair in pairs}.values():
            storage = _torch.storage_id(result)
            is_given = storage in arguments
            if is_given and storage == _torch.storage_id(again):
                is_kept = False
            else:
                is_kept = is_given or storage in held or storage not in computed
                is_kept |= _torch.storage_id(again) in arguments
            shape = [*self._dims(result, again, given, pinned, is_kept=is_kept)]
            if is_kept or str(shape) != str([*result.shape]):
                with _torch.fake_execution(self._mode):
                    described[id(result)] = fresh = result.new_empty(shape)
                outputs.kept_results |= storage_ids(fresh) if is_kept or is_given else set()
        outputs.result = map_leaves(lambda leaf: described.get(id(leaf), leaf), first)
        outputs.varying = symbols_in(outputs.result) & self._examples.keys()
        # A result may have taken a constant from the state in place of such a symbol.
        for size in given[0].shape if given and tensors_in(first) else ():
            if symbols_in(size) & pinned - symbols_in(outputs.result) and not outputs.varying:
                int(size)
        return outputs

    def _run_again(self, call: FakeCall, first: Any, *, must_succeed: bool) -> Any:
        try:
            with _torch.without_logs():
                return call.run(Guesses(False, 2, 0.5))[0]
        except ValueError:
            if must_succeed:
                raise
            return first  # An argument such as a mask fits the state of one call only.

    def _dims(
        self,
        result: Tensor,
        again: Tensor,
        given: list[Tensor],
        pinned: set[sympy.Symbol],
        *,
        is_kept: bool,
    ) -> Iterator[Any]:
        """Yield the dims of a result, which a second run has returned `again`."""
        alike = [tensor for tensor in given if tensor.dim() == result.dim()]
        for dim, (size, later) in enumerate(zip(result.shape, again.shape, strict=True)):
            same = [x.shape[dim] for x in alike if hint_of(x.shape[dim]) == hint_of(size)]
            # A window or a buffer that is full at present may be shorter for the next request.
            varies = str(size) != str(later) or (is_kept and alike and not same)
            if varies or set(free_unbacked_symbols(size)) - symbols_in(given):
                symbol = _torch.new_unbacked_size(self._mode)
                self._examples[symbol.node.expr] = self._example_of(size)
                yield symbol
            elif type(size) is int:
                yield next((x for x in same if symbols_in(x) & pinned), size)
            else:
                yield size

    def _example_of(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return sympy.Integer(size)
        unknown = dict.fromkeys(free_unbacked_symbols(size), sympy.Integer(2))
        return size.node.expr.xreplace(unknown | self._examples)


def _fakes(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if isinstance(tensor, _torch.FakeTensor)]


def _kinds(result: Any) -> list[Any]:
    return [(x.dim(), x.dtype) if isinstance(x, Tensor) else x for x in leaves(result)]
