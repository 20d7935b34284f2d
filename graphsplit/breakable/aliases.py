"""Check that copying the results of plain functions changes nothing that a caller could see.

Unlike a custom op, such a body may return or keep tensors that exist already. A replay copies each
result, and each argument that the body keeps. That differs from eager mode once something writes
to the tensor, or to one that it aliases.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsplit.analysis.accesses import StorageAccesses
from graphsplit.breakable.branches import UnseenBranches
from graphsplit.breakable.results import SiteFacts
from graphsplit.breakable.split_points import AutomaticCut, is_python_code
from graphsplit.errors import Reason
from graphsplit.guards.guard_set import GuardSet
from graphsplit.guards.outside_state import is_code
from graphsplit.runtime.output_specs import AliasOutput, ObservedOutputs
from graphsplit.utils.targets import Target
from graphsplit.utils.tensors import is_dense, is_ordinary, storage_address


@dataclass(frozen=True, eq=False)
class _PlainCall:
    """One call of such a body. Its tensors are known by their storages."""

    target: Target
    facts: SiteFacts
    outputs: ObservedOutputs
    results: dict[int, int]
    """Each new result as the model got it, and the result's position."""
    all_results: set[int]
    """Those, and the arguments that it has returned."""
    arguments: set[int]
    argument_count: int
    intermediates: set[int]
    """The arguments that captured code has made, if that is known."""
    writes_before: int
    """The number of writes that the run had made when the function returned."""


class AliasCheck:
    """Follows the plain calls of one run."""

    def __init__(self, accesses: StorageAccesses) -> None:
        self._writes = accesses.writes
        self._calls: list[_PlainCall] = []
        self._held: list[torch.UntypedStorage] = []
        self.has_new_facts = False

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self,
        target: Target,
        facts: SiteFacts,
        outputs: ObservedOutputs,
        given: Sequence[Tensor],
        placed: Sequence[Tensor],
        made: set[int] | None,
    ) -> None:
        """Note a call and its results as they are `placed`. Captured code has `made` storages."""
        new = {i: x for i, x in enumerate(placed) if type(outputs.specs[i]) is not AliasOutput}
        arguments = {*map(storage_address, given)} - {0}
        results = {storage_address(tensor): position for position, tensor in new.items()}
        all_results = {*map(storage_address, placed)}
        where = arguments, len(given), arguments & (made or set()), len(self._writes)
        self._calls.append(_PlainCall(target, facts, outputs, results, all_results, *where))
        if made is not None:  # No others may take their addresses, or writes could be mistaken.
            self._held += [x.untyped_storage() for x in (*given, *new.values()) if is_dense(x)]

    def hazards(
        self,
        state: set[int],
        inputs: set[int],
        returned: set[int],
        kept: set[int],
        unseen: UnseenBranches | None,
    ) -> Iterator[tuple[SiteFacts, Reason]]:
        """Forbid aliases on later calls where they would matter, and yield what matters already.

        The arguments are storages: of lasting state, of the model's inputs and outputs, and of the
        tensors that bodies keep.
        """
        last_write = {address: index for index, address in enumerate(self._writes)}
        exposed = self._exposed(inputs, returned)
        for call in self._calls:
            facts, outputs = call.facts, call.outputs
            touched = call.results.keys() | call.arguments
            written = {x for x in touched if last_write.get(x, -1) >= call.writes_before}
            if not written and call not in exposed:
                continue
            outputs.forbid_aliases(call.argument_count)
            self.has_new_facts |= facts.sometimes_aliases and not facts.is_written
            facts.is_written = True
            copied = {x for x, position in call.results.items() if not facts.is_loose(position)}
            if written & copied & state:
                problem = "returns a buffer or other state, which is then written to"
                yield facts, outputs.reason(problem, "return a clone.")
            elif written & (copied | call.intermediates) & kept:
                problem = "keeps a tensor, which is then written to"
                yield facts, outputs.reason(problem, "keep a clone.")
            elif unseen and isinstance(call.target, AutomaticCut) and is_python_code(call.target):
                at_risk = copied if unseen.exist else set()
                if written & (at_risk | call.intermediates if unseen.may_keep else at_risk):
                    problem = "could keep a tensor on another call, which is then written to"
                    yield facts, outputs.reason(problem, "pass it a clone.")

    def _exposed(self, inputs: set[int], returned: set[int]) -> set[_PlainCall]:
        """Return the automatic cuts whose aliasing could show, though nothing has written.

        A later body may write on another call. And the caller may, if it has both tensors.
        """
        exposed, callers = set(), inputs | returned
        for call in self._calls:
            if call.arguments & callers:
                callers |= call.results.keys()
                exposed |= {call} if returned & call.all_results else set()
        given_later: set[int] = set()
        for call in reversed(self._calls):
            if given_later & {*call.results, *call.arguments}:
                exposed.add(call)
            given_later |= call.arguments if is_python_code(call.target) else set()
        return {call for call in exposed if isinstance(call.target, AutomaticCut)}


def storages_kept_by(bodies: GuardSet) -> set[int]:
    """Return the storages in the bodies' state. The closures that they use are guarded in it."""
    return _storages_of(GuardSet({"": bodies.current_values()}, defers=is_code).tensors)


def storages_in(value: Any, opaque: Collection[int] = ()) -> set[int]:
    """Return the storages of the tensors that `value` holds, but not inside the `opaque` ids."""
    return _storages_of(GuardSet({"": value}, opaque=opaque).tensors)


def _storages_of(tensors: Sequence[Tensor]) -> set[int]:
    return {storage_address(tensor) for tensor in tensors if is_ordinary(tensor)} - {0}
