"""Run an uncompiled model: find each call's key, its padding and its kind of graphs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from graphsplit.base.counters import count_call, progress
from graphsplit.base.global_modes import settings_key
from graphsplit.breakable.dump import ModelDump
from graphsplit.breakable.forward import Findings, Forward
from graphsplit.breakable.model import Model, ModelCall
from graphsplit.breakable.padding_check import PaddingPlan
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

# A branch on the token count needs a check for each of its sides.
_MAX_PADDING_CHECKS = 4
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
        self._plans: dict[Hashable, list[PaddingPlan]] = {}
        self._verdicts: dict[Hashable, PaddingPlan | Reason] = {}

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
        if not contents.is_ordinary:
            results = runner.fall_back(UNUSUAL_TENSOR, call.run)
        elif torch.is_grad_enabled() and any(call.inputs[i].requires_grad for i in contents.loose):
            results = runner.fall_back(hazards.GRADIENTS, call.run)
        else:
            results = self._run(runner, call, graphs)
        return results[0][0]

    def _run(self, runner: Runner, call: ModelCall, graphs: str) -> Sequence[Any]:
        structure = call.contents.key, settings_key(), registry.version, runner.drops
        options, inputs, forward, padding = self._model.options, call.inputs, None, None
        size = None
        # Until a real call has shown what the model writes to, nothing is padded.
        written = self._written.get(structure) if options.capture_sizes else None
        if written is not None and (found := call.tokens(written)):
            token_dims, count = found
            progress.token_count = count
            if (size := options.padded_size(count)) is None:
                return runner.fall_back(PAST_THE_SIZES, call.run, quietly=True)
            if forward := self._padded(runner, call, structure, token_dims, count, size):
                inputs, padding = [*inputs, count], (count, size)
            size = size if padding or size == count else None
        forward = forward or Forward(call, structure)

        if graphs == "full":
            piecewise = functools.partial(self._run, runner, call, "piecewise")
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
        written = findings.written
        if not options.capture_sizes or written is None or structure in self._written:
            return
        _remember(self._written, structure, written)
        if (found := call.tokens(written)) and (size := options.padded_size(found[1])):
            padded = self._padded(runner, call, structure, *found, size)
            trusts_an_op = padded and padded.plan and padded.plan.trusts_an_op
            # torch's own kernels need no warming up at each size.
            if padded and graphs != "full" and (size == found[1] or not trusts_an_op):
                runner.skip_trial(padded, call.inputs)

    def _padded(
        self,
        runner: Runner,
        call: ModelCall,
        structure: Hashable,
        token_dims: dict[int, int],
        count: int,
        size: int,
    ) -> Forward | None:
        if count < 2:
            return None
        written = self._written.get(structure, ())
        if token_dims.keys() & {*written, *call.contents.pinned}:
            runner.say_once(Reason(*WRITES_TOKENS), NOT_PADDING)
            return None
        forward = Forward(call, structure, written, token_dims, size)
        verdict = self._verdicts.get((forward.without_size, count))
        if verdict is None:
            verdict = self._check(call, forward.without_size, token_dims, count, size)
            _remember(self._verdicts, (forward.without_size, count), verdict)
        if isinstance(verdict, Reason):
            runner.say_once(verdict, NOT_PADDING)
            return None
        forward.plan = verdict
        return forward

    def _check(
        self, call: ModelCall, key: Hashable, token_dims: dict[int, int], count: int, size: int
    ) -> PaddingPlan | Reason:
        plans, objection = self._plans.get(key, []), None
        for plan in plans:
            if (objection := plan.guards.objection(count)) is None:
                break
        else:
            if objection and len(plans) == _MAX_PADDING_CHECKS:
                return objection
            plan = call.check_padding(token_dims, count)
            _remember(self._plans, key, [*plans, plan])
        return plan.refusal or plan.guards.objection(size) or plan


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
