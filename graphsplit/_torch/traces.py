"""Export Dynamo's trace of a frame in a portable form, and load it into another process.

Only the trace cache needs this module, and it is not used on an untested release of torch.
"""

import dataclasses
import functools
import inspect
import operator
import os
import pkgutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsplit._torch.dynamo import compile_mode

_BUILTINS, _COMPILED = "__graphsplit_builtins", "__graphsplit_compiled"

_unguarded: ContextVar[list[Any] | None] = ContextVar("unguarded", default=None)


class GuardSpec(NamedTuple):
    """One of Dynamo's guards, without the value that it was made from."""

    source: Any
    """Dynamo's `Source`, which finds the value in a frame and can be pickled."""
    kind: str
    """The name of the check, such as "TYPE_MATCH"."""
    settings: dict[str, Any]


@dataclasses.dataclass
class Trace:
    """All that Dynamo keeps of a compiled frame, except its graph and the values that it saw."""

    bytecode: CodeType
    guards: list[GuardSpec]
    layouts: dict[Any, dict[str, list[int | None]]]
    """The "size" and "stride" of each tensor, by source. None stands for a symbolic one."""
    ordered: set[Any]
    """The sources of the dicts whose order matters."""
    size_checks: list[str]
    imports: dict[str, str]
    """The path of each global that Dynamo added, as "module" or "module:Class"."""
    automatic_dynamic: dict[str, Any]
    """The sizes seen so far, from which Dynamo decides what to make symbolic next time."""
    traced: set[tuple[str, int, str]]
    """The file, first line and name of each code object that was traced."""


def portable_name(name: str) -> str:
    """Return a fixed name for a numbered global, since another process would reuse the number."""
    if name.startswith("__builtins_dict__"):
        return _BUILTINS
    return _COMPILED if name.startswith("__compiled_fn_") else name


def portable_source(value: Any) -> tuple[Any, ...] | None:
    """Return how to pickle `value` if it is a source. torch 2.11's own way fails on some."""
    if not isinstance(value, torch._guards.Source):
        return None
    return type(value), tuple(getattr(value, f.name) for f in dataclasses.fields(value) if f.init)


def _with_globals_renamed(value: Any, rename: Callable[[str], str]) -> Any:
    """Return the same source, starting from the globals that `TraceLoader.add_globals` adds."""
    from torch._dynamo.source import GlobalSource

    if type(value) is GlobalSource and rename(value.global_name) != value.global_name:
        return GlobalSource(rename(value.global_name))
    if (parts := portable_source(value)) is None:
        return value
    kind, fields = parts
    renamed = [_with_globals_renamed(field, rename) for field in fields]
    # Sources share their bases, and copies of those would make the entry larger and slower to load.
    return value if all(map(operator.is_, renamed, fields)) else kind(*renamed)


def _path_to(value: Any) -> str | None:
    if isinstance(value, type):
        with suppress(ValueError, AttributeError, ImportError):
            path = f"{value.__module__}:{value.__qualname__}"
            return path if pkgutil.resolve_name(path) is value else None
    return value.__name__ if inspect.ismodule(value) else None


def _fx_annotation() -> dict[str, Any] | None:
    """Return what an enclosing `torch.fx.traceback.annotate` block adds to each traced node."""
    return dict(torch.fx.traceback.get_current_meta().get("custom") or {}) or None


@contextmanager
def collecting_unguarded(found: list[Any]) -> Iterator[None]:
    """Add to `found` the classes and modules that this thread's trace reads with no guard.

    Inside this block Dynamo also guards the globals of `os`, since `os.getenv` reads one.
    """
    _install_hooks()
    token = _unguarded.set(found)
    try:
        yield
    finally:
        _unguarded.reset(token)


