"""`wrap`: one unchanged model, run eagerly, compiled, or as graphs without a compiler."""

import copy
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from graphsplit import _torch
from graphsplit.analysis import hazards
from graphsplit.breakable.cuts import LearnedCuts
from graphsplit.breakable.model import BreakableModel
from graphsplit.compiled import leaf_calls
from graphsplit.debug.dump import Dump
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError, suggest
from graphsplit.events import EventStream
from graphsplit.frontend.adapter import Adapter, AdapterHost
from graphsplit.frontend.compile import CompiledModel
from graphsplit.frontend.monitor import CallMonitor
from graphsplit.guards.guard_set import state_of
from graphsplit.padding.arguments import TokenArguments
from graphsplit.padding.plan import Counts
from graphsplit.runtime.cache import RecordingCache
from graphsplit.runtime.interrupts import surviving_interrupts

_MODES = ("eager", "compiled", "breakable")
_Model = TypeVar("_Model", bound=Callable[..., Any])


def wrap(model: _Model, mode: str = "compiled", **options: Any) -> _Model:
    """Return a wrapper that calls `model` in `mode`: "eager", "compiled" or "breakable".

    The model is not changed. The wrapper of a module is of the module's class and shares all its
    attributes, so its `state_dict` is the model's own, and methods such as `generate` call the
    wrapper.
    """
    if not callable(model) or isinstance(model, type):
        raise GraphsplitError(f"wrap needs a module or function, not {model!r}.")
    if isinstance(model, getattr(torch.jit, "ScriptModule", ())):  # TorchScript is leaving torch.
        raise GraphsplitError("wrap cannot take a TorchScript module. Give it the original one.")
    if mode not in _MODES:
        choices = " or ".join(map(repr, _MODES))
        raise GraphsplitError(f"mode must be {choices}, not {mode!r}.{suggest(mode, _MODES)}")
    original = (
        wrapped.model if (wrapped := wrapped_model_of(model)) else _torch.uncompiled(model)[0]
    )
    wrapped = WrappedModel(original, mode, options)
    like = _module_like if isinstance(original, nn.Module) else _function_like
    wrapper = like(original, wrapped)
    wrapped.wrapper_id = id(wrapper)
    return wrapper


def drop_recordings(model: object = None) -> None:
    """Forget what `model`, a result of `wrap`, has recorded; or, with no model, every recording.

    The next calls run the model's Python again, and record anew.
    """
    if model is None:
        RecordingCache.drop_all()
    elif wrapped := wrapped_model_of(model):
        wrapped.drop_recordings()
    else:
        raise GraphsplitError(
            f"drop_recordings needs a result of `graphsplit.wrap`, not a {type(model).__name__}. "
            "With no argument, it drops those of every model."
        )


