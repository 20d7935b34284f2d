"""Where a module keeps its parameters, children and hooks."""

from typing import Any

import torch

MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}


def module_tables(module: torch.nn.Module) -> list[Any]:
    """Its parameters, buffers, children and forward hooks, each by name."""
    names = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
    return [table for name in names if isinstance(table := getattr(module, name), dict)]


def is_hook_table(module: torch.nn.Module, table: Any) -> bool:
    return table is module._forward_hooks or table is module._forward_pre_hooks
