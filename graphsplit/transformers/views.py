"""The model as its wrapper runs it: the user's own, except that its decoder stack is ours.

A view shares all attributes with its module, and only leads to the next view on the way down. So
heads, losses, image encoders and `generate` run as they always do.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn
from transformers import GenerationMixin

from graphsplit.transformers.leases import lending


class _Generating(GenerationMixin):  # type: ignore[misc]
    """It comes just before `GenerationMixin`, so a model's own `generate` sees finished caches."""

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with lending():
            return super().generate(*args, **kwargs)

    def _prepare_cache_for_generation(self, settings: Any, *args: Any, **kwargs: Any) -> Any:
        """A static cache that nobody gets to see is only a request for speed."""
        if settings.cache_implementation == "static" and not settings.return_dict_in_generate:
            settings = copy.copy(settings)
            settings.cache_implementation = None
        return super()._prepare_cache_for_generation(settings, *args, **kwargs)

    def _optimize_model_for_decode(self) -> Any:
        """Before 5.27, this would switch the experts of the user's model while other threads run."""
        return nullcontext()


def view_of(module: nn.Module, path: Sequence[str], stack: Callable[..., Any]) -> Any:
    """`path` has the names that lead from `module` to its decoder stack."""
    view: Any = object.__new__(_view_class(type(module), path[0] if path else None))
    below = view_of(getattr(module, path[0]), path[1:], stack) if path else stack
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "graphsplit_below", below)
    return view


@functools.cache
def _view_class(original: Any, child: str | None) -> type:
    members: dict[str, Any] = {"__slots__": ("graphsplit_below",), "__module__": original.__module__}
    if child is not None:
        members[child] = property(lambda self: self.graphsplit_below)
    else:

        @functools.wraps(original.forward, updated=())
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.graphsplit_below(*args, **kwargs)

        members["forward"] = forward
    if not issubclass(original, GenerationMixin):
        return type(original)(original.__name__, (original,), members)
    # Or else `generate` would put a compilation of its own around the call.
    members["get_compiled_call"] = lambda self, *args, **kwargs: self.__call__
    return type(original)(original.__name__, (original, _Generating), members)
