"""The description of one call: a mode supplies a `FlatCall`, and the driver makes a `CallSpec`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from graphsplit.errors import Reason
from graphsplit.guards.flatten import Hidden
from graphsplit.padding.plan import Counts, Padding
from graphsplit.runtime.cache import CacheEntry
from graphsplit.runtime.executor import CheckedRun, WarmupRun
from graphsplit.runtime.full_graph import MetadataInputs
from graphsplit.runtime.output_specs import ResultMismatchError


class FlatCall(ABC):
    """One call, flattened to a list of inputs. Each mode has its own subclass."""

    inputs: Sequence[Any]
    obstacle: Reason | None = None
    """Why the call cannot have graphs, where its arguments alone show that."""
    parameters: Sequence[int] = ()
    """The positions of the inputs that tell apart modules which share their compiled code."""
    hidden: Hidden | None = None
    """The attributes that only code between graphs uses, and that no guard covers."""

    @abstractmethod
    def key(self, padding: Padding | None, is_full_graph: bool) -> Hashable:
        """Return a key that is equal for two calls only if one tape can serve both.

        The runner adds the addresses of the static inputs, and the state outside the model.
        """

    @abstractmethod
    def static_inputs(self) -> Sequence[int]:
        """Return the positions of the inputs that graphs use in place. The others are copied."""

    @abstractmethod
    def mutated_inputs(self, padding: Padding | None) -> Sequence[int]:
        """Return the positions of the known mutated inputs. A warm-up run may find more."""

    def modules(self) -> Sequence[nn.Module]:
        """Return the modules that only split points read, which a full graph must guard too."""
        return ()

    @abstractmethod
    def token_counts(self) -> Counts | None:
        """Return the token counts, or None if they are unknown. Only bucketing asks for them."""

    @abstractmethod
    def pad(self, counts: Counts, bucket: Counts) -> Padding | Reason | None:
        """Return the call's padding, or why it has none. With None, it silently runs unpadded."""

    @abstractmethod
    def run(
        self, executor: CheckedRun, inputs: Sequence[Any], padding: Padding | None
    ) -> Sequence[Any]:
        """Run the model and hand its work to `executor`, a `WarmupRun` or a `Recorder`.

        `inputs` are the executor's values for the inputs. With `padding`, the real count follows.
        """

    @abstractmethod
    def run_eagerly(self) -> Sequence[Any]:
        """Return the same results as `run`, without graphs."""

    @property
    def is_stale(self) -> bool:
        """Whether another thread has moved the cuts since this call was flattened."""
        return False

    def note_mismatch(self, error: ResultMismatchError) -> None:
        """Learn from a result that was not as recorded, while the device is still locked."""
        return

    def adapt(self, run: WarmupRun, *, is_last_chance: bool) -> bool:
        """Move the cuts to avoid a warm-up run's hazards. Return whether another run must follow.

        If this `is_last_chance` and the answer is no, such calls will run without graphs.
        """
        return False

    def after_warmup(self, run: WarmupRun, entry: CacheEntry | None) -> Reason | None:
        """Learn from a warm-up run, and return why later calls will not be padded, if so.

        `entry` is given only if the run was unpadded and found no hazard.
        """
        return None


class CallSpec:
    """A call with the driver's choices made: its bucket, its padding and its kind of graphs."""

    __slots__ = ("bucket", "call", "inputs", "key", "metadata", "padding")

    def __init__(
        self,
        call: FlatCall,
        bucket: Counts | None,
        padding: Padding | None,
        metadata: MetadataInputs | None = None,
    ) -> None:
        """With `metadata`, the call gets one full graph. Without, it gets piecewise graphs."""
        self.call, self.bucket, self.padding, self.metadata = call, bucket, padding, metadata
        self.inputs: Sequence[Any] = (
            call.inputs if padding is None else [*padding.inputs, padding.counts]
        )
        self.key = call.key(padding, metadata is not None)
        if metadata is not None:
            self.inputs = [*self.inputs, *metadata.inputs]
            self.key = self.key, metadata.key

    def new_entry(self) -> CacheEntry:
        """Return a cache entry that knows the call's static and mutated inputs."""
        static = [*self.call.static_inputs()]
        if self.metadata is not None:
            static += [self._metadata_start + index for index in self.metadata.static_inputs()]
        entry = CacheEntry()
        entry.add_static_inputs(self.inputs, static, self.call.mutated_inputs(self.padding))
        return entry

    def parameter_addresses(self) -> tuple[int, ...]:
        return tuple(self.inputs[index].data_ptr() for index in self.call.parameters)

    def run(self, executor: CheckedRun, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run the call on `inputs`, which stand for `self.inputs`."""
        values, start = executor.inputs(inputs), self._metadata_start
        metadata, padding = self.metadata, self.padding
        with metadata.installed(executor, values[start:]) if metadata else nullcontext():
            plan = padding and padding.plan
            if padding and plan and (plan.trusts_an_op or plan.masks_keys or metadata):
                _share_token_count(executor, values[start - 1], len(padding.counts))
            return self.call.run(executor, values[:start], padding)

    @property
    def _metadata_start(self) -> int:
        return len(self.call.inputs) + (self.padding is not None)


def _share_token_count(executor: CheckedRun, counts: Any, axis_count: int) -> None:
    """Update `graphsplit.token_count()` on every call, for the ops that get padding rows."""

    def allocate() -> list[Tensor]:
        shape = (axis_count,) if axis_count > 1 else ()
        return [torch.empty(shape, dtype=torch.int32, device=executor.device.device)]

    def fill(element: Tensor, axis: int, counts: Counts) -> Sequence[Any]:
        element.fill_(counts[axis])
        return ()

    (buffer,) = executor.setup(allocate, (), {})
    for axis, element in enumerate(buffer.view(-1)):
        executor.eager(fill, (element, axis, counts), {})
    executor.scope.token_count = executor.place(buffer)
