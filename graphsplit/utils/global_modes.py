"""The global state that an op runs under: grad, inference, autocast, attention backends."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphsplit import _torch

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Modes:
    """How the global state differs from the caller's. None and () mean no difference."""

    grad: bool | None = None
    inference: bool | None = None
    autocasts: tuple[tuple[Any, ...], ...] = ()
    attention: tuple[tuple[str, ...], bool] | None = None

    @classmethod
    def current(cls) -> "Modes":
        """Return all of the present state, and not only a difference."""
        autocasts = tuple(
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _AUTOCAST_DEVICES
        )
        attention = tuple(_torch.enabled_attention_backends()), True
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts, attention)

    def since(self, earlier: "Modes") -> "Modes":
        """Return the difference between two results of `current`."""
        changed = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != getattr(earlier, field.name)
        }
        changed["autocasts"] = tuple(a for a in self.autocasts if a not in earlier.autocasts)
        return Modes(**changed)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            grad = torch.is_grad_enabled() if self.grad is None else self.grad
            if self.inference is not None:
                stack.enter_context(torch.inference_mode(self.inference))
            if grad != torch.is_grad_enabled():
                stack.enter_context(torch.set_grad_enabled(grad))
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            if self.attention is not None:
                names, set_priority = self.attention
                backends = [getattr(SDPBackend, name) for name in names]
                stack.enter_context(sdpa_kernel(backends, set_priority))
            yield

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls `function` under these modes."""
        if self == _UNCHANGED:
            return function

        # No functools.wraps: torch's compile cache would take this for the wrapped function.
        def under_modes(*args: Any, **kwargs: Any) -> Any:
            with self.entered():
                return function(*args, **kwargs)

        return under_modes


_UNCHANGED = Modes()


def settings_key() -> Hashable:
    """Return the global settings that decide which kernels a call launches. Every call asks."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), settings_beyond_autograd()


def settings_beyond_autograd() -> Hashable:
    """Return the part of `settings_key` for autocast, attention backends and precision."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        _torch.attention_choices(),
        _torch.precision_choices(),
    )


def users_modes() -> list[Any]:
    """Return the function and dispatch modes that are active, other than graphsplit's own."""
    return [mode for mode in _torch.active_modes() if not hasattr(mode, "interceptor")]
