"""Give a body the lists, dicts and objects that captured code has made for it.

A replay runs no captured Python, so they are copies, and a change to one would be lost.
"""

from collections.abc import Callable, Container
from typing import Any

from torch import nn

from graphsplit.guards.flatten import objects_in
from graphsplit.guards.guard_set import GuardSet, is_indirect
from graphsplit.guards.outside_state import is_code
from graphsplit.guards.rebuild import builder
from graphsplit.utils.nesting import is_container, map_leaves, outline

_PARTS = "graphsplit_parts"
"""The keyword argument in which a rebuilt call gets the parts of its objects."""


class PassedObjects:
    """The objects among one call's arguments that are in no guarded state."""

    def __init__(self, args: Any, kwargs: Any, guarded: Container[int]) -> None:
        self._args, self._kwargs = args, kwargs
        self._objects = [x for x in objects_in((args, kwargs)) if not _is_lasting(x, guarded)]
        self._found = GuardSet(
            {"": self._objects}, defers=lambda x: _is_lasting(x, guarded) or is_indirect(x)
        )
        self._lasting = [x.value for x in self._found.deferred if _is_lasting(x.value, guarded)]
        self.tensors = self._found.tensors
        """The tensors inside them."""

    def have_changed(self) -> bool:
        return bool(self._objects) and self._found.first_change() is not None

    def rebuilding(
        self, function: Callable[..., Any], on_change: Callable[[], None]
    ) -> tuple[Callable[..., Any], Any, Any]:
        """Return a function, args and kwargs that make the call on new copies of the objects.

        Their tensors become arguments, so the body can keep them as it can any other. Raise
        ValueError if an object cannot be copied.
        """
        if not self._objects:
            return function, self._args, self._kwargs
        parts = [*self.tensors, *self._lasting]
        build = builder(self._objects, {id(part): index for index, part in enumerate(parts)})
        places = {id(each): _Place(index) for index, each in enumerate(self._objects)}
        args, kwargs = map_leaves(lambda x: places.get(id(x), x), (self._args, self._kwargs))
        tensor_count = len(self.tensors)

        def call(*args: Any, **kwargs: Any) -> Any:
            objects = build(parts := kwargs.pop(_PARTS))
            args, kwargs = map_leaves(
                lambda x: objects[x.index] if type(x) is _Place else x, (args, kwargs)
            )
            before = GuardSet({"": objects}, opaque={*map(id, parts[tensor_count:])})
            result = function(*args, **kwargs)
            if before.first_change() is not None:
                on_change()
            return result

        return call, args, kwargs | {_PARTS: parts}


class _Place:
    """Stands for an object among a call's arguments. Unlike a `Slot`, a tape leaves it as it is."""

    def __init__(self, index: int) -> None:
        self.index = index


def checking_containers(
    function: Callable[..., Any], args: Any, kwargs: Any, on_change: Callable[[], None]
) -> Callable[..., Any]:
    """Wrap `function` to check that it does not change a list or dict argument."""
    if not any(map(is_container, (*args, *kwargs.values()))):
        return function

    def checked(*args: Any, **kwargs: Any) -> Any:
        before = outline((args, kwargs))
        result = function(*args, **kwargs)
        if outline((args, kwargs)) != before:
            on_change()
        return result

    return checked


def _is_lasting(value: Any, guarded: Container[int]) -> bool:
    is_closure = getattr(value, "__closure__", None) if is_code(value) else None
    return (
        id(value) in guarded or isinstance(value, nn.Module) or (is_code(value) and not is_closure)
    )
