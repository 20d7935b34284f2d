"""The model as its wrapper runs it: the user's own, except that its decoder stack is ours.

A view shares all attributes with its module, and only leads to the next view on the way down. So
heads, losses, image encoders and `generate` run as they always do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from transformers import GenerationMixin

from graphsplit.transformers.generation import Generating


def view_of(module: Any, path: Sequence[str], stack: Callable[..., Any]) -> Any:
    """`path` has the names that lead from `module` to its decoder stack."""
    view: Any = object.__new__(_view_class(module.__class__, path[0] if path else None))
    below = view_of(getattr(module, path[0]), path[1:], stack) if path else stack
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "graphsplit_below", below)
    return view


@functools.cache
def _view_class(original: Any, child: str | None) -> type:
    @functools.wraps(original.forward, updated=())  # Callers read its signature.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.graphsplit_below(*args, **kwargs)

    members: dict[str, Any] = {
        "__slots__": ("graphsplit_below",),
        "__module__": original.__module__,
    }
    if child is None:
        members["forward"] = forward
    else:
        members[child] = property(lambda self: self.graphsplit_below)
    if not issubclass(original, GenerationMixin):
        return type(original)(original.__name__, (original,), members)
    # Or else `generate` would put a compilation of its own around the call.
    members["get_compiled_call"] = lambda self, *args, **kwargs: self.__call__
    return type(original)(original.__name__, (original, Generating), members)
