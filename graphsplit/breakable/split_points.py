"""Recognise the calls of split points in code that is really running."""

import functools
from collections.abc import Callable
from typing import Any

from graphsplit import _torch
from graphsplit.analysis.patching import Patches, can_patch
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.utils.targets import Target, aten_name, sole_overload

OnCall = Callable[[Target, Callable[..., Any], Any, Any], Any]
"""A handler that takes the split point, the function to call, its args and its kwargs."""


class SplitPoints:
    """The split points that one set of options selects."""

    def __init__(self, options: Options) -> None:
        self.targets = registry.split_points(options)
        self._aten_ops = {t.name: t for t in self.targets.values() if t.is_aten_op}
        self.has_aten_ops = bool(self._aten_ops)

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
        """Send the calls of plain Python split points to `on_call`, since no mode sees them."""

        def handle(target: Target, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            return on_call(target, proceed, args, kwargs)

        for target in self.targets.values():
            if can_patch(target.function):
                patches.add(target.function, functools.partial(handle, target))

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
