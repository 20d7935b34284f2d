"""Ask Dynamo what it is compiling, tell it what to skip, and read the nodes of its graphs."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode


def is_assumed_constant(function: Any) -> bool:
    return "_dynamo_marked_constant" in vars(function)


def backend_and_options(wrapped: Any) -> tuple[Any, Any]:
    """Return the backend and options that were given to `torch.compile`, past Dynamo's wrappers."""
    wrapped = _innermost_backend(wrapped)
    if isinstance(wrapped, torch._TorchCompileWrapper):
        return wrapped.compiler_fn, wrapped.kwargs.get("options")
    return wrapped, None


def compile_mode(wrapped: Any) -> str | None:
    """Return the `mode` that was given to `torch.compile`."""
    return getattr(_innermost_backend(wrapped), "kwargs", {}).get("mode")


def _innermost_backend(wrapped: Any) -> Any:
    while hasattr(wrapped, "_torchdynamo_orig_backend"):
        wrapped = wrapped._torchdynamo_orig_backend
    return wrapped


def code_being_compiled() -> CodeType:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def enclosing_call() -> tuple[FrameType | None, bool]:
    """Return the frame of the user's call of compiled code, and whether it led straight here."""
    frame: FrameType | None = sys._getframe()
    direct = True
    while frame is not None:
        code = frame.f_code
        if is_compiled_call(frame):
            return frame, direct
        if code.co_filename.endswith("convert_frame.py"):
            direct = True  # All frames so far were the compiler's own.
        elif code.co_name not in ("_call_impl", "_wrapped_call_impl"):
            direct = False
        frame = frame.f_back
    return None, False


def is_compiled_call(frame: FrameType) -> bool:
    """Whether the frame is that of a function that `torch.compile` returned."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def function_compiled_by(frame: FrameType) -> Any:
    return frame.f_locals["fn"] if is_compiled_call(frame) else None


def is_rewritten(code: CodeType) -> bool:
    """Whether Dynamo generated this code. Such code runs as a new function on each call."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and code in utils.orig_code_map


def sets_seeds(frame: FrameType) -> bool:
    """Whether the frame lies between a generator and a public function like `manual_seed`."""
    module = str(frame.f_globals.get("__name__"))
    is_cudas = module == "torch.cuda.random" or frame.f_code.co_name == "_lazy_call"
    return is_cudas or module == "torch._compile" or frame.f_code.co_name == "_fn"


def misses_new_classes() -> bool:
    """Whether Dynamo skips all guards on a module whose dict is unchanged, even on its class."""
    from torch._dynamo import config

    return bool(getattr(config, "use_recursive_dict_tags_for_guards", False))


def backend_fake_mode() -> FakeTensorMode:
    """Return the mode with Dynamo's symbols, so that Inductor's assumptions become guards."""
    mode: Any = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def never_compile(code: CodeType) -> None:
    """Keep Dynamo from compiling this code and all that it calls. Dynamo may still inline it."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def break_graph() -> None:
    torch._dynamo.graph_break()


def frame_compiler() -> Callable[..., Any]:
    """Return the function that every compilation of a frame goes through."""
    from torch._dynamo.convert_frame import _compile

    return _compile


def leave_frame_uncompiled(*args: Any, **kwargs: Any) -> Any:
    """Stand in for `frame_compiler()`, and have the frame run uncompiled this once."""
    from torch._dynamo.types import ConvertFrameReturn

    return ConvertFrameReturn(apply_to_code=False)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


def uncompiled(model: Any) -> tuple[Any, Any, Any]:
    """Return the model, backend and options that `torch.compile` was given to make `model`."""
    from torch._dynamo.eval_frame import OptimizedModule

    if isinstance(model, OptimizedModule):
        original, context = model._orig_mod, model.dynamo_ctx
    elif inspect.isfunction(model) and model.__code__.co_name == "compile_wrapper":
        original = model._torchdynamo_orig_callable  # type: ignore[attr-defined]
        context = inspect.getclosurevars(model).nonlocals["self"]
    elif isinstance(model, torch.nn.Module):
        # It may be compiled in place. An outer compile traces through that, without its options.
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


@contextmanager
def no_recompile_limit() -> Iterator[None]:
    from torch._dynamo import config

    with config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
        yield


@contextmanager
def separate_symbols() -> Iterator[None]:
    """Keep `dynamic=True` from giving one symbol to sizes that only happen to be equal."""
    from torch.fx.experimental import _config

    with _config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


def triton_writes(launch: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that a traced Triton launch mutates."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    names = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
    return get_mutated_tensors(*(launch[name] for name in names))


def triton_constants(index: int) -> dict[str, Any]:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_constant_args(index)


def state_change(node: fx.Node) -> str | None:
    """Return the kind of global state that `node` sets, if it is a kind that we can set again."""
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


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether the input is a parameter, a buffer, a module's tensor or marked as static."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_subclass_input(node: fx.Node) -> bool:
    """Whether the input is of a tensor subclass that ops keep, though its fake value is plain."""
    kind = type(origin_of(node)[1])
    is_plain = kind is torch.Tensor or issubclass(kind, torch.nn.Parameter)
    return issubclass(kind, torch.Tensor) and not is_plain


def is_wrapped_float(placeholder: fx.Node) -> bool:
    """Whether the input is a Python float, which Dynamo passes as a one-element CPU tensor."""
    argument = placeholder.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def origin_of(placeholder: fx.Node) -> tuple[str, Any]:
    """Return the input's name in the traced function, such as "L['x']", and its real value."""
    argument = placeholder.meta.get("grapharg")
    if argument is None or argument.source is None:
        return "", None
    return argument.source.name, argument.example


def ends_in_graph_break(graph: fx.GraphModule) -> bool:
    return graph.compile_subgraph_reason.graph_break  # type: ignore[union-attr,return-value]
