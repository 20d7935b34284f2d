"""Intercept Dynamo's tracing of a function, to emit one node in place of inlining it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

import torch
from torch import fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._device import DeviceContext

from graphsplit._torch.dynamo import backend_and_options


def dynamo_would_inline(function: Any) -> bool:
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    return trace_rules.lookup(function) is not TorchInGraphFunctionVariable


class TracedCall:
    """A call that Dynamo has reached. Its arguments are proxies, constants and modules."""

    def __init__(self, translator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._translator = translator
        self.fake_mode: FakeTensorMode = translator.fake_mode
        self.stack = TracingContext.extract_stack()
        self._variables = (args, kwargs)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the args and kwargs. Raise ValueError if a graph node could not take them."""
        args, kwargs = self._variables
        # Dynamo applies a mode by tracing it, so the graph's call would run without it.
        for mode in self._translator.symbolic_torch_function_state.mode_stack:
            if not issubclass(kind := mode.python_type(), DeviceContext):
                raise ValueError(f"it runs under a {kind.__name__}")
        return [self._lower(v) for v in args], {k: self._lower(v) for k, v in kwargs.items()}

    def callers(self) -> list[Any]:
        """Return the objects whose `forward` this call is inside."""
        found, translator = [], self._translator.output.current_tx
        while translator is not None:
            owner = translator.symbolic_locals.get("self")
            if translator.f_code.co_name == "forward" and owner is not None:
                found.append(getattr(owner.realize(), "value", None))
            translator = translator.parent
        return found

    def _lower(self, variable: Any) -> Any:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.variables import UnspecializedNNModuleVariable
        from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

        variable = variable.realize()
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source:
            # Dynamo applies attribute writes after the graph has run, too late for this call.
            if self._translator.output.side_effects.has_pending_mutation(variable):
                raise ValueError("the model sets an attribute of its module argument before it")
            install_guard(variable.make_guard(GuardBuilder.ID_MATCH))
            return variable.value
        with suppress(NotImplementedError):
            kind = variable.python_type()
            if isinstance(variable, TensorWithTFOverrideVariable):
                # The graph has a plain tensor in its place.
                raise ValueError(f"it takes a {kind.__name__}, which is a subclass of Tensor")
            if kind is dict:
                # Dynamo guards only the keys that it has seen read.
                variable.install_dict_keys_match_guard()
                if variable.source:
                    self._translator.output.guard_on_key_order.add(variable.source)
                items = variable.items.items()
                return {key.vt.as_python_constant(): self._lower(item) for key, item in items}
            if kind is list or (issubclass(kind, tuple) and kind is not torch.Size):
                parts = [*map(self._lower, variable.unpack_var_sequence(self._translator))]
                return kind(*parts) if hasattr(kind, "_make") else kind(parts)
            value = variable.as_proxy()
            is_constant = variable.is_python_constant() and isinstance(value, Hashable)
            if is_constant or isinstance(value, fx.Proxy | slice):
                return value
        raise ValueError(f"it takes a {variable.python_type_name()} argument")

    def emit(self, target: Any, args: Sequence[Any], result: Any, **meta: Any) -> Any:
        """Add a node whose fake value is `result`, and return Dynamo's variable for it."""
        from torch._dynamo.variables import ConstantVariable, TensorVariable
        from torch._dynamo.variables.builder import handle_traced_output

        proxy = self._translator.output.create_proxy("call_function", target, tuple(args), {})
        proxy.node.meta.update(meta)
        if result is None:
            return ConstantVariable.create(None)
        return handle_traced_output(result, self._translator, proxy, {}, None, TensorVariable)

    def break_graph(self, why: str) -> NoReturn:
        from torch._dynamo.exc import unimplemented

        unimplemented(gb_type="graphsplit split point", context="", explanation=why, hints=[])


Tracer = Callable[[TracedCall], Any]


def intercept_calls(choose: Callable[[Any, Any, Any], Tracer | None]) -> None:
    """From now on, call `choose(function, backend, options)` for each function that Dynamo meets.

    If it returns a tracer, that traces the function's calls. A backend has no other way to act
    before tracing, and this way sees a function under every name that it is imported as.
    """
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.misc import LambdaVariable

    def build(builder: Any, function: Any) -> Any:
        if trace := choose(function, *backend_and_options(builder.tx.output.compiler_fn)):
            builder.install_guards(GuardBuilder.ID_MATCH)
            return LambdaVariable(
                lambda *args, **kwargs: trace(TracedCall(builder.tx, args, kwargs)),
                source=builder.source,
            )
        table = VariableBuilder._type_dispatch()
        del table[type(function)]
        try:
            return builder._wrap(function)
        finally:
            table[type(function)] = build

    for trace_numpy in (False, True):
        kinds = (FunctionType, BuiltinFunctionType, functools.partial)
        VariableBuilder._type_dispatch_impl(trace_numpy).update(dict.fromkeys(kinds, build))
