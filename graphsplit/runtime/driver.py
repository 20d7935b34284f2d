"""Choose each call's bucket and kind of graphs, and fall back if the runner cannot serve it.

The fallbacks run in one order: a full graph, then piecewise graphs, then no graphs.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.errors import NOT_CAPTURING, Reason
from graphsplit.events import (
    CallStarted,
    EventStream,
    FellBack,
    Noticed,
    PaddingDecided,
    RanWithoutGraphs,
    warn,
)
from graphsplit.padding.plan import NOT_PADDING, Counts, Padding
from graphsplit.runtime.cache import RecordingCache
from graphsplit.runtime.call import CallSpec, FlatCall
from graphsplit.runtime.devices import NO_GRAPHS, graph_device, has_graphs
from graphsplit.runtime.full_graph import NOT_IN_FULL_GRAPH, MetadataReads
from graphsplit.runtime.runner import Outcome, Runner, WarmupResult

_NO_BUCKET_FITS = Reason(
    "the call has more tokens than the largest capture size.",
    'add a larger size to "capture_sizes", if such calls are bound by launches.',
)
_NONE_ASKED_FOR = Reason(
    'the call asks for no graphs, by `graphs="none"` or by `use_graphs("none")`.',
    "leave that out.",
)
_NO_SIZES = Reason(
    'the "capture_sizes" option is not set, so each exact shape is recorded on its second call.',
    'if the token count varies, set "capture_sizes", for instance to [1, 2, 4, 8, 16, 32].',
)
_NO_TOKEN_DIM = Reason(
    "no argument has a token dim that can be padded.",
    'pass the tokens as a tensor that the model only reads, and name its dim in "token_dims".',
)
_ONE_TOKEN = Reason("a call of one token is recorded at its own size.", "none is needed.")


def decide_padding(
    options: Options,
    obstacle: Reason | None,
    counts: Counts | None,
    pad: Callable[[Counts, Counts], object],
) -> PaddingDecided:
    """Return what `Driver.run` will decide for such a call. `pad` acts as `FlatCall.pad` does."""
    if obstacle is not None or not options.capture_sizes:
        return PaddingDecided(counts, reason=obstacle or _NO_SIZES)
    if counts is None:
        return PaddingDecided(None, reason=_NO_TOKEN_DIM)
    if (bucket := options.bucket_for(counts)) is None:
        return PaddingDecided(counts, reason=_NO_BUCKET_FITS)
    if max(counts) <= 1:
        return PaddingDecided(counts, reason=_ONE_TOKEN)
    padding = pad(counts, bucket) or _NO_TOKEN_DIM
    if isinstance(padding, Reason):
        return PaddingDecided(counts, reason=padding)
    return PaddingDecided(counts, padding.bucket if isinstance(padding, Padding) else bucket)


class Driver:
    """The entry for the calls of one model, or of one graph that Dynamo has traced.

    A driver serves one device, and owns the cache of its recordings.
    """

    def __init__(
        self, options: Options, device: torch.device, events: EventStream, borrower: Hashable | None
    ) -> None:
        """With a `borrower`, outputs are not cloned, but stay in a pool of that name."""
        self._options, self._events = options, events
        self.cache = RecordingCache(options.recording_limit)
        self._runner = None
        if has_graphs(device, options.simulate):
            on_device = graph_device(device, options.simulate)
            self._runner = Runner(on_device, self.cache, borrower, events)
        self._metadata = MetadataReads(options)
        self._warned: set[Reason] = set()

    def run(self, call: FlatCall) -> Sequence[Any]:
        """Return the call's results. The call takes effect exactly once, however it runs."""
        graphs, runner = graphs_for_call(self._options), self._runner
        if runner is None or graphs == "none":
            self._events.emit(CallStarted())
            self._events.emit(RanWithoutGraphs(_NONE_ASKED_FOR if graphs == "none" else NO_GRAPHS))
            return call.run_eagerly()

        has_buckets = self._options.capture_sizes and call.obstacle is None
        counts = call.token_counts() if has_buckets else None
        self._events.emit(CallStarted(self.cache, math.prod(counts) if counts else None))
        if call.obstacle is not None:
            self._fall_back(call.obstacle)
            return call.run_eagerly()
        bucket = padding = None
        if counts is not None:
            if (bucket := self._options.bucket_for(counts)) is None:
                # This is usual, so it gets no warning.
                self._events.emit(FellBack(_NO_BUCKET_FITS))
                return call.run_eagerly()
            padding = self._pad(call, counts, bucket)
            if padding is None and bucket != counts:
                bucket = None

        has_fallen_back = False
        for is_full_graph in (True, False) if graphs == "full" else (False,):
            metadata = self._metadata.flatten(call.modules(), padding) if is_full_graph else None
            if isinstance(metadata, Reason):
                outcome: Outcome = metadata
            else:
                outcome = runner.run(spec := CallSpec(call, bucket, padding, metadata))
            if isinstance(outcome, list):
                return outcome
            if isinstance(outcome, WarmupResult):
                self._after_warmup(runner, spec, outcome)
                return outcome.results
            if outcome is not None:
                self._fall_back(outcome, is_first=not has_fallen_back)
                has_fallen_back = True
        return call.run_eagerly()

    def _pad(self, call: FlatCall, counts: Counts, bucket: Counts) -> Padding | None:
        padding = call.pad(counts, bucket)
        if isinstance(padding, Reason):
            self._warn_once(padding, NOT_PADDING)
            return None
        return padding

    def _after_warmup(self, runner: Runner, spec: CallSpec, result: WarmupResult) -> None:
        """Warn of what a warm-up run has found. If the call can be padded, prepare its bucket."""
        call, run = spec.call, result.run
        self._warn_once(result.hazard, NOT_CAPTURING)
        entry = result.entry if spec.padding is None and self._options.capture_sizes else None
        self._warn_once(call.after_warmup(run, entry), NOT_PADDING)
        for reason in run.left_out:
            self._warn_once(reason, NOT_IN_FULL_GRAPH)

        if entry is None or (counts := call.token_counts()) is None:
            return
        bucket = self._options.bucket_for(counts)
        padding = self._pad(call, counts, bucket) if bucket else None
        if padding is None or spec.metadata is not None:
            return
        # torch's own kernels need no warm-up run at each size.
        if bucket == counts or not (padding.plan.trusts_an_op or run.tracer.runs_compiled_code):
            runner.skip_warmup(CallSpec(call, bucket, padding), like=entry)

    def _fall_back(self, reason: Reason, *, is_first: bool = True) -> None:
        self._events.emit(FellBack(reason, is_first=is_first))
        self._warn_once(reason, NOT_CAPTURING)

    def _warn_once(self, reason: Reason | None, headline: str) -> None:
        if reason is not None and reason not in self._warned:
            self._warned.add(reason)
            self._events.emit(Noticed(reason, headline))
            warn(reason.message(headline))
