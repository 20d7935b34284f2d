"""Show, op by op, that a model keeps padding rows out of the real ones.

Each op is checked by its rule. An op with no rule is checked by its decomposition. A call whose op
fails becomes an automatic cut: it runs between graphs, on real rows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.analysis.intercept import Interceptor
from graphsplit.declarations import registry
from graphsplit.errors import Reason
from graphsplit.padding.plan import MOVE_TO_SPLIT_OP, CallPadding, PaddedDims
from graphsplit.padding.rules import (
    RULES,
    SymbolicCall,
    always_safe,
    index_rule,
    indexed_dims,
    is_whole_slice,
    slice_rule,
)
from graphsplit.padding.symbols import TokenSymbols, UnpaddableError
from graphsplit.utils.nesting import leaves, tensors_in
from graphsplit.utils.source import calling_line
from graphsplit.utils.targets import Target, is_custom_op, named_arguments, written_by
from graphsplit.utils.tensors import SYMBOLIC, hint_of, overlaps_itself, storage_ids

_NEGATIVE_INDEX = "an index may count from the end of the tokens."
_TAINTED_OPERAND = (
    "padding rows could give it an index that is out of range, or a zero to divide by."
)
_LEAVE_OUT_SIZES = "if few token counts occur, turn padding off with `capture_sizes=[]`."
WRITTEN_VIEW = "it takes a view across the tokens, and then the view or its base is written to."
# The padding rows of these ops' results do not repeat the last real row.
_TAINTING_OPS = {"arange", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TAINTING_OPS |= {"tril", "triu"}
_RANKINGS = {"argmax", "argmin", "argsort", "sort", "topk"}
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}
_SIZE_ARGUMENTS = {"size", "sizes", "shape", "stride", "end", "length", "indices"}
_QUERIES = ("sym_", "is_", "size", "stride", "numel", "dim", "storage_offset", "_assert")


class PaddingAnalysis(Interceptor):
    """Checks each op against its rule, and collects the calls that run between graphs.

    Use it with `intercept_ops` and below autograd, where composites such as `linear` arrive whole.
    """

    def __init__(self, tokens: TokenSymbols) -> None:
        self.tokens = tokens
        self.problem: UnpaddableError | None = None
        """The first reason found why the model cannot be padded."""
        self.calls: list[CallPadding] = []
        self.trusts_an_op = False
        self._cut: Reason | None = None
        self._outermost: str | None = None
        """The name of the outermost op that is being decomposed, which messages blame."""
        self._tainted: dict[int, Tensor] = {}
        """The *tainted* tensors, by storage id: their padding rows may hold anything.

        Other padding rows repeat the last real one. A tainted tensor is safe neither to index with
        nor to divide by.
        """
        self._positions: dict[int, tuple[Tensor, Any]] = {}
        """Each `arange(n)`, with its `n`, by storage id. Row `i` of a dim of that size is real if
        position `i` is, so a lookup by it needs no cut."""

    def on_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.problem or self._cut:
            return op(*args, **kwargs)
        if self._positions and isinstance(op, _torch.OpOverload):
            for storage in storage_ids(written_by(op, args, kwargs)):
                self._positions.pop(storage, None)
        if not self.tokens.are_in((args, kwargs)):
            return op(*args, **kwargs)
        name = op.__name__.partition(".")[0]
        # These may be given strides as numbers, which would not fit a copy of the real rows.
        if isinstance(op, _torch.HigherOrderOperator) or name.startswith("as_strided"):
            self.refuse(UnpaddableError(f"it is not known whether `{name}` keeps rows apart."))
            return op(*args, **kwargs)
        if op.namespace == "prim" or (op.namespace == "aten" and name.startswith(_QUERIES)):
            return op(*args, **kwargs)
        rule = always_safe if torch.Tag.pointwise in op.tags else RULES.get(name.removesuffix("_"))
        if is_custom_op(op) and op.namespace != "prims":
            rule = None
        elif rule is None and (decomposition := _torch.decomposition(op)):
            outermost, self._outermost = self._outermost, self._outermost or name
            try:
                with self.intercept_ops():
                    result = decomposition(*args, **kwargs)
            finally:
                self._outermost = outermost
            if result is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        try:
            self._check(
                op, rule, SymbolicCall(self.tokens, named_arguments(op, args, kwargs), result)
            )
        except UnpaddableError as error:
            self.cut(error.reason.cause, error.reason.fix)
        return result

    def cut(self, cause: str, fix: str = MOVE_TO_SPLIT_OP) -> None:
        """Have the call that is being checked run between graphs."""
        fix = _LEAVE_OUT_SIZES if fix == MOVE_TO_SPLIT_OP else fix
        self._cut = self._cut or Reason(cause, fix, self.blamed_line())

    def take_cut(self) -> Reason | None:
        """Return why the call that was just checked must run between graphs, or None."""
        reason, self._cut = self._cut, None
        return reason

    def check_copied_views(self, result: Any, arguments: Any) -> None:
        """Raise UnpaddableError unless a padded copy can stand for each view that a cut returns."""
        for view in tensors_in(result):
            layout = [*map(hint_of, view.shape)], [*map(hint_of, view.stride())]
            is_view = _torch.storage_id(view) in storage_ids(arguments)
            if is_view and None not in leaves(layout) and overlaps_itself(*layout):
                raise UnpaddableError("it takes a view in which the rows of tokens overlap.")

    def copy_marks(self, result: Any, traced: Any) -> None:
        """Pass on to `traced` what is known of `result`, since later ops get it in its place."""
        for computed, replacement in zip(tensors_in(result), tensors_in(traced), strict=False):
            if _torch.storage_id(computed) in self._tainted:
                self.taint(replacement)
            if found := self._positions.get(_torch.storage_id(computed)):
                self._positions[_torch.storage_id(replacement)] = replacement, found[1]

    def plan_call(
        self,
        flat_arguments: Sequence[Any],
        written: set[int],
        outputs: Sequence[PaddedDims | None],
        target: Target | None = None,
        *,
        loose: Collection[int] = (),
        unplaced: Collection[int] = (),
        keeps_nothing: bool = False,
    ) -> CallPadding:
        """Add a call that runs between graphs. It writes to or returns the `written` storages.

        `loose` has the ids of the tensors that are in no graph. If the call `keeps_nothing`, nor
        returns an argument that is used later, then it can write to a copy of one.
        """
        self._positions = {key: x for key, x in self._positions.items() if key not in written}
        unpads = {}
        for position, value in enumerate(flat_arguments):
            is_written = bool(storage_ids(value) & written)
            is_alone = sum(bool(storage_ids(x) & storage_ids(value)) for x in flat_arguments) == 1
            unpad = self.tokens.unpad(
                value,
                written=is_written,
                is_loose=id(value) in loose,
                may_copy=keeps_nothing and is_alone,
            )
            if unpad is None:
                continue
            unpads[position] = unpad
            if is_written and isinstance(unpad, PaddedDims):
                if unpad.refills:
                    self._tainted.pop(_torch.storage_id(value), None)
                else:
                    self.taint(value)
        self.calls.append(call := CallPadding(unpads, outputs, target, unplaced))
        return call

    def refuse(self, error: UnpaddableError) -> None:
        """Note why the model cannot be padded, unless an earlier reason is known."""
        self.problem = self.problem or error.at(self.blamed_line())

    def blamed_line(self) -> str | None:
        """Return the user's line for the op that is being checked."""
        return calling_line()

    def _check(self, op: _torch.OpOverload, rule: Any, call: SymbolicCall) -> None:
        """Raise UnpaddableError unless the call passes its rule, or the user vouches for the op."""
        name, schema = self._outermost or op.overloadpacket.__name__, _torch.schema_of(op)
        if rule is None and schema.name in registry.padding_safe:
            self.trusts_an_op = True
            self.taint([call.result, written_by(op, (), call.arguments)])
        elif rule is None:
            raise UnpaddableError(
                f"it is not known whether `{name}` keeps rows apart.",
                "if it does, say so with `graphsplit.allow_padding`."
                if is_custom_op(op)
                else MOVE_TO_SPLIT_OP,
            )
        else:
            self._check_known_op(op, name, rule, call)
        for tensor in tensors_in(call.result):
            self.tokens.padded_dims(tensor)

    def _check_known_op(
        self, op: _torch.OpOverload, name: str, rule: Any, call: SymbolicCall
    ) -> None:
        for argument, value in call.arguments.items():
            numbers = [leaf for leaf in leaves(value) if isinstance(leaf, SYMBOLIC)]
            is_size = argument in _SIZE_ARGUMENTS and torch.Tag.pointwise not in op.tags
            # `x[-count:]` takes every row, whatever the count.
            is_size |= rule is slice_rule and is_whole_slice(call)
            if not is_size and self.tokens.are_in(numbers):
                raise UnpaddableError(f"`{name}` uses the token count as a number.")
        for target in written_by(op, (), call.arguments):
            if not self.tokens.are_in(target.untyped_storage().nbytes()):
                raise UnpaddableError(f"`{name}` would write padding rows to state or a buffer.")
        if not rule(call):
            raise UnpaddableError(f"`{name}` mixes the rows of different tokens.")
        if rule is index_rule and self._indexes_by_position(call):
            self.taint(call.result)
            return
        if rule is index_rule and not call.avoids(call.first, *indexed_dims(call)):
            raise UnpaddableError(_NEGATIVE_INDEX)
        self._note_positions(op, call)
        self._propagate_taint(op.overloadpacket.__name__.removesuffix("_"), call)

    def _note_positions(self, op: _torch.OpOverload, call: SymbolicCall) -> None:
        """Note a result that is `arange(n)`, or that plus zero, as masks with no offset have."""
        arguments, end = call.arguments, None
        if op.overloadpacket is torch.ops.aten.arange:
            start, step = arguments.get("start", 0), arguments.get("step", 1)
            end = arguments["end"] if (repr(start), repr(step)) == ("0", "1") else None
        elif op is torch.ops.aten.add.Tensor and repr(arguments["other"]) == "0":
            end = self._positions.get(_torch.storage_id(call.first), (None, None))[1]
        if end is not None:
            self._positions[_torch.storage_id(call.result)] = call.result, end

    def _indexes_by_position(self, call: SymbolicCall) -> bool:
        """Whether each index is an `arange` over its dim, or else neither has any padding."""

        def is_safe(dim: int) -> bool:
            index = call.arguments["indices"][dim]
            if found := self._positions.get(_torch.storage_id(index)):
                return self.tokens.are_equal(found[1], call.first.shape[dim])
            return call.avoids(call.first, dim) and not self.tokens.are_in(index)

        dims = indexed_dims(call)
        return self.tokens.are_in(call.arguments["indices"]) and all(map(is_safe, dims))

    def _propagate_taint(self, name: str, call: SymbolicCall) -> None:
        """Taint the op's results, or raise if it indexes or divides by a tainted tensor."""

        def is_tainted(value: Any) -> bool:
            return not self._tainted.keys().isdisjoint(storage_ids(value))

        arguments = call.arguments
        indices = arguments.get("self" if name == "one_hot" else "index", arguments.get("indices"))
        divisor = arguments.get("other") if name in _DIVISIONS else None
        is_integer = divisor is not None and not call.result.is_floating_point()
        if is_tainted(indices) or (is_integer and is_tainted(divisor)):
            raise UnpaddableError(_TAINTED_OPERAND)
        if name in _TAINTING_OPS or is_tainted(arguments):
            # The indices that a ranking gives are in range, whatever it has ranked.
            results = tensors_in(call.result)
            self.taint(results[:-1] if name in _RANKINGS else results)

    def taint(self, value: Any) -> None:
        """Taint each tensor in `value` that has padding rows."""
        # Holding the tensor keeps its storage's id from being reused.
        self._tainted |= {
            _torch.storage_id(x): x for x in tensors_in(value) if self.tokens.are_in(x)
        }
