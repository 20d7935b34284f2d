"""Repeat a wrapper's last replay on new tensors, without checking its guards again.

This is for an adapter that makes calls in a row, and knows that nothing else runs between them. The
wrapper must be a compiled one: a breakable one may have to resume the model after a replay.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from graphsplit.events import CallStarted, Replayed, call_and_collect
from graphsplit.runtime.interrupts import surviving_interrupts
from graphsplit.utils.tensors import layout_of


class Repeater:
    """The replay that served one call, and where that call's arguments and result lie in it."""

    def __init__(self, replayed: Replayed, arguments: Mapping[str, Any], result: Any) -> None:
        """Raise ValueError unless the replay was given these very tensors, and gave this result."""
        self._again, self._inputs = replayed.again, [*replayed.inputs]
        # The model may end with a reshape, which is taken after the replay.
        self._result = [*map(_memory_of, replayed.outputs)].index(_memory_of(result))
        self._shape = result.shape
        given = [*map(id, self._inputs)]
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        self._places = {name: given.index(id(tensor)) for name, tensor in tensors.items()}
        if any(given.count(id(tensor)) > 1 for tensor in tensors.values()):
            raise ValueError("a tensor has two places")
        self._key = _key_of(arguments)

    def __call__(self, arguments: Mapping[str, Any]) -> Tensor | None:
        """Return the call's result, or None if the replay does not serve it and nothing has run."""
        if _key_of(arguments) != self._key:
            return None
        for name, place in self._places.items():
            self._inputs[place] = arguments[name]
        outputs = surviving_interrupts(self._again, self._inputs)
        return outputs[self._result].view(self._shape) if isinstance(outputs, list) else None


def _memory_of(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.is_contiguous()
    return (value.data_ptr(), value.numel(), value.dtype) if is_dense else object()


def _key_of(arguments: Mapping[str, Any]) -> Any:
    return [(name, layout_of(x) if isinstance(x, Tensor) else x) for name, x in arguments.items()]


def call_to_repeat(
    wrapper: Callable[..., Tensor], arguments: Mapping[str, Any]
) -> tuple[Tensor, Repeater | None]:
    """Call `wrapper`. Return its result, and a repeater if one replay was all of the call."""
    events: list[Any] = []
    try:
        result = call_and_collect(events, wrapper, (), arguments)
        try:
            is_one_replay = [*map(type, events)] == [CallStarted, Replayed]
            return result, Repeater(events[1], arguments, result) if is_one_replay else None
        except ValueError:
            return result, None
    finally:
        events.clear()
