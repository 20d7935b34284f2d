"""Every private name of torch's that graphsplit uses is in this package, to check each release by.

Dynamo and Inductor are imported on first use: they take seconds to load.
"""

import functools
import inspect
import itertools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._library.custom_ops import OPDEFS
from torch._library.custom_ops import CustomOpDef as CustomOpDef
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_Subclass = TypeVar("_Subclass", bound=Tensor)

# Operators

READ_SCALAR = torch.ops.aten._local_scalar_dense.default


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def packet_name(packet: OpOverloadPacket) -> str:
    return packet._qualified_op_name


def overload_of(definition: CustomOpDef) -> OpOverload:
    return definition._opoverload


def registered_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def python_kernel(op: OpOverload, device: torch.device) -> Callable[..., Any] | None:
    """The function that a `torch.library.custom_op` runs on `device`.

    None for any other op, and wherever the dispatcher would do more than call that function.
    """
    definition = OPDEFS.get(op.name())
    if definition is None or definition._disabled_kernel or device.type == "meta":
        return None
    kernels = definition._backend_fns
    key = torch._C._dispatch_key_for_device(device.type)
    other_keys = [f"Autocast{key}"] if device.type in kernels else [f"Autocast{key}", key]
    if any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in other_keys):
        return None
    kernel = kernels.get(device.type) or kernels.get(None)
    if kernel is None:
        return None
    wrapper = inspect.unwrap(kernel)
    return wrapper.__closure__[wrapper.__code__.co_freevars.index("fn")].cell_contents


def call_past_function_modes(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call `op` without consulting function modes, yet leave them active for its body."""
    return torch._C._dispatch_call_boxed(op._handle, *args, **kwargs)


def is_composite(op: OpOverload) -> bool:
    """Whether `op` has no kernel but calls of other ops."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd")
    known = torch._C._dispatch_has_kernel(op.name())
    return known and has("CompositeImplicitAutograd") and not any(map(has, own_kernels))


def call_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run the composite's C++ kernel, as eager does. `op.decompose` prefers a Python one."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """A function that computes `op` from simpler ops, for symbolic tensors."""
    from torch._decomp import decomposition_table

    return op.decompose if op._can_decompose() else decomposition_table.get(op)


def triton_writes(launch: dict[str, Any]) -> list[str]:
    """The names of the arguments that a traced Triton launch writes to."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    names = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
    return get_mutated_tensors(*(launch[name] for name in names))


def triton_constants(index: int) -> dict[str, Any]:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_constant_args(index)


def is_assumed_constant(function: Any) -> bool:
    return "_dynamo_marked_constant" in vars(function)


def fake_function(op: OpOverload) -> Any:
    """Of a custom op. None if it has none in Python."""
    from torch._library.simple_registry import singleton

    if definition := OPDEFS.get(op.name()):
        return definition._abstract_fn
    kernel = singleton.find(op.name()).fake_impl.kernel
    return kernel and kernel.func


def is_opaque(op: OpOverload) -> bool:
    """Whether a compiler calls a custom op as it is, and traces none of its kernels."""
    from torch._library.simple_registry import singleton

    lowering = sys.modules.get("torch._inductor.decomposition")
    is_taken_apart = op._can_decompose() or (lowering and op in lowering.decompositions)
    casts = torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA
    is_taken_apart = is_taken_apart or any(map(op.has_kernel_for_dispatch_key, casts))
    return not (is_taken_apart or singleton.find(op.name()).torch_dispatch_rules._data)


# Modes and modules


class without_modes:
    """Take some function and dispatch modes off their stacks, wherever on them they are."""

    def __init__(self, unwanted: Callable[[Any], bool]) -> None:
        self._unwanted = unwanted

    def __enter__(self) -> None:
        c, without = torch._C, itertools.filterfalse
        functions = [*map(c._get_function_stack_at, range(c._len_torch_function_stack()))]
        dispatches = [*map(c._get_dispatch_stack_at, range(c._len_torch_dispatch_stack()))]
        self._stacks = functions, dispatches
        self._install([*without(self._unwanted, functions)], [*without(self._unwanted, dispatches)])

    def __exit__(self, *_: object) -> None:
        self._install(*self._stacks)

    @staticmethod
    def _install(functions: Sequence[Any], dispatches: Sequence[Any]) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)
        for mode in functions:
            torch._C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            torch._C._push_on_torch_dispatch_stack(mode)


def without_function_modes() -> Any:
    """Quicker than `without_modes`, for code that runs no op."""
    return torch._C.DisableTorchFunction()


MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}


def module_tables(module: torch.nn.Module) -> list[Any]:
    """Its parameters, buffers, children and forward hooks, each by name."""
    names = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
    return [table for name in names if isinstance(table := getattr(module, name), dict)]


def is_hook_table(module: torch.nn.Module, table: Any) -> bool:
    return table is module._forward_hooks or table is module._forward_pre_hooks


# Tensors and memory


def is_marked_static(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or "_dynamo_static_input_type" in vars(tensor)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells if its arguments are laid out as `tensors`. A change of inference mode fails it too."""
    guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count = len(tensors)
    return lambda *given: len(given) == count and check(*given)


