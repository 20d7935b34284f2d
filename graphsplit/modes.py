"""The global state that a traced op runs under: grad, inference, autocast, attention backends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Modes:
    """How the state differs from the caller's. None and () leave it alone."""

    grad: bool | None = None
    inference: bool | None = None
    autocasts: tuple[tuple[Any, ...], ...] = ()
    attention: tuple[tuple[str, ...], bool] | None = None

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
        if self == Modes():
            return function

        # No functools.wraps: torch's compile cache would take this for the wrapped function.
        def under_modes(*args: Any, **kwargs: Any) -> Any:
            with self.entered():
                return function(*args, **kwargs)

        return under_modes
