"""The private fields of tensors and storages, and the tables in which modules hold them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from graphsplit._torch.fakes import fake_view, is_plain_fake

_Subclass = TypeVar("_Subclass", bound=Tensor)

MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}

dict_version = torch._C._dynamo.guards.dict_version
"""A function of a dict whose result changes with any item. Dynamo checks modules by it too."""


def copy_together(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target, in one launch if all are dense and of one dtype."""
    if targets:
        torch._foreach_copy_(targets, sources)


def is_marked_static(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or "_dynamo_static_input_type" in vars(tensor)


def is_tensor_mark(tensor: Tensor, name: str) -> bool:
    """Whether this attribute is a compiler's mark, which no model reads."""
    if type(tensor) is FakeTensor and (name.startswith("_") or name in FakeTensor.__annotations__):
        return True
    return name.startswith(("_dynamo_", "_has_dynamo_", "_specialize_on", "graphsplit_"))


def with_bits_of(tensor: Tensor, like: Tensor) -> Tensor:
    """Give `tensor` the conjugate and negative bits of `like`. Its memory is unchanged."""
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


storage_use_count = torch._C._storage_Use_Count
"""A function of a `storage_id` that counts the tensors and storage objects that share it."""


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that tells whether its arguments have the layouts of `tensors`.

    It also returns False after a change of inference mode.
    """
    guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count = len(tensors)
    return lambda *given: len(given) == count and check(*given)


def storage_id(tensor: Tensor) -> int:
    """Return a number that is equal for a tensor and its views, fake ones included."""
    return tensor.untyped_storage()._cdata


def hollow_like(tensor: Tensor, kind: type[_Subclass]) -> _Subclass:
    """Return a tensor with the same layout and no memory, whose ops go to the subclass `kind`."""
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
    """Return `tensor.detach()`, by a quicker route for a fake tensor."""
    if not is_plain_fake(tensor) or tensor.requires_grad:
        return tensor.detach()
    return fake_view(tensor, tensor.shape, tensor.stride(), tensor.storage_offset())


def turn_into(hollow: Tensor, tensor: Tensor) -> None:
    """Make the object `hollow` an alias of `tensor`. `swap_tensors` refuses weakly held tensors."""
    alias = alias_of(tensor)
    hollow.__class__, alias.__class__ = alias.__class__, hollow.__class__
    hollow.__dict__.update(alias.__dict__)
    torch._C._swap_tensor_impl(hollow, alias)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def write_count(tensor: Tensor) -> int:
    return tensor._version


def unowned_storage(storage: torch.UntypedStorage) -> Any:
    """Return a storage on the same bytes that does not keep them allocated."""
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )


def module_tables(module: torch.nn.Module) -> list[Any]:
    """Return the dicts of the module's parameters, buffers, children and forward hooks."""
    names = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
    return [table for name in names if isinstance(table := vars(module).get(name), dict)]


def is_hook_table(module: torch.nn.Module, table: Any) -> bool:
    return table is module._forward_hooks or table is module._forward_pre_hooks


def is_buffer_table(module: torch.nn.Module, table: Any) -> bool:
    return table is module._buffers


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has a forward hook, or there is a global one."""
    return any((*hook_tables(module), *global_hook_tables()))


def global_hook_tables() -> list[dict[int, Any]]:
    shared = torch.nn.modules.module
    return [shared._global_forward_hooks, shared._global_forward_pre_hooks]
