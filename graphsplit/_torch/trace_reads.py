"""Follow what Dynamo's trace reads and writes of the values that a split point can change.

Dynamo reads all state before its graph runs, and stores to it afterwards. It keeps no record of
where in the trace it did so, and that decides whether the order is still eager mode's.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_ATTRIBUTE = "graphsplit_reads"
_sizes_read = WeakIdKeyDictionary()


class TraceReads:
    """What one trace reads of some objects, from the call on that first exposes each to a body."""

    def __init__(self, output: Any, at_end: Callable[[], None]) -> None:
        """`at_end` is called before the backend, and again once the bytecode is complete."""
        self._output, self._exposed = output, set[int]()
        self._held: set[int] = set()
        self._read_before: set[int] = set()
        self.attributes: set[tuple[int, str]] = set()
        """The id of the object, and the name, for each attribute that was read."""
        self.reloaded: set[str] = set()
        """The names that the bytecode looks up again after the graph has run."""
        vars(output)[_ATTRIBUTE] = self
        finish = output.compile_subgraph

        def compile_subgraph(*args: Any, **kwargs: Any) -> Any:
            at_end()
            result = finish(*args, **kwargs)
            self.reloaded = _names_after_graph(output.output_instructions)
            at_end()
            return result

        output.compile_subgraph = compile_subgraph

    def expose(self, ids: Collection[int]) -> None:
        """From now on, follow the objects with these ids."""
        tracked = self._output.side_effects.id_to_variable
        known = (tracked.keys() & ids) - self._exposed
        self._exposed.update(ids)
        if known:
            live = self._live_variables()
            self._read_before |= known
            self._held |= {key for key in known if id(tracked[key]) in live}

    @property
    def objects(self) -> set[int]:
        """The ids of the objects that the trace may have used without reading an attribute."""
        tracked = self._output.side_effects.id_to_variable
        return self._held | (tracked.keys() & self._exposed) - self._read_before

    def has_pending_store(self, ids: Collection[int], names: Collection[str]) -> bool:
        """Whether the trace has changed one of these objects, in its items or a named attribute."""
        effects = self._output.side_effects
        for key in effects.id_to_variable.keys() & ids:
            if effects.is_modified(variable := effects.id_to_variable[key]):
                stored = effects.store_attr_mutations.get(variable)
                if not stored or not stored.keys().isdisjoint(names):
                    return True
        return False

    def note_attribute(self, variable: Any, name: str) -> None:
        if (key := id(vars(variable.unwrap()).get("value"))) not in self._exposed:
            return
        # Dynamo looks at the dict for any attribute, which is no read of the dict as a whole.
        if name != "__dict__" or {name, "vars"} & {*self._output.current_tx.f_code.co_names}:
            self.attributes.add((key, name))

    def _live_variables(self) -> set[int]:
        from torch._dynamo.variables import VariableTracker

        roots = [[*self._output.side_effects.store_attr_mutations.values()]]
        translator = self._output.current_tx
        while translator is not None:
            roots += [[*translator.symbolic_locals.values()], translator.stack]
            translator = translator.parent
        found: set[int] = set()
        VariableTracker.visit(lambda variable: found.add(id(variable)), roots)
        return found


def _names_after_graph(instructions: list[Any]) -> set[str]:
    """Return the attributes and keys that are loaded once the graph's outputs are stored."""
    names = [(x.opname, x.argval) for x in instructions if type(x.argval) is str]
    start = next((i for i, (_, name) in enumerate(names) if name.startswith("graph_out")), None)
    if start is None and any(x.opname == "UNPACK_SEQUENCE" for x in instructions):
        return set()  # The graph's outputs are all that is left on the stack.
    loads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    return {name for opname, name in names[start:] if opname in loads}


def restart_trace() -> NoReturn:
    """Have Dynamo trace the frame again from its start, where it may take another path."""
    from torch._dynamo.exc import UnspecializeRestartAnalysis

    raise UnspecializeRestartAnalysis(restart_reason="graphsplit inlines a split point")


def was_size_read(fake: Tensor) -> bool:
    """Whether a trace has read this tensor's sizes or strides, which it may take for constants."""
    return fake in _sizes_read


@functools.cache
def follow_reads() -> None:
    """Wrap the methods that each read of an attribute, or of a tensor's layout, goes through."""
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.variables import TensorVariable

    is_pending = SideEffects.has_pending_mutation_of_attr

    def noting_attribute(effects: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> bool:
        if reads := getattr(effects.output_graph_weakref(), _ATTRIBUTE, None):
            reads.note_attribute(item, name)
        return is_pending(effects, item, name, *args, **kwargs)

    def noting_size(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(variable: Any, *args: Any, **kwargs: Any) -> Any:
            if (fake := variable.proxy.node.meta.get("example_value")) is not None:
                _sizes_read[fake] = True
            return method(variable, *args, **kwargs)

        return noted

    SideEffects.has_pending_mutation_of_attr = noting_attribute  # type: ignore[method-assign,assignment]
    for name in ("valid_size", "_method_size_stride", "method_is_contiguous"):
        setattr(TensorVariable, name, noting_size(getattr(TensorVariable, name)))