class WrappedModel:
    """The model, mode and options behind one result of `wrap`, which calls this."""

    def __init__(self, model: Callable[..., Any], mode: str, given_options: dict[str, Any]) -> None:
        self.model, self.mode, self.given_options = model, mode, given_options
        self.options = Options.parse(given_options)
        self.wrapper_id = 0
        self.patch: Callable[..., Any] | None = None
        """What has been assigned to the wrapper's `forward`. It runs around the graphs."""
        self._forward_only: WrappedModel | None = None
        is_dumped = self.options.dump_dir and mode != "eager"
        events = EventStream(
            Dump(model, mode, self.options, state_of(model)) if is_dumped else None
        )
        self.monitor = CallMonitor(self.options, events)
        arguments = TokenArguments(model, self.options)
        self._run = model
        self.learned_cuts = LearnedCuts()
        if mode == "breakable":
            self._run = BreakableModel(model, self.options, events, self.learned_cuts)
        elif mode == "compiled":
            tokens = arguments if self.options.capture_sizes else None
            self._run = CompiledModel(model, given_options, tokens)
        self.adapter: Adapter | None = None
        if mode != "eager":
            self.adapter = _adapter_for(
                model, AdapterHost(mode, given_options, self.options, self.monitor)
            )

    def __call__(self, args: Any, kwargs: Any) -> Any:
        if self.mode == "eager" or _is_inside_another_model():
            return self.model(*args, **kwargs)
        return surviving_interrupts(self._call, args, kwargs)

    def forward(self, args: Any, kwargs: Any) -> Any:
        """Call the module's `forward`, without the hooks and the `__call__` around it."""
        module: Any = self.model
        if not _torch.has_forward_hooks(module) and type(module).__call__ is nn.Module.__call__:
            return self(args, kwargs)
        if not _is_inside_another_model() and self.is_adapted(args, kwargs):
            return self.adapter.model.forward(*args, **kwargs)  # type: ignore[union-attr]
        if self._forward_only is None:

            @functools.wraps(module.forward, updated=())
            def forward(*args: Any, **kwargs: Any) -> Any:
                return module.forward(*args, **kwargs)

            self._forward_only = WrappedModel(forward, self.mode, self.given_options)
        return self._forward_only(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        if self.is_adapted(args, kwargs):
            return self.adapter.model(*args, **kwargs)  # type: ignore[union-attr]
        return self.monitor.call(self._run, args, kwargs)

    def is_adapted(self, args: Any, kwargs: Any) -> bool:
        return self.adapter is not None and self.adapter.takes(args, kwargs)

    @property
    def warm_up_sizes(self) -> Sequence[Counts]:
        return self.adapter.warm_up_sizes if self.adapter else self.options.buckets

    def drop_recordings(self) -> None:
        for cache in self.monitor.caches:
            cache.drop()
        for other in (self.adapter, self._forward_only):
            if other is not None:
                other.drop_recordings()


def _is_inside_another_model() -> bool:
    """Whether this call is part of another model's graphs."""
    return torch.compiler.is_dynamo_compiling() or hazards.current_scope() is not None


def _adapter_for(model: object, host: AdapterHost) -> Adapter | None:
    """Return an adapter if the model is, or holds, a transformers model. Only then import it."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    modules = model.modules() if base and isinstance(model, nn.Module) else ()
    if not any(isinstance(module, base) for module in modules):
        return None
    return importlib.import_module("graphsplit.transformers").adapt(model, host)


def wrapped_model_of(model: object) -> WrappedModel | None:
    """Return the `WrappedModel` behind a result of `wrap`, or None for anything else."""
    wrapped = getattr(model, "graphsplit_wrapped", None)
    # `functools.wraps` copies the attribute to a decorator around the wrapper.
    return (
        wrapped if isinstance(wrapped, WrappedModel) and wrapped.wrapper_id == id(model) else None
    )


def _function_like(model: Any, wrapped: WrappedModel) -> Any:
    @functools.wraps(model, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapped(args, kwargs)

    vars(wrapper)["graphsplit_wrapped"] = wrapped
    return wrapper


def _module_like(model: Any, wrapped: WrappedModel) -> Any:
    """Return a module that shares the model's `__dict__`, but whose calls go to `wrapped`."""
    wrapper: Any = object.__new__(_wrapper_class(model.__class__))
    object.__setattr__(wrapper, "__dict__", vars(model))
    object.__setattr__(wrapper, "graphsplit_wrapped", wrapped)
    return wrapper


@functools.cache
def _wrapper_class(original: Any) -> type:
    """Return a subclass of the module class `original` that sends its calls to the wrapper."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.graphsplit_wrapped.patch is not None:
            return original.__call__(self, *args, **kwargs)
        return self.graphsplit_wrapped(args, kwargs)

    @functools.wraps(original.forward, updated=())  # Callers read its signature.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.graphsplit_wrapped.forward(args, kwargs)

    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter, patch = self.graphsplit_wrapped.adapter, self.graphsplit_wrapped.patch
        if adapter is not None and patch is None and adapter.takes_generate(kwargs):
            return adapter.model.generate(*args, **kwargs)
        return original.generate(self, *args, **kwargs)

    def get_forward(self: Any) -> Any:
        return self.graphsplit_wrapped.patch or types.MethodType(forward, self)

    def set_forward(self: Any, value: Any = None) -> None:
        self.graphsplit_wrapped.patch = None if value == types.MethodType(forward, self) else value

    def shallow_copy(self: Any) -> Any:
        wrapped = self.graphsplit_wrapped
        return wrap(copy.copy(wrapped.model), wrapped.mode, **wrapped.given_options)

    def reduce(self: Any, protocol: int) -> Any:
        wrapped = self.graphsplit_wrapped
        return functools.partial(wrap, **wrapped.given_options), (wrapped.model, wrapped.mode)

    members = {
        "__slots__": ("graphsplit_wrapped",),
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        # For code that makes another module of its own class, as slicing a Sequential does.
        "__new__": lambda _, *args, **kwargs: original(*args, **kwargs),
        "__call__": call,
        "__reduce_ex__": reduce,
        "__copy__": shallow_copy,
        "forward": property(get_forward, set_forward, set_forward),
    }
    if inspect.isfunction(inspect.getattr_static(original, "generate", None)):
        members["generate"] = functools.wraps(original.generate)(generate)
    if hasattr(original, "get_compiled_call"):
        # Or else transformers' `generate` would put a compilation of its own around the call.
        members["get_compiled_call"] = lambda self, *args, **kwargs: self.__call__
    return type(original)(original.__name__, (original,), members)


def warm_up_sizes(wrapper: object) -> Sequence[Counts]:
    """Return the arguments for each step of a warm-up of this result of `wrap`."""
    wrapped = wrapped_model_of(wrapper)
    return wrapped.warm_up_sizes if wrapped else ()


def options_of(model: object) -> tuple[str, Options] | None:
    """Return the mode and options of a result of `wrap`, or of `torch.compile` with graphsplit."""
    if wrapped := wrapped_model_of(model):
        return wrapped.mode, wrapped.options
    _, backend, options = _torch.uncompiled(model)
    return ("compiled", Options.parse(options)) if leaf_calls.is_our_backend(backend) else None