@functools.cache
def _install_hooks() -> None:
    """Wrap three of Dynamo's functions, once. They act only inside `collecting_unguarded`.

    Dynamo has no hook or option for either job, and its result cannot tell us afterwards: it keeps
    no record of a value that has no source, and drops a guard on the standard library's globals as
    soon as it is made. Since the wrappers go by a context variable and are never swapped back,
    Dynamo behaves as usual for other threads and other backends.
    """
    from torch._dynamo import symbolic_convert
    from torch._dynamo.variables import PythonModuleVariable, UserDefinedClassVariable

    def observe(kind: Any) -> None:
        initialize = kind.__init__

        @functools.wraps(initialize)
        def observed(variable: Any, *args: Any, **kwargs: Any) -> None:
            initialize(variable, *args, **kwargs)
            if (found := _unguarded.get()) is not None and variable.source is None:
                found.append(variable.value)

        kind.__init__ = observed

    is_stdlib = symbolic_convert.is_stdlib

    def skips_guards(mod: object) -> bool:
        return is_stdlib(mod) and (mod is not os or _unguarded.get() is None)

    symbolic_convert.is_stdlib = skips_guards
    observe(PythonModuleVariable)
    observe(UserDefinedClassVariable)


def export_trace(
    code: CodeType,
    bytecode: CodeType,
    output: Any,
    guards: list[Any],
    traced: set[tuple[str, int, str]],
) -> Trace | None:
    """Return the trace that rewrote `code` as `bytecode`, given Dynamo's output graph and guards.

    Return None if Dynamo added a global that another process could not import.
    """
    from torch._dynamo.guards import convert_to_concrete_values

    added = {name: output.global_scope[name] for name in output.installed_globals}
    # Drop the globals of a named tuple's `__new__`, which Python generates and nobody edits.
    for name in [name for name, x in added.items() if type(x) is dict and "_tuple_new" in x]:
        if name not in bytecode.co_names:
            guards = [guard for guard in guards if name not in guard.name]
            del added[name]
    paths = {name: _path_to(value) for name, value in added.items()}
    others = sorted(portable_name(name) for name, path in paths.items() if path is None)
    if others != [_BUILTINS, _COMPILED]:
        return None
    aliases = {name: f"__graphsplit_{path}" for name, path in paths.items() if path}

    def rename(name: str) -> str:
        return aliases.get(name) or portable_name(name)

    portable = functools.partial(_with_globals_renamed, rename=rename)
    return Trace(
        bytecode.replace(co_names=tuple(map(rename, bytecode.co_names))),
        [
            GuardSpec(
                portable(guard.originating_source),
                guard.inner_create_fn().__name__,
                {k: v for k, v in getattr(guard.create_fn, "keywords", {}).items() if k != "value"},
            )
            for guard in guards
        ],
        {
            portable(source): {
                name: convert_to_concrete_values(dims) for name, dims in layout.items()
            }
            for source, layout in output.input_source_to_sizes_strides.items()
            if layout.keys() == {"size", "stride"}
        },
        set(map(portable, output.guard_on_key_order)),
        [x for g in guards if g.create_fn_name() == "SHAPE_ENV" for x in g.code_list or ()],
        output.import_sources | {alias: paths[name] for name, alias in aliases.items()},
        dict(_automatic_dynamic(code)),
        traced,
    )


def _automatic_dynamic(code: CodeType) -> Any:
    from torch._dynamo.pgo import CodeId, get_code_state

    return get_code_state()[CodeId.make(code)].automatic_dynamic


def earlier_entries(arguments: dict[str, Any]) -> Any:
    """Return Dynamo's cache entries for a frame, given the arguments of its `_compile`."""
    return arguments.get("cache_entries", arguments["cache_entry"])


