"""Run each call of a decoder stack: as one full graph, as piecewise ones, or as the model's own."""

import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import graphsplit
from graphsplit.adapters import Host, Report, Uncaptured
from graphsplit.transformers import kernels, ops
from graphsplit.transformers.calls import TOKEN_DIMS, Arguments, Call
from graphsplit.transformers.fitting import Fitting
from graphsplit.transformers.leases import is_lending, lease_for
from graphsplit.transformers.misfit import MisfitError
from graphsplit.transformers.probe import Fit
from graphsplit.transformers.shadow import Shadow
from graphsplit.transformers.sites import AttentionSite, DeltaRuleSite, MixerSite, RotarySite
from graphsplit.transformers.step import Step
from graphsplit.transformers.storage import Storage

# Small counts are bound by launches, so their padding is free. From 512 on it is at most a quarter.
CAPTURE_SIZES = (
    *(8, 64, 128, 256, 384, 512),
    *(power * quarters // 4 for power in (512, 1024, 2048, 4096) for quarters in (5, 6, 7, 8)),
)
_OPS = {
    AttentionSite: [ops.attention],
    DeltaRuleSite: [ops.causal_conv1d, ops.gated_delta_rule],
    MixerSite: [ops.mixer],
    RotarySite: [ops.rotary],
}

turn = threading.RLock()
"""Steps take turns, so that no thread waits out another's compilation and then falls back."""
reports: ContextVar[list[Report] | None] = ContextVar("reports", default=None)
"""Set by `explain`, whose call is described and not captured."""


class Stack:
    def __init__(self, decoder: Any, host: Host, *, has_head: bool) -> None:
        self._decoder, self._host = decoder, host
        self._arguments = Arguments(decoder, has_head=has_head)
        self._fitting = Fitting(decoder, self._arguments, host)
        self._unfit_form: Hashable = None
        """That of the last call, if the model was why it did not fit."""
        self._shadow: Shadow | None = None
        self._fast: Any = None
        """The wrapper of that shadow."""
        self._idle: list[Storage] = []

    def drop_recordings(self) -> None:
        with turn:
            self._idle = []
            if self._fast is not None:
                graphsplit.drop_recordings(self._fast)

    def may_fit(self) -> bool:
        """False once the user has been told that it does not, or if it has the user's own cuts."""
        with turn:
            try:
                shadow = self._fitting.shadow()
                if self._unfit_form is not None:
                    shadow.watch.refuse_hooks()
            except MisfitError:
                return self._unfit_form is None
            return not (
                self._fitting.users_cut(shadow) or self._fitting.has_failed(self._unfit_form)
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.count(self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        call = None
        try:
            call = self._arguments.parse(args, kwargs)
            with turn:
                self._unfit_form = call.form
                shadow = self._fitting.shadow()
                fit = self._fitting.fit(shadow, call)
                self._unfit_form = None
                return self._output(call, fit, self._step(call, shadow, fit))
        except MisfitError as misfit:
            if (found := reports.get()) is not None:
                found.append(Report([Uncaptured(misfit.reason.cause, None)], [], 0))
            # The arguments of a model that does not fit are no news.
            is_known = call is None and self._unfit_form is not None
            self._host.fall_back(misfit.reason, quietly=misfit.quietly or is_known)
        return self._decoder.forward(*args, **kwargs)

    def _output(self, call: Call, fit: Fit, flat: Tensor) -> Any:
        cache = {fit.cache_key: call.cache} if fit.cache_key else {}
        hidden_states = flat.view(call.batch, call.length, *flat.shape[2:])
        output = fit.output_class(last_hidden_state=hidden_states, **cache)
        return output if call.return_dict else output.to_tuple()

    def _step(self, call: Call, shadow: Shadow, fit: Fit) -> Tensor:
        is_first = shadow is not self._shadow
        if is_first:
            self._shadow, self._fast, self._idle = shadow, self._wrap(shadow, fit), []
        given, graphs, found = fit.flat_arguments(call), self._host.chosen_graphs(), reports.get()
        may_lease = (
            fit.suits_kernels
            and graphs in (None, "full")
            and self._host.has_graphs(call.device)
            and not torch.is_autocast_enabled(call.device.type)  # Keys and queries may then differ.
        )
        lease = lease_for(call, fit.sites, self._idle) if may_lease else None
        if lease:
            step: Any = lease.decode
        else:
            step = Step(
                call, fit.sites, self._decoder.config, shadow.watch.weight, fit.suits_kernels
            )
        graphs = "full" if lease else "none" if graphs == "none" else "piecewise"
        will_decode = is_first and may_lease and is_lending()
        with (
            _compiling_kernel(fit, call.device) if will_decode else nullcontext(),
            graphsplit.metadata(graphsplit_step=step),
            graphsplit.use_graphs(graphs),
        ):
            if found is not None:
                found.append(graphsplit.explain(self._fast, **given))
                raise ExplainedError
            hidden_states = self._fast(**given)
        if lease:
            lease.advance()
        return hidden_states

    def _wrap(self, shadow: Shadow, fit: Fit) -> Any:
        kinds = dict.fromkeys(map(type, fit.sites.values()))
        options = {
            **self._host.options,
            "graphs": "piecewise",
            "split_ops": [op for kind in kinds for op in _OPS[kind]],
            "capture_sizes": self._host.capture_sizes or CAPTURE_SIZES,
            "token_dims": TOKEN_DIMS | {"slots": 1, "real_tokens": 1},
        }
        return graphsplit.wrap(shadow.flat, self._host.mode, **options)


@contextmanager
def _compiling_kernel(fit: Fit, device: torch.device) -> Iterator[None]:
    """Triton takes about two seconds over the decode kernel, mostly without Python's lock."""

    def launch(args: Any, kwargs: Any) -> None:
        kernels.for_device("decode_attention", device)(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool:
        if fit.kernel_call and kernels.run_on(device):
            pool.submit(launch, *fit.kernel_call)  # If it fails, so will the first real launch.
        yield


class ExplainedError(Exception):
    """It ends a call of `explain` after the stack, whose result `explain` does not hand out."""
