"""Ask Dynamo what it is compiling or has compiled, and tell it what not to."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode


def is_assumed_constant(function: Any) -> bool:
    return "_dynamo_marked_constant" in vars(function)


def backend_and_options(wrapped: Any) -> tuple[Any, Any]:
    """What was given to `torch.compile`, from inside Dynamo's layers of wrappers."""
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
    """The frame of the user's call into `torch.compile`, and whether it led straight here."""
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
    """Whether this is the frame of a call of what `torch.compile` has returned."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def function_compiled_by(frame: FrameType) -> Any:
    return frame.f_locals["fn"] if is_compiled_call(frame) else None


def is_rewritten(code: CodeType) -> bool:
    """Whether Dynamo has made it. It runs as a new function each time."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and code in utils.orig_code_map


def sets_seeds(frame: FrameType) -> bool:
    """Whether it lies between a public function, such as `torch.manual_seed`, and a generator."""
    module = str(frame.f_globals.get("__name__"))
    is_cudas = module == "torch.cuda.random" or frame.f_code.co_name == "_lazy_call"
    return is_cudas or module == "torch._compile" or frame.f_code.co_name == "_fn"


def misses_new_classes() -> bool:
    """Whether Dynamo skips the guards of modules whose dicts are unchanged, their classes too."""
    from torch._dynamo import config

    return bool(getattr(config, "use_recursive_dict_tags_for_guards", False))


def backend_fake_mode() -> FakeTensorMode:
    """Shares Dynamo's symbols, so that what Inductor assumes of them becomes a guard."""
    mode: Any = TracingContext.get().fake_mode
    assert mode is not None
    return mode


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


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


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


@contextmanager
def no_recompile_limit() -> Iterator[None]:
    from torch._dynamo import config

    with config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
        yield