class TraceLoader:
    """Evaluates a stored trace's sources in one frame, and makes Dynamo's cache entry from it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of Dynamo's `_compile` for the frame."""
        self._arguments = arguments
        self._code: CodeType = arguments["code"]
        self._locals: dict[str, Any] = arguments["locals"]
        self._globals: dict[str, Any] = arguments["globals"]
        self._values: dict[Any, Any] = {}

    def settings(self) -> list[Any]:
        """Return what affects a trace, besides the compiler's configs and the frame's values."""
        from torch._dynamo.convert_frame import _get_error_on_graph_break
        from torch.overrides import _get_current_function_mode_stack

        return [
            [self._arguments["one_graph"], self._arguments["export"], _get_error_on_graph_break()],
            compile_mode(self._arguments["compiler_fn"]),
            [type(mode) for mode in _get_current_function_mode_stack()],
            torch.utils._device.CURRENT_DEVICE,
            _fx_annotation(),
            [torch.autograd.forward_ad._current_level, torch._C._are_functorch_transforms_active()],
        ]

    def add_globals(self, trace: Trace) -> None:
        """Add the globals that the trace's sources start from, importing only torch's modules."""
        from torch._dynamo.symbolic_convert import _import_module

        scope = self._globals
        scope[_BUILTINS] = self._arguments["builtins"]
        for alias, path in trace.imports.items():
            name, _, member = path.partition(":")
            if name not in sys.modules and name.partition(".")[0] != "torch":
                raise KeyError(name)
            scope[alias] = pkgutil.resolve_name(path) if member else _import_module(name)

    def value(self, source: Any) -> Any:
        from torch._dynamo.guards import _get_closure_vars

        scope = {"L": self._locals, "G": self._globals}
        return source.get_value(scope, _get_closure_vars(), self._values)

    def guards_for(self, trace: Trace) -> Any:
        """Rebuild Dynamo's guards from this frame's values. Return None if they reject it."""
        from torch._dynamo.guards import CheckFunctionManager, GuardBuilder, ShapeCodeParts
        from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
        from torch._guards import CompileContext, GuardsSet, compile_context
        from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper
        from torch.overrides import _get_current_function_mode_stack

        guards = GuardsSet()
        for source, kind, settings in trace.guards:
            create = getattr(GuardBuilder, kind)
            create = functools.partial(create, **settings) if settings else create
            guards.add(torch._guards.Guard(source, create), collect_debug_stack=False)
        state = OutputGraphGuardsState(
            local_scope=self._locals,
            global_scope=self._globals,
            torch_function_mode_stack=_get_current_function_mode_stack(),
            guard_on_key_order=trace.ordered,
            input_source_to_sizes_strides=trace.layouts,  # type: ignore[arg-type]
            dual_level=torch.autograd.forward_ad._current_level,
            functorch_layers=[],
            current_device=torch.utils._device.CURRENT_DEVICE,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=guards,
            _aotautograd_guards=[],
            skip_guards_check=True,
            name_of_builtins_dict_key_in_fglobals=_BUILTINS,
        )
        vars(state)["fx_annotation"] = _fx_annotation()  # The field exists from torch 2.16 on.
        checks, hooks = _ShapeGuardsHelper(trace.size_checks), self._arguments["hooks"]
        with compile_context(CompileContext(self._arguments["compile_id"])):
            manager = CheckFunctionManager(
                self._code,
                OutputGraphCommon(state),
                earlier_entries(self._arguments),
                hooks.guard_fail_fn,
                hooks.guard_filter_fn,
                ShapeCodeParts(checks, checks, None, True, []),
            ).guard_manager
        return manager if manager.check(self._locals) else None

    def cache_entry(self, trace: Trace, guards: Any, function: Callable[..., Any]) -> Any:
        """Return what Dynamo's `_compile` would, had the backend returned `function`."""
        from torch._dynamo.convert_frame import output_codes
        from torch._dynamo.types import GuardedCode, wrap_guarded_code
        from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map

        name = f"__compiled_fn_{uuid.uuid4().hex}"
        code = trace.bytecode.replace(
            co_name=self._code.co_name,
            co_names=tuple(name if x == _COMPILED else x for x in trace.bytecode.co_names),
        )
        added = CleanupHook.create(self._globals, name, torch._dynamo.disable(function))
        CleanupManager.instance[code], orig_code_map[code] = [added], self._code
        output_codes.add(code)
        seen = _automatic_dynamic(self._code)
        for source, sizes in trace.automatic_dynamic.items():
            seen[source] |= sizes
        number = self._arguments["compile_id"]
        return wrap_guarded_code(
            GuardedCode(code, guards, number, f"Torch-Compiled Region: {number}")
        )


def tensor_traits(tensor: Tensor, source: Any) -> list[Any]:
    """Return what Dynamo specializes on, besides a tensor's type, dtype, device and layout."""
    marks = {name: x for name, x in vars(tensor).items() if name.startswith("_dynamo_")}
    if isinstance(tensor, torch.nn.Parameter) or "NN_MODULE" in source.guard_source.name:
        marks.pop("_dynamo_static_input_type", None)  # Tracing sets it.
    return [str(torch._C._dispatch_keys(tensor)), tensor.requires_grad, repr(sorted(marks.items()))]
