"""The model as its wrapper runs it: the user's own, except that its transformer is ours.

A proxy shares all attributes with its module, and differs only in the children on the path to the
transformer, which are proxies too. So heads, losses, pooling and `generate` run unchanged.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessor, StoppingCriteriaList
from transformers.generation import GenerationMode

from graphsplit.transformers import internals, token_loop
from graphsplit.transformers.dispatch import step_lock
from graphsplit.transformers.static_buffers import binding_caches

Path = tuple[str, ...]
"""The names that lead from a module to one inside it."""


def proxy_of(module: Any, forwards: Mapping[Path, Callable[..., Any]]) -> Any:
    """Return a proxy of `module`, in which the module at each path has another `forward`."""
    below: dict[str, Any] = {}
    for name in dict.fromkeys(path[0] for path in forwards if path):
        rest = {path[1:]: forward for path, forward in forwards.items() if path[0] == name}
        below[name] = proxy_of(getattr(module, name), rest)
    proxy: Any = object.__new__(_proxy_class(module.__class__, tuple(below)))
    object.__setattr__(proxy, "__dict__", vars(module))
    object.__setattr__(proxy, "graphsplit_below", below or forwards[()])
    return proxy


@functools.cache
def _proxy_class(original: Any, children: tuple[str, ...]) -> type:
    @functools.wraps(original.forward, updated=())  # Callers read its signature.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.graphsplit_below(*args, **kwargs)

    def child(name: str) -> property:
        return property(lambda self: self.graphsplit_below[name])

    members: dict[str, Any] = {
        "__slots__": ("graphsplit_below",),
        "__module__": original.__module__,
        **{name: child(name) for name in children},
    }
    if not children:
        members["forward"] = forward
    elif issubclass(original, nn.Sequential | nn.ModuleDict | nn.ModuleList):
        # A container goes through its table of children, and not through attributes.
        table = internals.CHILDREN
        members[table] = property(lambda self: vars(self)[table] | self.graphsplit_below)
    if not issubclass(original, GenerationMixin):
        return type(original)(original.__name__, (original,), members)
    return type(original)(original.__name__, (original, ProxyGenerationMixin), members)


@dataclass
class _GenerateState:
    """The state of one call of `generate`."""

    draws_last: bool = False
    """Whether each step ends with its processors, a random draw, then its stopping criteria."""
    holds_lock: bool = False

    def release_lock(self) -> None:
        if self.holds_lock:
            self.holds_lock = False
            step_lock.release()


_state: ContextVar[_GenerateState] = ContextVar("generate_state")


class _LockBeforeSampling(LogitsProcessor):  # type: ignore[misc]
    """Takes the step lock, since torch refuses a random draw while any thread captures a graph."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not (state := _state.get()).holds_lock:
            state.holds_lock = step_lock.acquire()
        return scores


class _UnlockAfterSampling(StoppingCriteriaList):  # type: ignore[misc]
    """Releases the lock that `_LockBeforeSampling` took."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        _state.get().release_lock()
        return super().__call__(*args, **kwargs)


class ProxyGenerationMixin(GenerationMixin):  # type: ignore[misc]
    """What a proxy adds to `generate`, mostly by overriding transformers' private methods.

    It comes just before `GenerationMixin`, so a model's own `generate` sees finished caches.
    """

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        token = _state.set(state := _GenerateState())
        try:
            with binding_caches():
                return super().generate(*args, **kwargs)
        finally:
            state.release_lock()
            _state.reset(token)

    def _prepare_cache_for_generation(
        self, settings: Any, model_kwargs: Any, mode: GenerationMode, *args: Any, **kwargs: Any
    ) -> Any:
        if state := _state.get(None):
            state.draws_last = mode in (GenerationMode.SAMPLE, GenerationMode.BEAM_SAMPLE)
        # A static cache that nobody gets to see is only a request for speed.
        if settings.cache_implementation == "static" and not settings.return_dict_in_generate:
            settings = copy.copy(settings)
            settings.cache_implementation = None
        return super()._prepare_cache_for_generation(settings, model_kwargs, mode, *args, **kwargs)

    def _valid_auto_compile_criteria(self, model_kwargs: Any, settings: Any) -> bool:
        """Otherwise `generate` would put a compilation of its own around the call."""
        return False

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        given = input_ids, logits_processor, stopping_criteria, generation_config
        if synced_gpus or not token_loop.suits(generation_config, model_kwargs):
            return super()._sample(*given, synced_gpus, streamer, **model_kwargs)
        unlock = _state.get(_GenerateState()).release_lock
        return token_loop.generate_tokens(self, *given, streamer, model_kwargs, unlock)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(*args, **kwargs)
        if (state := _state.get(None)) and state.draws_last:
            return type(processors)([*processors, _LockBeforeSampling()])
        return processors

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        return _UnlockAfterSampling(criteria) if _state.get(None) else criteria

    def _optimize_model_for_decode(self) -> Any:
        """Do nothing. Older releases would switch the user's experts while other threads run."""
        return nullcontext()
