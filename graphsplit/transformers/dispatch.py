"""Choose how each call of a decoder runs, from what the probe has found for such calls."""

import sys
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import graphsplit
from graphsplit.adapters import AdapterHost, Reason, Report, Uncaptured, call_to_repeat
from graphsplit.transformers import kernels, ops
from graphsplit.transformers.calls import TOKEN_DIMS, DecoderCall, DecoderCallParser
from graphsplit.transformers.errors import ExplainedError, UnsupportedError
from graphsplit.transformers.patched_decoder import PatchedDecoder
from graphsplit.transformers.probe import SMALLEST_PROBE, ProbeResult, probe
from graphsplit.transformers.sequence import (
    BoundStep,
    NotAheadError,
    StepSequence,
    current_sequence,
)
from graphsplit.transformers.sites import AttentionSite, DeltaRuleSite, MixerSite, RotarySite
from graphsplit.transformers.static_buffers import StaticBuffers, binding_for, is_binding_caches
from graphsplit.transformers.steps import PiecewiseStep

# Small counts are bound by launches, so their padding is free. From 512 on it is at most a quarter.
CAPTURE_SIZES = (
    *(8, 16, 64, 128, 256, 384, 512),
    *(power * quarters // 4 for power in (512, 1024, 2048, 4096) for quarters in (5, 6, 7, 8)),
)
_OPS = {
    AttentionSite: [ops.attention],
    DeltaRuleSite: [ops.causal_conv1d, ops.gated_delta_rule],
    MixerSite: [ops.mixer],
    RotarySite: [ops.rotary],
}

step_lock = threading.RLock()
"""The lock on each step, so that no thread waits out another's compilation and then falls back."""
reports: ContextVar[list[Report] | None] = ContextVar("reports", default=None)
"""The list that `explain` sets to collect its report. Its call is described and not captured."""

_MAX_CHANGES_IN_A_ROW = 2


class DecoderDispatcher:
    """Runs each call of a decoder as a full graph, as piecewise graphs or as the model's code."""

    def __init__(self, decoder: Any, host: AdapterHost, *, has_head: bool) -> None:
        self._decoder, self._host = decoder, host
        self._parser = DecoderCallParser(decoder, has_head=has_head)
        self._probes = ProbeCache(decoder, self._parser, host)
        self._failed_signature: Hashable = None
        """The signature of the last call, if it fell back because of the model."""
        self._patched: PatchedDecoder | None = None
        self._fast: Any = None
        """The wrapper of the patched decoder."""
        self._idle: list[StaticBuffers] = []

    def drop_recordings(self) -> None:
        with step_lock:
            self._idle = []
            if self._fast is not None:
                graphsplit.drop_recordings(self._fast)

    def may_be_supported(self) -> bool:
        """Return False if the decoder is known to be unsupported, or has a user's split point."""
        with step_lock:
            try:
                patched = self._probes.patched()
                if self._failed_signature is not None:
                    patched.guard.refuse_hooks()
            except UnsupportedError:
                return self._failed_signature is None
            return not (
                self._probes.users_split_point(patched)
                or self._probes.has_failed(self._failed_signature)
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.count(self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        call, sequence = None, current_sequence.get()
        try:
            if sequence and (output := self._repeated(args, kwargs, sequence)) is not None:
                return output
            call = self._parser.parse(args, kwargs)
            with step_lock:
                self._failed_signature = call.signature
                patched = self._probes.patched()
                probed = self._probes.result_for(patched, call)
                self._failed_signature = None
                return self._output(call, probed, self._step(call, patched, probed, sequence))
        except UnsupportedError as error:
            _end_run_of_steps(sequence)
            if (found := reports.get()) is not None:
                found.append(Report([Uncaptured(error.reason.cause, None)], [], 0))
            # Once the model itself has been reported as unsupported, its arguments need no warning.
            is_known = call is None and self._failed_signature is not None
            self._host.fall_back(error.reason, quietly=error.quietly or is_known)
        return self._decoder.forward(*args, **kwargs)

    def _output(self, call: DecoderCall, probed: ProbeResult, flat: Tensor) -> Any:
        cache = {probed.cache_key: call.cache} if probed.cache_key else {}
        hidden_states = flat.view(call.batch, call.length, *flat.shape[2:])
        output = probed.output_class(last_hidden_state=hidden_states, **cache)
        return output if call.return_dict else output.to_tuple()

    def _repeated(self, args: Any, kwargs: Any, sequence: StepSequence) -> Any:
        """Repeat the sequence's last replay, and return its output, or None if it cannot serve."""
        last = sequence.last
        if not (last and last.repeater and last.dispatcher is self):
            return None
        if (call := last.call.followed_by(self._parser.keywords_of(args, kwargs))) is None:
            return None
        with step_lock:
            binding = binding_for(call, last.probed.sites, self._idle)
            if binding is not last.binding or binding.decode is not last.decode:
                return None
            with graphsplit.metadata(graphsplit_step=last.decode):
                hidden_states = last.repeater(last.probed.flat_arguments(call))
        if hidden_states is None:
            return None
        if not sequence.is_ahead:
            binding.advance()
        return self._output(call, last.probed, hidden_states)

    def _step(
        self,
        call: DecoderCall,
        patched: PatchedDecoder,
        probed: ProbeResult,
        sequence: StepSequence | None,
    ) -> Tensor:
        is_first = patched is not self._patched
        if is_first:
            self._patched, self._fast, self._idle = patched, self._wrap(patched, probed), []
        given = probed.flat_arguments(call)
        graphs, found = self._host.chosen_graphs(), reports.get()
        may_bind = (
            probed.supports_kernels
            and graphs in (None, "full")
            and self._host.has_graphs(call.device)
            and not torch.is_autocast_enabled(call.device.type)  # Keys and queries may then differ.
        )
        binding = binding_for(call, probed.sites, self._idle) if may_bind else None
        # A layer of the user's may do things that a dropped or an unguarded step would show.
        if not binding or patched.guard.has_users_code:
            _end_run_of_steps(sequence)
            sequence = None
        if binding:
            step: Any = binding.decode
        else:
            step = PiecewiseStep(
                call,
                probed.sites,
                self._decoder.config,
                patched.guard.weight,
                probed.supports_kernels,
            )
        graphs = "full" if binding else "none" if graphs == "none" else "piecewise"
        will_decode = is_first and may_bind and is_binding_caches()
        with (
            _compiling_kernel(probed, call.device) if will_decode else nullcontext(),
            graphsplit.metadata(graphsplit_step=step),
            graphsplit.use_graphs(graphs),
        ):
            if found is not None:
                found.append(graphsplit.explain(self._fast, **given))
                raise ExplainedError
            if sequence and sequence.is_sealed and self._host.mode == "compiled":
                hidden_states, repeater = call_to_repeat(self._fast, given)
            else:
                hidden_states, repeater = self._fast(**given), None
        if binding and sequence:
            positions = getattr(self._decoder.config, "max_position_embeddings", None)
            sequence.last = BoundStep(self, call, probed, binding, step, positions, repeater)
        if binding and not (sequence and sequence.is_ahead):
            binding.advance()
        return hidden_states

    def _wrap(self, patched: PatchedDecoder, probed: ProbeResult) -> Any:
        kinds = dict.fromkeys(map(type, probed.sites.values()))
        options = {
            **self._host.options,
            "graphs": "piecewise",
            "split_ops": [op for kind in kinds for op in _OPS[kind]],
            "capture_sizes": self._host.capture_sizes or CAPTURE_SIZES,
            "token_dims": TOKEN_DIMS | {"slots": 1, "real_tokens": 1},
        }
        return graphsplit.wrap(patched.flat, self._host.mode, **options)


def _end_run_of_steps(sequence: StepSequence | None) -> None:
    """Note that this step can be neither repeated nor dropped. Refuse it if it runs ahead."""
    if sequence is not None:
        if sequence.last is not None:
            sequence.last.binding.catch_up()
        sequence.last = None
        if sequence.is_ahead:
            raise NotAheadError from None


@contextmanager
def _compiling_kernel(probed: ProbeResult, device: torch.device) -> Iterator[None]:
    """Compile the decode kernel in a thread, while the block runs.

    Triton takes about two seconds over it, mostly without holding the GIL.
    """

    def launch(args: Any, kwargs: Any) -> None:
        kernels.for_device("decode_attention", device)(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool:
        if probed.kernel_call and kernels.run_on(device):
            pool.submit(launch, *probed.kernel_call)  # If it fails, so will the first real launch.
        yield


class ProbeCache:
    """Keeps the patched decoder up to date, with the probe's result for each call signature.

    Its methods raise UnsupportedError.
    """

    def __init__(self, decoder: Any, parser: DecoderCallParser, host: AdapterHost) -> None:
        self._decoder, self._parser, self._host = decoder, parser, host
        self._patched: PatchedDecoder | None = None
        self._found: dict[Hashable, ProbeResult | Reason] = {}
        self._probed_sizes: dict[Hashable, tuple[int, int]] = {}
        """The most tokens, and the longest prompt, that each signature was probed with."""
        self._users_split_points: dict[Hashable, list[str]] = {}
        self._changes = 0
        """The number of consecutive probes that have changed the model's attributes."""

    def patched(self) -> PatchedDecoder:
        """Return the patched decoder, which is rebuilt if the model has changed."""
        if self._changes >= _MAX_CHANGES_IN_A_ROW:
            raise UnsupportedError("its layers change their own attributes on every call.")
        if self._patched is None or self._patched.guard.needs_new_copy():
            device = next(self._decoder.parameters()).device
            # The reference of the experts' kernel is for simulation: it is too slow for a real run.
            replaces = kernels.run_on(device) or bool(self._host.options.get("simulate"))
            self._patched = PatchedDecoder(self._decoder, self._parser, replaces_experts=replaces)
            self._found, self._users_split_points = {}, {}
        elif self._patched.guard.needs_new_probe():
            self._found, self._users_split_points = {}, {}
        return self._patched

    def users_split_point(self, patched: PatchedDecoder) -> str | None:
        """Return the name of a split point of the user's in the decoder, if there is one.

        Such a split point must run on each call, and see that call's own shapes.
        """
        if (marks := self._host.marks()) not in self._users_split_points:
            ids = torch.ones(1, 2, dtype=torch.long, device=patched.guard.weight.device)
            found = self._host.users_split_points(self._decoder, {"input_ids": ids})
            self._users_split_points = {marks: found}
        return next(iter(self._users_split_points[marks]), None)

    def has_failed(self, signature: Hashable) -> bool:
        return isinstance(self._found.get(signature), Reason)

    def result_for(self, patched: PatchedDecoder, call: DecoderCall) -> ProbeResult:
        """Return the probe's result for this call, and run the probe first if it is needed."""
        patched.guard.refuse_hooks()
        if name := self.users_split_point(patched):
            raise UnsupportedError(f"it has a split point of its own, {name}.")
        signature, shape = call.signature, self._shape_to_probe(patched, call)
        tokens, length = (
            self._probed_sizes.get(signature, (0, 0)) if signature in self._found else (0, 0)
        )
        if not self.has_failed(signature) and (shape[0] * shape[1] > tokens or shape[1] > length):
            self._found[signature] = self._probe(patched, call, shape)
            self._probed_sizes[signature] = max(shape[0] * shape[1], tokens), max(shape[1], length)
        if isinstance(found := self._found[signature], Reason):
            raise UnsupportedError(found.cause, found.fix)
        return found

    def _shape_to_probe(self, patched: PatchedDecoder, call: DecoderCall) -> tuple[int, int]:
        """Return the batch size and length to probe with.

        A layer of the user's may act differently past some length, which a flattened batch reaches
        sooner.
        """
        if call.batch == 1 or not patched.guard.has_users_code:
            return SMALLEST_PROBE
        positions = getattr(self._decoder.config, "max_position_embeddings", None) or sys.maxsize
        return call.batch, min(max(call.length, SMALLEST_PROBE[1]), positions - 1)

    def _probe(
        self, patched: PatchedDecoder, call: DecoderCall, shape: tuple[int, int]
    ) -> ProbeResult | Reason:
        try:
            found: ProbeResult | Reason = probe(self._decoder, patched, self._parser, call, shape)
        except UnsupportedError as error:
            found = error.reason
        has_changed = patched.guard.needs_new_copy() or patched.guard.needs_new_probe()
        self._changes = self._changes + 1 if has_changed else 0
        if has_changed:  # A first call may only have set something up.
            cause = "its first call has changed its layers' attributes."
            raise UnsupportedError(cause, "call it again.", quietly=True)
        return found
