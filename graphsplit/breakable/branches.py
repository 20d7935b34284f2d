"""Say what a body could do on a later call, in a branch that no warm-up run has taken."""

import dis
import re
from collections.abc import Iterable
from types import CodeType

from torch import Tensor

from graphsplit.guards.bytecode import MUTATORS, instructions_of
from graphsplit.guards.read_set import ReadSet
from graphsplit.utils.tensors import is_ordinary, storage_address

_IN_PLACE = re.compile(r"[a-z]\w*_|out")


class UnseenBranches:
    """What the code of one run's bodies names. Bodies with no branch have shown all they do."""

    def __init__(self, bodies: ReadSet) -> None:
        self._bodies, used = bodies, bodies.used
        self.exist = any(map(_has_branch, bodies.users_code()))
        self.may_keep = self.exist and bool(
            used.stores or used.mutations or MUTATORS & {*used.lines}
        )
        """Whether a body could begin to keep a tensor."""

    def written(self, arguments: Iterable[int]) -> set[int]:
        """Return the storages that a body could write to: those it names, or of its `arguments`."""
        if not self.exist:
            return set()
        used = self._bodies.used
        writes_any = any(map(_IN_PLACE.fullmatch, used.lines))
        tensors = (
            guard.value
            for guard in self._bodies.guards
            if isinstance(guard.value, Tensor) and is_ordinary(guard.value)
            if writes_any or any(x in used.stores or x in used.mutations for x in guard.names)
        )
        return {*map(storage_address, tensors), *(arguments if writes_any else ())}


def _has_branch(code: CodeType) -> bool:
    return any(step.opcode in dis.hasjrel for step in instructions_of(code))
