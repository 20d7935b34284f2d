"""Count how often the bodies of split ops run."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from graphsplit import _torch
from graphsplit.analysis.patching import Patches, can_patch
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.op_bodies import unchecked_bodies
from graphsplit.utils.targets import custom_op


class BodyCounts:
    """The number of runs of each split op's body.

    A fused op counts as the op that it replaces, and what a body calls does not count.
    """

    def __init__(self, patches: Patches, options: Options, device: torch.device) -> None:
        self._counts: Counter[str] = Counter()
        self._is_in_body = False
        self._uncapturable: set[str] = set()
        bodies: dict[str, Any] = {}
        for target in registry.split_points(options).values():
            with suppress(GraphsplitError):  # It is no custom op.
                body = _torch.python_kernel(custom_op(target.name), device)
                if can_patch(body) and can_patch(body := unchecked_bodies.get(body, body)):
                    bodies[target.name] = body
                    if not registry.is_capturable(target):
                        self._uncapturable.add(target.name)
        for name, body in bodies.items():
            unfused = min(registry.included_in(name), key=registry.epilogues.__contains__)
            if unfused in bodies:
                patches.add(body, functools.partial(self._count, unfused))

    def take(self, graphs: str) -> Counter[str]:
        """Return and reset the counts of the bodies that such `graphs` run on every call."""
        counts, self._counts = self._counts, Counter()
        if graphs == "full":
            return Counter({name: counts[name] for name in self._uncapturable})
        return counts

    def _count(self, name: str, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # One function may be both the body and the fake function.
        is_fake = any(isinstance(x, _torch.FakeTensor) for x in tensors_in((args, kwargs)))
        self._counts[name] += not (self._is_in_body or is_fake)
        was_in_body, self._is_in_body = self._is_in_body, True
        try:
            return body(*args, **kwargs)
        finally:
            self._is_in_body = was_in_body
