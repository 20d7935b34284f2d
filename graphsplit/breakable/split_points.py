"""Recognise the calls of split points and of automatic cuts in code that is really running."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphsplit import _torch
from graphsplit.analysis.patching import Patches, can_patch
from graphsplit.breakable.call_sites import Site, is_in_compiled_code, line_in_model
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.guards.flatten import IdentityKey
from graphsplit.utils.targets import Target, aten_name, sole_overload

OnCall = Callable[[Target, Callable[..., Any], Any, Any], Any]
"""A handler that takes the split point, the function to call, its args and its kwargs."""


@dataclass(frozen=True, kw_only=True)
class AutomaticCut(Target):
    """A call that runs between graphs because it holds a hazard.

    The cut of a Python function has that `function`, and its key adds the one module whose calls
    count, if it is a method. The key of any other cut is a torch function and its calling line.
    """

    reason: Reason = field(compare=False)
    has_fixed_results: bool = field(compare=False)
    """Whether the shapes of its arguments decide those of its results."""


def is_python_code(target: Target) -> bool:
    """Whether it is a Python function, which may keep, return or change anything."""
    return can_patch(target.function)


def needs_observing(target: Target, journals: bool) -> bool:
    """Whether the padding check takes its results from a real call, and not from fake tensors.

    That is a guess, which only a call that `journals` its results can recover from.
    """
    if isinstance(target, AutomaticCut):
        return is_python_code(target) or not target.has_fixed_results
    return journals and is_python_code(target) and target not in registry.fakes


class SplitPoints:
    """The split points that one set of options selects, and a model's automatic cuts."""

    def __init__(
        self, options: Options, cuts: Mapping[Hashable, AutomaticCut], uncut: Collection[Site]
    ) -> None:
        """The `cuts` are not made at the `uncut` sites."""
        self._uncut = {*uncut}
        self.targets, self._cuts = registry.split_points(options), dict(cuts)
        self._aten_ops = {t.name: t for t in self.targets.values() if t.is_aten_op}
        self.has_aten_ops = bool(self._aten_ops)
        self._cut_calls = {x.key[0] for x in cuts.values() if x.function is None}  # type: ignore[index]

    def undetectable_split_point(self) -> Reason | None:
        """Return a hazard if a split point's calls cannot be intercepted.

        If the model called such a split point, it would be captured along with the rest.
        """
        for target in self.targets.values():
            module = getattr(target.function, "__module__", None) or "torch"
            if not can_patch(target.function) and module.partition(".")[0] != "torch":
                return Reason(
                    f"the split point {target.name} is no Python function and no op, so its calls "
                    "cannot be seen without a compiler.",
                    "call it from a Python function, and split at that.",
                )
        return None

    def patch_functions(self, patches: Patches, on_call: OnCall) -> None:
        """Send the calls of Python functions to `on_call`, since no mode sees them."""

        def handle(function: Any, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            receiver = type(args[0]) if args else None
            target = next((x for x in named[function] if x.covers(receiver)), None)
            target = target or self._cut_for((function, None))
            if target is None and args:
                target = self._cut_for((function, IdentityKey(args[0])))
            return on_call(target, proceed, args, kwargs) if target else proceed(*args, **kwargs)

        named: defaultdict[Any, list[Target]] = defaultdict(list)
        for target in self.targets.values():
            for function in filter(can_patch, target.functions):
                named[function].append(target)
        for function in {*named, *(cut.function for cut in self._cuts.values())} - {None}:
            patches.add(function, functools.partial(handle, function))

    def cut_at(self, function: Any) -> AutomaticCut | None:
        """Return the automatic cut for the call of a torch function that the model is making."""
        if function not in self._cut_calls or is_in_compiled_code():
            return None
        return self._cut_for((function, line_in_model()))

    def _cut_for(self, key: Hashable) -> AutomaticCut | None:
        cut = self._cuts.get(key)
        return None if cut and self._uncut and (cut.name, line_in_model()) in self._uncut else cut

    def called_by(self, function: Any) -> Target | None:
        """Return the split point for a function or op that a mode has intercepted, if any."""
        targets = self.targets
        if isinstance(function, _torch.OpOverload | _torch.OpOverloadPacket):
            if (op := sole_overload(function)) is None:
                return targets.get(_torch.packet_name(function))  # type: ignore[arg-type]
            schema = _torch.schema_of(op)
            return targets.get(schema.name) or targets.get((schema.name, schema.overload_name))
        target = targets.get(id(function))
        if target is None and self.has_aten_ops:
            # Below this level, a composite op such as `softmax` is already taken apart.
            is_functional = getattr(function, "__module__", None) == "torch.nn.functional"
            name = f"aten::{function.__name__}" if is_functional else aten_name(function)
            return self._aten_ops.get(name or "")
        return None if target is None or can_patch(function) else target

    def run_by(self, op: Any) -> Target | None:
        """Return the split point for an op in a dispatch mode. Only aten split points need this."""
        return self.called_by(op) if self.has_aten_ops else None
