"""Intercept Dynamo's tracing of a function, to emit one node in place of inlining it."""

import enum
import functools
import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch import fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._device import DeviceContext

from graphsplit._torch.dynamo import backend_and_options

# These are constants, or containers whose items a trace can read with no attribute in between.
_NOT_OBJECTS = (enum.Enum, tuple, list, dict, set, frozenset, deque, int, float, str)


def dynamo_would_inline(function: Any) -> bool:
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import TorchInGraphFunctionVariable

    return trace_rules.lookup(function) is not TorchInGraphFunctionVariable


def _is_inlined(function: Any) -> bool:
    """Whether Dynamo traces each call of the function by going straight into its code."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import UserFunctionVariable

    if type(function) is not FunctionType or any("dynamo" in name for name in vars(function)):
        return False
    return trace_rules.lookup(function) is UserFunctionVariable


class ObjectInput:
    """The fake value of a graph input that is a Python object, which only split points take."""


class TracedCall:
    """A call that Dynamo has reached. Its arguments are proxies, constants and objects."""

    def __init__(
        self, translator: Any, args: Sequence[Any], kwargs: dict[str, Any], *, can_inline: bool
    ) -> None:
        self._translator, self.can_inline = translator, can_inline
        self.code: CodeType = translator.output.root_tx.f_code
        """The code of the frame that is being compiled."""
        self.modules: list[torch.nn.Module] = []
        """The arguments that Dynamo guards by identity. `arguments` fills this in."""
        self.objects: list[Any] = []
        """The arguments that Dynamo guards by type alone. `input_for` passes one to a node."""
        self._sources: dict[int, Any] = {}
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

    @property
    def receiver(self) -> type | None:
        """The class of the first argument."""
        with suppress(IndexError, NotImplementedError):
            return self._variables[0][0].python_type()
        return None

    def per_trace(self, make: Callable[[Any], Any]) -> Any:
        """Return the one result of `make(output)` for this trace, given Dynamo's output graph."""
        output = self._translator.output
        if "graphsplit_leaves" not in vars(output):
            output.graphsplit_leaves = make(output)
        return output.graphsplit_leaves

    def input_for(self, value: Any) -> fx.Proxy:
        """Return the graph input through which each call passes its own one of the `objects`."""
        from torch._dynamo.variables.builder import GraphArg

        output, source = self._translator.output, self._sources[id(value)]
        inputs = vars(output).setdefault("graphsplit_objects", {})
        if source not in inputs:
            name, fake = re.sub(r"\W+", "_", source.name), ObjectInput()
            proxy = output.root_tracer.create_graph_input(name, object, fake, source=source)
            # The example is a number, so that the graph does not keep the object alive.
            proxy.node.meta["grapharg"] = GraphArg(source, 0, False, None, is_tensor=False)
            inputs[source] = proxy
        return inputs[source]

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
        from torch._dynamo.variables import UserDefinedObjectVariable
        from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable

        variable = variable.realize()
        if isinstance(variable, UserDefinedObjectVariable) and not issubclass(
            variable.python_type(), _NOT_OBJECTS
        ):
            return self._lower_object(variable)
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

    def _lower_object(self, variable: Any) -> Any:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.variables.base import AttributeMutationNew

        value, source, output = variable.value, variable.source, self._translator.output
        if source is None or isinstance(variable.mutation_type, AttributeMutationNew):
            raise ValueError(f"it takes a {type(value).__name__} that the model has just made")
        if isinstance(value, torch.nn.Module) and not _only_holds_state(value, source):
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))
            self.modules.append(value)
        elif output.current_tracer is not output.root_tracer:
            raise ValueError("it takes an object, and is called inside a higher-order op")
        else:
            install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
            self.objects.append(value)
            self._sources[id(value)] = source
        return value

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


def _only_holds_state(module: torch.nn.Module, source: Any) -> bool:
    """Whether the module is no part of a model, so that each request may bring its own."""
    has_forward = type(module).forward is not torch.nn.Module.forward
    return not (has_forward or "._modules[" in source.name or [*module.parameters()])


Tracer = Callable[[TracedCall], Any]
"""It returns Dynamo's variable for the result, or None to have a call inlined that `can_inline`."""


def intercept_calls(choose: Callable[[Any, Any, Any], Tracer | None]) -> None:
    """From now on, call `choose(function, backend, options)` for each function that Dynamo meets.

    If it returns a tracer, that traces the function's calls. A backend has no other way to act
    before tracing, and this way sees a function under every name that it is imported as.
    """
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import UserFunctionVariable, UserMethodVariable
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.misc import LambdaVariable

    inline = InstructionTranslatorBase.inline_user_function_return

    def tracer_of(function: Any, translator: Any) -> Tracer | None:
        return choose(function, *backend_and_options(translator.output.compiler_fn))

    def trace_or_inline(
        translator: Any, fn: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> Any:
        is_real = isinstance(fn, UserFunctionVariable | UserMethodVariable)
        if is_real and (trace := tracer_of(fn.fn, translator)):
            result = trace(TracedCall(translator, args, kwargs, can_inline=True))
            if result is not None:
                return result
        return inline(translator, fn, args, kwargs, *more, **named)

    def build(builder: Any, function: Any) -> Any:
        """Catch the functions that Dynamo would not inline, such as those of C or of a library."""
        if trace := tracer_of(function, builder.tx):
            builder.install_guards(GuardBuilder.ID_MATCH)
        if trace and not _is_inlined(function):
            return LambdaVariable(
                lambda *args, **kwargs: trace(
                    TracedCall(builder.tx, args, kwargs, can_inline=False)
                ),
                source=builder.source,
            )
        table = VariableBuilder._type_dispatch()
        del table[type(function)]
        try:
            return builder._wrap(function)
        finally:
            table[type(function)] = build

    InstructionTranslatorBase.inline_user_function_return = trace_or_inline  # type: ignore[method-assign,assignment]

    for trace_numpy in (False, True):
        kinds = (FunctionType, BuiltinFunctionType, functools.partial)
        VariableBuilder._type_dispatch_impl(trace_numpy).update(dict.fromkeys(kinds, build))
