"""Let Dynamo make a module's integers and buffer sizes symbolic, once they are seen to change.

Dynamo takes both to be constant, so `self.position += 1` recompiles until the limit. Its own
switches would also make symbols of the sizes in which two models differ, and of their weights'.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_value_of: ContextVar[Callable[[Any], Any] | None] = ContextVar("value_of", default=None)
# For each module, the values that traces have read at each source below it.
_seen = WeakIdKeyDictionary()


@contextmanager
def following_module_state(value_of: Callable[[Any], Any]) -> Iterator[None]:
    """Apply that to this thread's trace. `value_of` evaluates one of Dynamo's sources."""
    _install_hooks()
    token = _value_of.set(value_of)
    try:
        yield
    finally:
        _value_of.reset(token)


def _has_changed(source: Any, value: Hashable) -> bool:
    """Note the value, and return whether the same module had another in an earlier trace."""
    if (value_of := _value_of.get()) is None:
        return False
    holder = source
    with suppress(Exception):  # Some sources can only be evaluated among the finished guards.
        while (holder := getattr(holder, "base", None)) is not None:
            if issubclass(type(module := value_of(holder)), torch.nn.Module):
                values = _seen.setdefault(module, {}).setdefault(source.name, set())
                values.add(value)
                return len(values) > 1
    return False


@functools.cache
def _install_hooks() -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import builder

    is_constant = builder.is_int_specialization_case
    has_static_shape = builder.tensor_always_has_static_shape
    record_shape = builder.record_automatic_dynamic

    def is_constant_so_far(value: Any, source: Any) -> bool:
        return is_constant(value, source) and not _has_changed(source, value)

    def has_static_shape_so_far(tensor: Any, is_tensor: bool, tensor_source: Any) -> Any:
        answer = has_static_shape(tensor, is_tensor, tensor_source)
        if not (answer[0] and is_tensor and type(tensor) is torch.Tensor and _value_of.get()):
            return answer
        # Dynamo needs the earlier shapes to tell which dims have changed.
        record_shape(InstructionTranslator.current_tx(), tensor_source.name, tensor)
        return (False, None) if _has_changed(tensor_source, tensor.shape) else answer

    builder.is_int_specialization_case = is_constant_so_far
    builder.tensor_always_has_static_shape = has_static_shape_so_far
