"""A call that runs between graphs: a split point, or other code that a graph cannot hold.

Both modes make such calls through `EagerCall`, in a plain run, a warm-up run and a recording alike.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsplit.guards.guard_set import GuardSet
from graphsplit.padding.plan import CallPadding, Counts, PaddedDims, Unpad
from graphsplit.runtime.executor import Body, Executor
from graphsplit.runtime.output_specs import CallOutputs, TensorOutput
from graphsplit.utils.global_modes import Modes
from graphsplit.utils.nesting import ArgumentTemplate, Slot, map_leaves
from graphsplit.utils.tensors import copy_padded

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)
_MAX_COUNTS_KEPT = 64


class EagerResult(NamedTuple):
    """The results of an `EagerCall`."""

    values: list[Any]
    """The executor's value for each output spec, or None for an alias.

    Padded results are already in their buffers: see `Executor.place`.
    """
    first_result: GuardSet | None
    """What the function returned, if the output specs were taken from that."""


@dataclass(eq=False, slots=True)
class EagerCall:
    """A function that runs between graphs, with the output specs that its results must meet."""

    function: Callable[..., Any]
    outputs: CallOutputs
    modes: Modes
    """The global modes that the model has entered around the call."""
    is_split_point: bool
    """Whether the function may be the user's code, which can keep memory and state of its own."""
    padding: CallPadding | None = None
    """How to unpad the arguments and pad the results. None if the call is not padded."""

    def run(self, executor: Executor, args: Any, kwargs: Any, counts: Any = None) -> EagerResult:
        """Make the call. With `padding`, `counts` is the executor's value for the real count."""
        outputs, padding = self.outputs, self.padding
        function = executor.skip_dispatcher(self.function, args, kwargs)
        if padding is not None:
            template, unpads, values = _template_of(args, kwargs, padding.unpads)
            args, kwargs = (counts, *values), {}

        def body_around(function: Callable[..., Any]) -> Body:
            function = outputs.around(self.modes.around(function))
            if padding is None:
                return outputs.checked(function)
            return _unpadding_body(function, template, unpads, outputs, padding.outputs)

        if self.is_split_point:
            results = executor.split_point(function, body_around, args, kwargs, outputs.source)
        else:
            results = executor.eager(body_around(function), args, kwargs)

        values = outputs.by_spec(results)
        for index, dims in enumerate(padding.outputs if padding else ()):
            if dims and isinstance(spec := outputs.specs[index], TensorOutput):
                values[index] = executor.place(values[index], (spec.shape, spec.strides))
        return EagerResult(values, outputs.take_first_result())


def _template_of(
    args: Any, kwargs: Any, by_position: Mapping[int, Unpad]
) -> tuple[ArgumentTemplate, dict[int, Unpad], list[Any]]:
    """Give each argument that can change a slot. Also return each slot's `Unpad`, and its value."""
    positions = itertools.count()
    slots: dict[tuple[int, Unpad | None], Slot] = {}
    unpads: dict[int, Unpad] = {}
    values: list[Any] = []

    def slot(leaf: Any) -> Any:
        unpad = by_position.get(next(positions))
        if unpad is None and isinstance(leaf, _CONSTANTS):
            return leaf
        if (key := (id(leaf), unpad)) not in slots:  # A tensor that is passed twice stays one.
            slots[key] = Slot(len(values))
            if unpad is not None:
                unpads[len(values)] = unpad
            values.append(leaf)
        return slots[key]

    return ArgumentTemplate(*map_leaves(slot, (args, kwargs))), unpads, values


def _unpadding_body(
    function: Callable[..., Any],
    template: ArgumentTemplate,
    unpads: Mapping[int, Unpad],
    outputs: CallOutputs,
    output_dims: Sequence[PaddedDims | None],
) -> Body:
    """Return a body that unpads the arguments, and then calls `function`.

    The body takes the real token count, and then the value of each slot.
    """
    refilled = [slot for slot, x in unpads.items() if isinstance(x, PaddedDims) and x.refills]
    bodies: dict[Hashable, Body] = {}
    axes = [*{axis for x in output_dims if x for _, size in x.dims for axis in size.axes}]
    # Counts that give results of the same shapes share a body.
    key_of: Any = operator.itemgetter(*axes) if axes else len

    def first_body(counts: Counts, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
        # The first result sets the specs, but its token dims must still have the real sizes.
        outputs.observe(result := function(*args, **kwargs), (args, kwargs))
        return outputs.unpadded(output_dims, counts).check(result, (args, kwargs))

    def body_for(counts: Counts) -> Body:
        if not outputs.is_known:
            return functools.partial(first_body, counts)
        if len(bodies) >= _MAX_COUNTS_KEPT:
            del bodies[next(iter(bodies))]
        checked = outputs.unpadded(output_dims, counts).checked(function)
        return bodies.setdefault(key_of(counts), checked)

    def body(counts: Counts, *padded: Any) -> Sequence[Any]:
        real = list(padded)
        for slot, unpad in unpads.items():
            real[slot] = unpad.real(padded[slot], counts)
        args, kwargs = template.filled(real)
        results = (bodies.get(key_of(counts)) or body_for(counts))(*args, **kwargs)
        for slot in refilled:
            if real[slot] is not padded[slot]:
                copy_padded(padded[slot], real[slot].clone())
        return results

    return body