def storage_id(tensor: Tensor) -> int:
    """Equal for a tensor and its views, fake ones included."""
    return tensor.untyped_storage()._cdata


def hollow_like(tensor: Tensor, kind: type[_Subclass]) -> _Subclass:
    """With the same layout and no memory. Any op on it goes to `kind.__torch_dispatch__`."""
    hollow = Tensor._make_wrapper_subclass(
        kind,
        tensor.shape,
        tensor.stride(),
        dtype=tensor.dtype,
        device=tensor.device,
        storage_size=0,
    )
    torch._C._set_throw_on_mutable_data_ptr(hollow)
    return hollow


def alias_of(tensor: Tensor) -> Tensor:
    """`detach`, which a fake mode is slow at."""
    if not is_plain_fake(tensor) or tensor.requires_grad:
        return tensor.detach()
    return fake_view(tensor, tensor.shape, tensor.stride(), tensor.storage_offset())


def turn_into(hollow: Tensor, tensor: Tensor) -> None:
    """Make that very object an alias of `tensor`. `swap_tensors` refuses weakly held ones."""
    alias = alias_of(tensor)
    hollow.__class__, alias.__class__ = alias.__class__, hollow.__class__
    hollow.__dict__.update(alias.__dict__)
    torch._C._swap_tensor_impl(hollow, alias)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def unowned_storage(storage: torch.UntypedStorage) -> Any:
    """The same bytes, without keeping them allocated."""
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )


@contextmanager
def allocating_in_pool(device: int, pool: Any, *, release: bool = True) -> Iterator[None]:
    """Route this thread's CUDA allocations to a graph pool. Unreleased, it lasts for good."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)
        if release:
            torch._C._cuda_releasePool(device, pool)


def stop_allocating_in_pool(device: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)


def is_stream_capturing() -> bool:
    """The true answer, which `hazards` does not divert."""
    return torch._C._cuda_isCurrentStreamCapturing()


def current_stream_id(device: int) -> int:
    return torch._C._cuda_getCurrentStream(device)[0]


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# Fake tensors


def symbolic_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv()
    vars(sizes)["_get_user_frame"] = _frame_outside_torch  # Its own imports Inductor and export.
    return FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True)


def _frame_outside_torch() -> FrameType | None:
    frame, theirs = sys._getframe().f_back, (os.path.dirname(torch.__file__) + os.sep, "<string>")
    while frame is not None and frame.f_code.co_filename.startswith(theirs):
        frame = frame.f_back
    return frame


def new_size(mode: FakeTensorMode, hint: int) -> torch.SymInt:
    """A symbol of at least 2. Python takes the branches that it would take for `hint`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    assert mode.shape_env is not None
    symbol = mode.shape_env.create_symbol(hint, ConstantSource("tokens"), DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]


