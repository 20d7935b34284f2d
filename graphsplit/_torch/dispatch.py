"""The dispatcher: ops with their schemas and kernels, and the stacks of torch modes."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
CHECK_LINALG_ERRORS = torch.ops.aten._linalg_check_errors.default


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def packet_name(packet: OpOverloadPacket) -> str:
    return packet._qualified_op_name


def overload_of(definition: CustomOpDef) -> OpOverload:
    return definition._opoverload


def registered_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def python_kernel(op: OpOverload, device: torch.device) -> Callable[..., Any] | None:
    """Return the function that a `torch.library.custom_op` runs on `device`.

    Return None for any other op, and wherever the dispatcher would do more than call that function.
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


def kernel_tables(op: Any) -> list[Any]:
    """Return what `register_kernel` and `set_kernel_enabled` change, for a definition or a name."""
    definition = OPDEFS.get(op) if isinstance(op, str) else op
    return [definition._backend_fns, definition._disabled_kernel] if definition else []


def custom_op_run_by(frame: FrameType) -> CustomOpDef | str | None:
    """Return the op whose kernel this frame is about to call, or to look up for a direct call."""
    code = frame.f_code
    if code.co_name == "python_kernel" and code.co_filename == __file__:
        return frame.f_locals["op"].name()
    is_kernel = code.co_name == "backend_impl" and code.co_filename.endswith("custom_ops.py")
    return frame.f_locals["self"] if is_kernel else None


def call_past_function_modes(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call `op` without consulting function modes, yet leave them active for its body."""
    return torch._C._dispatch_call_boxed(op._handle, *args, **kwargs)


def is_composite(op: OpOverload) -> bool:
    """Whether `op` has no kernel of its own, and only calls other ops."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd")
    known = torch._C._dispatch_has_kernel(op.name())
    return known and has("CompositeImplicitAutograd") and not any(map(has, own_kernels))


def call_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run the composite's C++ kernel, as eager does. `op.decompose` prefers a Python one."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes `op` from simpler ops, for symbolic tensors."""
    from torch._decomp import decomposition_table

    return op.decompose if op._can_decompose() else decomposition_table.get(op)


def fake_function(op: OpOverload) -> Any:
    """Return a custom op's fake function, or None if it has none in Python."""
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


class without_modes:
    """A context manager that takes some modes off their stacks, wherever on them they are."""

    def __init__(self, unwanted: Callable[[Any], bool]) -> None:
        self._unwanted = unwanted

    def __enter__(self) -> None:
        functions, dispatches = self._stacks = _stacks()
        without = itertools.filterfalse
        _install([*without(self._unwanted, functions)], [*without(self._unwanted, dispatches)])

    def __exit__(self, *_: object) -> None:
        _install(*self._stacks)


def _stacks() -> tuple[list[Any], list[Any]]:
    c = torch._C
    if not (c._len_torch_function_stack() or c._len_torch_dispatch_stack()):
        return [], []
    return (
        [*map(c._get_function_stack_at, range(c._len_torch_function_stack()))],
        [*map(c._get_dispatch_stack_at, range(c._len_torch_dispatch_stack()))],
    )


def _install(functions: Sequence[Any], dispatches: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        mode = torch._C._get_dispatch_stack_at(torch._C._len_torch_dispatch_stack() - 1)
        torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)
    for mode in dispatches:
        torch._C._push_on_torch_dispatch_stack(mode)


def active_modes() -> list[Any]:
    """Return this thread's function modes and dispatch modes."""
    functions, dispatches = _stacks()
    return functions + dispatches


def default_device_of(mode: Any) -> torch.device | None:
    """Return the mode's device, if `torch.set_default_device` or `with torch.device` made it."""
    return mode.device if isinstance(mode, DeviceContext) else None


def thread_state() -> Callable[[], None]:
    """Return a function that restores this thread's present modes and dispatch keys."""
    c, stacks = torch._C, _stacks()
    keys = c._dispatch_tls_local_include_set(), c._dispatch_tls_local_exclude_set()
    grad, functions = c.is_grad_enabled(), c._get_torch_function_state()  # type: ignore[attr-defined]
    flags = _python_dispatch._is_in_torch_dispatch_mode
    other_flags = (
        _python_dispatch._is_in_non_infra_torch_dispatch_mode,
        _python_dispatch._is_in_any_mode_without_ignore_compile_internals,
    )

    def restore() -> None:
        _install(*stacks)
        # Only a guard can set all keys. Exiting these two out of order keeps the forced keys.
        guards = c._ForceDispatchKeyGuard(*keys), c._PreserveDispatchKeyGuard()  # type: ignore[attr-defined]
        for guard in guards:
            guard.__enter__()
        for guard in guards:
            guard.__exit__(None, None, None)
        c._set_grad_enabled(grad)
        c._set_torch_function_state(functions)  # type: ignore[attr-defined]
        _python_dispatch._is_in_torch_dispatch_mode = flags
        (
            _python_dispatch._is_in_non_infra_torch_dispatch_mode,
            _python_dispatch._is_in_any_mode_without_ignore_compile_internals,
        ) = other_flags

    return restore


def without_function_modes() -> Any:
    """Disable function modes. This is quicker than `without_modes`, for code that runs no op."""
    return torch._C.DisableTorchFunction()


class UnguardedDispatchMode(TorchDispatchMode):
    """A dispatch mode without the slow wrapper that hides it from Dynamo. Use `never_compile`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
