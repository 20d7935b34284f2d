"""Run an uncompiled model: find each call's key, its padding and its kind of graphs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from graphsplit import _torch
from graphsplit.base.counters import count_call, progress
from graphsplit.base.global_modes import settings_key, users_modes
from graphsplit.base.source import calling_line
from graphsplit.breakable.dump import ModelDump
from graphsplit.breakable.forward import Findings, Forward
from graphsplit.breakable.model import Model, ModelCall
from graphsplit.breakable.plans import Plans
from graphsplit.declarations import registry
from graphsplit.declarations.context import graphs_for_call
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.errors import Reason
from graphsplit.padding.arguments import TokenArguments
from graphsplit.padding.symbols import NOT_IN_FULL_GRAPH, NOT_PADDING, WRITES_TOKENS
from graphsplit.runtime.devices import NO_GRAPHS, graph_device, has_graphs
from graphsplit.runtime.full import UNUSUAL_TENSOR, FullGraphs
from graphsplit.runtime.journal import Journal
from graphsplit.runtime.runner import PAST_THE_SIZES, Runner
from graphsplit.watching import hazards

_MAX_REMEMBERED = 16384


class Breakable:
    def __init__(
        self, function: Callable[..., Any], options: Options, arguments: TokenArguments
    ) -> None:
        self._dump = ModelDump(function, options) if options.dump_dir else None
        self._model = Model(function, options, arguments, self._dump)
        self._runners: dict[torch.device, Runner] = {}
        self._has_run = False
        self._full = FullGraphs(options)
        self._written: dict[Hashable, Sequence[int]] = {}
        self._plans: dict[Hashable, Plans] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        options = self._model.options
        graphs = graphs_for_call(options)
        count_call()
        call = ModelCall(self._model, args, kwargs)
        contents, device = call.contents, call.device
        if graphs == "none" or not has_graphs(device, options.simulate):
            progress.obstacle = NO_GRAPHS
            return call.run()[0][0]
        if (runner := self._runners.get(device)) is None:
            borrower = object() if options.borrow_outputs else None
            journal = self._dump.journal(device) if self._dump else Journal()
            runner = Runner(
                graph_device(device, options.simulate), options.recording_limit, borrower, journal
            )
            runner = self._runners.setdefault(device, runner)
        modes = users_modes()
        default_devices = (*map(_torch.default_device_of, modes),)
        if not contents.is_ordinary:
            results = runner.fall_back(UNUSUAL_TENSOR, call.run)
        elif None in default_devices:
            mode = modes[default_devices.index(None)]
            results = runner.fall_back(hazards.under_mode(mode, calling_line()), call.run)
        elif torch.is_grad_enabled() and any(
            call.inputs[i].requires_grad for i in contents.non_static
        ):
            results = runner.fall_back(hazards.GRADIENTS, call.run)
        else:
            settings = settings_key(), default_devices, registry.version, runner.drops
            results = self._run(runner, call, (contents.key, settings), graphs)
        return results[0][0]

    def _run(
        self, runner: Runner, call: ModelCall, structure: Hashable, graphs: str
    ) -> Sequence[Any]:
        options, inputs, forward, padding = self._model.options, call.inputs, None, None
        size = None
        # Until a real call has shown what the model writes to, nothing is padded.
        written = self._written.get(structure) if options.capture_sizes else None
        if written is not None and (found := call.tokens(written)):
            token_dims, count = found
            progress.token_count = count
            if (size := options.padded_size(count)) is None:
                return runner.fall_back(PAST_THE_SIZES, call.run, quietly=True)
            if forward := self._padded(runner, call, structure, token_dims, count, None):
                inputs, padding = [*inputs, count], (count, size)
            size = size if padding or size == count else None
        forward = forward or Forward(call, structure)

        if graphs == "full":
            piecewise = functools.partial(self._run, runner, call, structure, "piecewise")
            results = self._full.call(runner, forward, inputs, piecewise, size, padding)
        else:
            results = runner(forward, inputs, call.run, size)
        if forward.findings is not None:
            self._act_on(forward.findings, runner, call, structure, graphs)
        return results

    def _act_on(
        self, findings: Findings, runner: Runner, call: ModelCall, structure: Hashable, graphs: str
    ) -> None:
        options = self._model.options
        if not self._has_run:
            self._has_run = True
            warn_unmatched(options, findings.matched)
        for reason in findings.left_out:
            runner.say_once(reason, NOT_IN_FULL_GRAPH)
        if findings.path is None or (warmed := findings.trial.warmed) is None:
            return
        _remember(self._written, structure, findings.written)
        if (found := call.tokens(findings.written)) and (size := options.padded_size(found[1])):
            padded = self._padded(runner, call, structure, *found, findings)
            if padded is None or padded.plan is None or graphs == "full":
                return
            # torch's own kernels need no warming up at each size.
            if size == found[1] or not (padded.plan.trusts_an_op or findings.runs_compiled_code):
                runner.skip_trial(padded, call.inputs, warmed)

    def _padded(
        self,
        runner: Runner,
        call: ModelCall,
        structure: Hashable,
        token_dims: dict[int, int],
        count: int,
        findings: Findings | None,
    ) -> Forward | None:
        """With the `findings` of a trial at the exact size, a missing plan is made."""
        size = self._model.options.padded_size(count)
        if count < 2 or size is None:
            return None
        written = self._written.get(structure, ())
        if token_dims.keys() & {*written, *call.contents.static}:
            runner.say_once(Reason(*WRITES_TOKENS), NOT_PADDING)
            return None
        forward = Forward(call, structure, written, token_dims, size)
        if (plans := self._plans.get(forward.without_size)) is None:
            _remember(self._plans, forward.without_size, plans := Plans())
        verdict = plans.find(count, size)
        if verdict is None and findings is not None:
            verdict = plans.add(call, token_dims, count, size, findings)
        if isinstance(verdict, Reason):
            runner.say_once(verdict, NOT_PADDING)
        elif verdict is not None:
            forward.plan, forward.known = verdict
            return forward
        return None


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