def is_plain_fake(value: Any) -> bool:
    """A fake tensor of which nothing is known but its layout."""
    return (
        type(value) is FakeTensor
        and value.constant is None
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def new_fake(mode: FakeTensorMode, count: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty(count)`, past the fake mode's dispatch."""
    with in_kernel_invocation_manager(mode):
        return FakeTensor(mode, torch.empty(count, dtype=dtype, device="meta"), device)


def fake_view(fake: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    """`as_strided`, past the fake mode's dispatch and past autograd."""
    with in_kernel_invocation_manager(fake.fake_mode):
        view = fake.as_strided(shape, strides, offset)
    return FakeTensor(fake.fake_mode, view, fake.fake_device)


def fake_has_dynamic_size(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether the op's fake function says that a result's size depends on data."""
    from torch._subclasses.fake_tensor import DynamicOutputShapeException
    from torch.utils._pytree import tree_map_only

    mode = FakeTensorMode(allow_fallback_kernels=False)
    try:
        args, kwargs = tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
        with mode:
            op(*args, **kwargs)
    except Exception as error:
        return isinstance(error, DynamicOutputShapeException)
    return False


def guard_count(mode: FakeTensorMode) -> int:
    assert mode.shape_env is not None
    return len(mode.shape_env.guards)


def size_guards(mode: FakeTensorMode) -> list[tuple[Any, str | None]]:
    """What tracing has assumed of the sizes, each with the "path:line" that made it assume so."""

    def source(place: Any) -> str | None:
        frame = place.framework_loc
        if found := re.search(r"# (.+):(\d+) in \S+$", place.maybe_user_loc or ""):
            # Dynamo leaves out the start of the path.
            paths = [code.co_filename for code in TracingContext.get_traced_code() or ()]
            return next((f"{path}:{found[2]}" for path in paths if path.endswith(found[1])), None)
        return f"{frame.filename}:{frame.lineno}" if hasattr(frame, "lineno") else None

    assert mode.shape_env is not None
    return [(guard.expr, source(guard.sloc)) for guard in mode.shape_env.guards]


def with_known_sizes(mode: FakeTensorMode, expression: Any) -> Any:
    """Without the symbols that were later found equal to others, or to numbers."""
    assert mode.shape_env is not None
    return mode.shape_env.replace(expression)


@contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run code on fake tensors again, leaving no trace in Dynamo's bookkeeping."""
    assert mode.shape_env is not None
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        mode.allow_non_fake_inputs = allowed


@contextmanager
def refusing_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Code that would have to assume more of the sizes raises instead. torch logs no failure."""

    def refuse(expression: Any, _: Any) -> NoReturn:
        raise RuntimeError(f"it depends on whether {expression}, which can vary with the sizes")

    def drop(record: logging.LogRecord) -> bool:
        return False

    names = (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.recording",
    )
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    vars(mode.shape_env)["_check_frozen"] = refuse
    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        vars(mode.shape_env).pop("_check_frozen", None)
        for logger in loggers:
            logger.removeFilter(drop)


def copy_with_fake_tensors(value: Any, mode: FakeTensorMode) -> Any:
    from torch._dynamo.utils import deepcopy_to_fake_tensor

    return deepcopy_to_fake_tensor(value, mode)


# Dynamo's graphs


def state_change(node: fx.Node) -> str | None:
    """The kind of global state that `node` sets, for the kinds that can be set again."""
    changes: dict[Any, str] = {
        torch._C._set_grad_enabled: "grad",
        torch.amp._enter_autocast: "enter autocast",
        torch.amp._exit_autocast: "exit autocast",
        torch.autograd.grad_mode._enter_inference_mode: "enter inference",
        torch.autograd.grad_mode._exit_inference_mode: "exit inference",
        torch.nn.attention._sdpa_kernel: "attention",
        torch.nn.attention._backend_from_string: "attention backend",
        torch.cuda._exchange_device: "enter device",
        torch.cuda._maybe_exchange_device: "exit device",
        torch._C._log_api_usage_once: "nothing",
    }
    return changes.get(node.target)


def enabled_attention_backends() -> list[str]:
    names = torch.nn.attention._backend_names
    enabled = [getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in names]
    return list(_attention_backends(*enabled, *torch._C._get_sdp_priority_order()))


@functools.cache
def _attention_backends(*state: int) -> list[str]:
    """Of the present `state`, which is far quicker to read."""
    backends = torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    return [backend.name for backend in backends]


def settle_attention_order() -> None:
    """torch reorders the backends at a process's first attention on a GPU. Have that behind us."""
    if torch.cuda.is_initialized():
        empty = torch.empty(0, 1, 1, 8, device="cuda")
        with suppress(RuntimeError), warnings.catch_warnings():  # If no backend takes it.
            warnings.simplefilter("ignore")
            torch._fused_sdp_choice(empty, empty, empty)


def kernel_choices() -> tuple[Any, ...]:
    """Determinism, TF32 and the attention backends, without their public getters' Python."""
    c = torch._C
    return (
        c._get_deterministic_algorithms(),
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
    )


def is_module_state(placeholder: fx.Node) -> bool:
    """A parameter, a buffer, a module's tensor attribute, or marked as having a fixed address."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_wrapped_float(placeholder: fx.Node) -> bool:
    """Dynamo passes a Python float that may change as a one-element CPU tensor."""
    argument = placeholder.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def origin_of(placeholder: fx.Node) -> tuple[str, Any]:
    """How the traced function names this input, such as "L['x']", and its real value."""
    argument = placeholder.meta.get("grapharg")
    if argument is None or argument.source is None:
        return "", None
    return argument.source.name, argument.example


def ends_in_graph_break(graph: fx.GraphModule) -> bool:
    return graph.compile_subgraph_reason.graph_break  # type: ignore[union-attr,return-value]


# The compilation in progress


def backend_and_options(wrapped: Any) -> tuple[Any, Any]:
    """What was given to `torch.compile`, from inside Dynamo's layers of wrappers."""
    while hasattr(wrapped, "_torchdynamo_orig_backend"):
        wrapped = wrapped._torchdynamo_orig_backend
    if isinstance(wrapped, torch._TorchCompileWrapper):
        return wrapped.compiler_fn, wrapped.kwargs.get("options")
    return wrapped, None


def code_being_compiled() -> CodeType:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def enclosing_call() -> tuple[FrameType | None, bool]:
    """The frame of the user's call into `torch.compile`, and whether it led straight here."""
    frame: FrameType | None = sys._getframe()
    direct = True
    while frame is not None:
        code = frame.f_code
        if code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py"):
            return frame, direct
        if code.co_filename.endswith("convert_frame.py"):
            direct = True  # All frames so far were the compiler's own.
        elif code.co_name not in ("_call_impl", "_wrapped_call_impl"):
            direct = False
        frame = frame.f_back
    return None, False


def backend_fake_mode() -> FakeTensorMode:
    """Shares Dynamo's symbols, so that what Inductor assumes of them becomes a guard."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


# Nested compilations


class UnguardedDispatchMode(TorchDispatchMode):
    """Without the costly wrapper that keeps Dynamo out of its hook. Use `never_compile` instead."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def never_compile(code: CodeType) -> None:
    """Neither its frames nor those of what it calls. Dynamo may still inline it."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def break_graph() -> None:
    torch._dynamo.graph_break()


def frame_compiler() -> Callable[..., Any]:
    """The function that every compilation of a frame goes through."""
    from torch._dynamo.convert_frame import _compile

    return _compile


def leave_frame_uncompiled(*args: Any, **kwargs: Any) -> Any:
    """In place of `frame_compiler()`: run the frame as it is, this once."""
    from torch._dynamo.types import ConvertFrameReturn

    return ConvertFrameReturn(apply_to_code=False)


def inductor_entry() -> Callable[..., Any] | None:
    """Runs Inductor's code, given that and a list of inputs. None if there is none to run yet."""
    module = sys.modules.get("torch._inductor.output_code")
    return module.CompiledFxGraph.__call__ if module else None


def inductor_writes(compiled: Any) -> Sequence[int]:
    return list(compiled.mutated_input_idxs)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


# Dynamo's cache


def uncompiled(model: Any) -> tuple[Any, Any, Any]:
    """The model, backend and options that were given to `torch.compile` to make `model`."""
    from torch._dynamo.eval_frame import OptimizedModule

    if isinstance(model, OptimizedModule):
        original, context = model._orig_mod, model.dynamo_ctx
    elif inspect.isfunction(model) and model.__code__.co_name == "compile_wrapper":
        original = model._torchdynamo_orig_callable  # type: ignore[attr-defined]
        context = inspect.getclosurevars(model).nonlocals["self"]
    elif isinstance(model, torch.nn.Module):
        # Compiled in place. An outer compile traces through that, but not with its options.
        return model, *uncompiled(model._compiled_call_impl or model.forward)[1:]
    else:
        return model, None, None
    return original, *backend_and_options(context.callback)


def compiled_version_count(code: CodeType) -> int:
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    return len(_debug_get_cache_entry_list(code))


def forget_compiled(code: CodeType) -> None:
    from torch._dynamo.eval_frame import remove_from_cache

    remove_from_cache(code)


def no_recompile_limit() -> Any:
    from torch._dynamo import config

    return config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


# Plain functions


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
        args, kwargs = self._variables
        return [self._lower(v) for v in args], {k: self._lower(v) for k, v in kwargs.items()}

    def _lower(self, variable: Any) -> Any:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.variables import UnspecializedNNModuleVariable

        variable = variable.realize()
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source:
            # Dynamo applies attribute writes after the graph has run, too late for this call.
            if self._translator.output.side_effects.has_pending_mutation(variable):
                raise ValueError("the model sets an attribute of its module argument before it")
            install_guard(variable.make_guard(GuardBuilder.ID_MATCH))
            return variable.value
        with suppress(NotImplementedError):
            kind = variable.python_type()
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
        """Add a node whose fake value is `result`, and give Dynamo its variable."""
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
    """Ask `choose(function, backend, options)` about each function that Dynamo meets from now on.

    Its answer, if any, traces the calls of that function. A backend has no other way to act
    before tracing, and this one sees a function under every name that it is imported as.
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
