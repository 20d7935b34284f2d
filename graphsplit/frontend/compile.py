"""`wrap`'s compiled mode: what it does around `torch.compile` with the backend."""

import functools
import weakref
from collections.abc import Callable, Iterable
from operator import call
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from graphsplit import _torch
from graphsplit._torch.frames import in_own_frame
from graphsplit.compiled.token_marks import TokenMarks
from graphsplit.events import warn
from graphsplit.guards.guard_set import modules_in, state_of
from graphsplit.padding.arguments import TokenArguments
from graphsplit.padding.plan import NOT_PADDING


class CompiledModel:
    """A model under `torch.compile`, whose token dims are marked as dynamic for each trace."""

    def __init__(
        self, model: Callable[..., Any], options: dict[str, Any], tokens: TokenArguments | None
    ) -> None:
        self._model, self._options, self._tokens = model, options, tokens
        self._modules = _ModuleChanges(model)
        self._compiled: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._modules.need_a_new_trace() or self._compiled is None:
            # Importing the backend imports Dynamo, which takes seconds.
            from graphsplit.backend import compile_graph

            self._compiled = torch.compile(
                in_own_frame(self._model), backend=compile_graph, options=self._options or None
            )
        if self._tokens is None:
            return self._compiled(*args, **kwargs)
        with TokenMarks(functools.partial(self._tokens.candidates, args, kwargs)) as marks:
            result = self._compiled(*args, **kwargs)
        if marks.refusal is not None:
            self._tokens = None
            warn(marks.refusal.message(NOT_PADDING))
        return result


class _ModuleChanges:
    """A check for the changes to modules that Dynamo has no guard on.

    Dynamo misses a module's first hook, and may miss a new class. Its own remedies are slow.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._hooks_made = -1
        self._hooks: set[int] | None = None
        self._modules: list[weakref.ref[Any]] = []
        self._classes: list[type] = []
        self._hooked: list[weakref.ref[Any]] = []
        """The modules that have ever had a hook. One can be put back without a new hook id."""

    def need_a_new_trace(self) -> bool:
        """Whether a module has gained a hook or changed its class since the last call."""
        if (
            self._hooks_made == RemovableHandle.next_id
            and [*map(type, map(call, self._modules))] == self._classes
            and (not self._hooked or _hooks_of(map(call, self._hooked)) == self._hooks)
        ):
            return False
        hooks_made = RemovableHandle.next_id
        roots = [root for value in state_of(self._model).values() for root in modules_in(value)]
        modules = [module for root in roots for module in root.modules()]
        hooks, hooked = _hooks_of(modules), {id(ref()) for ref in self._hooked}
        pairs = zip(map(call, self._modules), self._classes, strict=True)
        is_swapped = any(module is not None and type(module) is not kind for module, kind in pairs)
        is_stale = self._hooks is None or not hooks <= self._hooks or is_swapped
        self._hooks, self._hooks_made = hooks, hooks_made
        self._hooked = [weakref.ref(x) for x in modules if id(x) in hooked or _hooks_of([x])]
        if _torch.misses_new_classes():
            self._modules, self._classes = [*map(weakref.ref, modules)], [*map(type, modules)]
        return is_stale


def _hooks_of(modules: Iterable[torch.nn.Module | None]) -> set[int]:
    tables = (x for module in modules if module is not None for x in _torch.hook_tables(module))
    return {hook for table in tables for hook in table}
