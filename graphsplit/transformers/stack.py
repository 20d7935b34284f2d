"""Run each call of a decoder stack: as one full graph, as piecewise ones, or as the model's own."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import graphsplit
from graphsplit.adapters import Host, Reason, Report, Uncaptured
from graphsplit.transformers import kernels, ops
from graphsplit.transformers.calls import TOKEN_DIMS, Arguments, Call
from graphsplit.transformers.leases import is_lending, lease_for
from graphsplit.transformers.misfit import MisfitError
from graphsplit.transformers.probe import Fit, probe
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
_MAX_CHANGES_IN_A_ROW = 2

turn = threading.RLock()
"""Steps take turns, so that no thread waits out another's compilation and then falls back."""
reports: ContextVar[list[Report] | None] = ContextVar("reports", default=None)
"""Set by `explain`, whose call is described and not captured."""


class Stack:
    def __init__(self, decoder: Any, host: Host, *, has_head: bool) -> None:
        self._decoder, self._host = decoder, host
        self.arguments = Arguments(decoder, has_head=has_head)
        self._has_misfit = False
        """The model, and not an argument, was why the last call did not fit."""
        self._last_form: Hashable = None
        self._users_cuts: dict[Hashable, list[str]] = {}
        self._shadow: Shadow | None = None
        self._changes = 0
        self._forget()

    def _forget(self) -> None:
        self._fast: Any = None
        self._fits: dict[Hashable, Fit | Reason] = {}
        self._idle: list[Storage] = []

    def drop_recordings(self) -> None:
        with turn:
            self._idle, self._changes = [], 0
            if self._fast is not None:
                graphsplit.drop_recordings(self._fast)

    def may_fit(self) -> bool:
        """False once the user has been told that it does not, or if it has the user's own cuts."""
        with turn:
            if self._users_cut() is not None:
                return False
            if not self._has_misfit:
                return True
            try:
                self._current_shadow().refuse_hooks()
            except MisfitError:
                return False
            return not isinstance(self._fits.get(self._last_form), Reason)

    def _users_cut(self) -> str | None:
        """A split point of the user's must run on each call, and see that call's own shapes."""
        if (marks := self._host.marks()) not in self._users_cuts:
            ids = torch.ones(1, 2, dtype=torch.long, device=next(self._decoder.parameters()).device)
            found = self._host.users_split_points(self._decoder, {"input_ids": ids})
            self._users_cuts = {marks: found}
        return next(iter(self._users_cuts[marks]), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.count(self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        has_been_told = self._has_misfit
        try:
            call = self.arguments.parse(args, kwargs)
            if torch.is_grad_enabled():
                fix = "call the model under `torch.no_grad()`."
                raise MisfitError("gradients are enabled, and graphs are for inference.", fix)
            with turn:
                fit = self._fit_for(call)
                is_first = self._fast is None and is_lending()
                with _compiling_kernel(fit, call.device) if is_first else nullcontext():
                    hidden_states = self._step(call, fit)
        except MisfitError as misfit:
            if (found := reports.get()) is not None:
                found.append(Report([Uncaptured(misfit.reason.cause, None)], [], 0))
            self._host.fall_back(misfit.reason, quietly=misfit.quietly or has_been_told)
        else:
            cache = {fit.cache_key: call.cache} if fit.cache_key else {}
            output = fit.output_class(last_hidden_state=hidden_states, **cache)
            return output if call.return_dict else output.to_tuple()
        return self._decoder.forward(*args, **kwargs)

    def _fit_for(self, call: Call) -> Fit:
        self._has_misfit = True
        if name := self._users_cut():
            raise MisfitError(
                f"it has a split point of its own, {name}.", "reuse one `StaticCache`."
            )
        shadow = self._current_shadow()
        shadow.refuse_hooks()
        self._last_form = form = call.form, torch.is_autocast_enabled(call.device.type)
        if form not in self._fits:
            self._fits[form] = self._probe(shadow, call)
        if isinstance(fit := self._fits[form], Reason):
            raise MisfitError(fit.cause, fit.fix)
        self._has_misfit = False
        return fit

    def _current_shadow(self) -> Shadow:
        if self._changes >= _MAX_CHANGES_IN_A_ROW:
            raise MisfitError("its layers change their own attributes on every call.")
        if self._shadow is None or not self._shadow.is_current():
            self._forget()
            device = next(self._decoder.parameters()).device
            # The reference of the experts' kernel is for simulation: it is too slow for a real run.
            replaces = kernels.run_on(device) or bool(self._host.options.get("simulate"))
            self._shadow = Shadow(self._decoder, self.arguments, replaces_experts=replaces)
        return self._shadow

    def _probe(self, shadow: Shadow, call: Call) -> Fit | Reason:
        try:
            found: Fit | Reason = probe(self._decoder, shadow, self.arguments, call)
        except MisfitError as misfit:
            found = misfit.reason
        self._changes = 0 if shadow.is_current() else self._changes + 1
        if self._changes:
            self._has_misfit = False
            cause = "its first call has changed its layers' attributes."
            raise MisfitError(cause, "call it again.", quietly=True)
        return found

    def _step(self, call: Call, fit: Fit) -> Tensor:
        assert self._shadow is not None
        host, given = self._host, fit.flat_arguments(call)
        graphs, found = host.chosen_graphs(), reports.get()
        lease = None
        is_cast = torch.is_autocast_enabled(call.device.type)  # Keys and queries may then differ.
        wants_full = graphs in (None, "full") and host.has_graphs(call.device) and found is None
        if wants_full and fit.suits_kernels and not is_cast:
            lease = lease_for(call, fit.sites, self._idle)
        config, like = self._decoder.config, self._shadow.weight
        step = lease.decode if lease else Step(call, fit.sites, config, like, fit.suits_kernels)
        graphs = "full" if lease else "none" if graphs == "none" else "piecewise"
        run = self._wrapped(fit) if found is None else self._explained(fit, found)
        with graphsplit.metadata(graphsplit_step=step), graphsplit.use_graphs(graphs):
            hidden_states = run(**given)
        if lease:
            lease.advance()
        return hidden_states.view(call.batch, call.length, *hidden_states.shape[2:])

    def _wrapped(self, fit: Fit) -> Any:
        if self._fast is None:
            assert self._shadow is not None
            kinds = dict.fromkeys(map(type, fit.sites.values()))
            options = {
                **self._host.options,
                "graphs": "piecewise",
                "split_ops": [op for kind in kinds for op in _OPS[kind]],
                "capture_sizes": self._host.capture_sizes or CAPTURE_SIZES,
                "token_dims": TOKEN_DIMS | {"slots": 1, "real_tokens": 1},
            }
            self._fast = graphsplit.wrap(self._shadow.flat, self._host.mode, **options)
        return self._fast

    def _explained(self, fit: Fit, found: list[Report]) -> Callable[..., Tensor]:
        def run(**given: Any) -> Tensor:
            found.append(graphsplit.explain(self._wrapped(fit), **given))
            raise ExplainedError

        return run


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
