"""For `explain`: trace, fuse and split a model, and run each graph as Dynamo traced it."""

import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from graphsplit import _torch
from graphsplit._torch.frames import in_own_frame
from graphsplit.compiled import opaque
from graphsplit.compiled.planning import Plan, plan_graph
from graphsplit.compiled.programs.steps import Call, Piece, Role
from graphsplit.compiled.token_marks import symbolic
from graphsplit.declarations.options import Options
from graphsplit.declarations.unmatched import warn_unmatched
from graphsplit.fusion.discovery import selected_passes
from graphsplit.reporting.report import PieceInfo, Report, Row, SplitPoint, Uncaptured

_NO_GRAPH = (
    "Dynamo traced no graph. It gives up on a function with a graph break inside a loop or a "
    "`with` block; `torch.compile(..., fullgraph=True)` names the line."
)


@dataclass
class _Findings:
    plans: list[Plan] = field(default_factory=list)
    first_compiled: list[types.CodeType] = field(default_factory=list)


_findings: ContextVar[_Findings] = ContextVar("findings")


def describe(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    options: Mapping[str, Any] | None,
    token_dims: Sequence[tuple[Tensor, int]],
) -> Report:
    opaque.serve(_backend)
    call = in_own_frame(model)
    findings = _Findings()
    token = _findings.set(findings)
    try:
        with _torch.no_recompile_limit(), symbolic(token_dims):
            traced = torch.compile(
                call, backend=_backend, options=dict(options or {}), dynamic=False
            )
            traced(*args, **kwargs)
    finally:
        _findings.reset(token)
        # After a graph break, the model's own frames were compiled. Give their allowance back.
        for code in findings.first_compiled:
            _torch.forget_compiled(code)
    programs = [plan.program for plan in findings.plans]
    if None not in programs:
        warn_unmatched(
            Options.parse(options), [t for program in programs if program for t in program.matched]
        )
    notes = [program.notes for program in programs if program]
    return Report([*_rows(findings.plans)], notes, max(len(programs) - 1, 0))


def _rows(plans: Sequence[Plan]) -> Iterator[Row]:
    """`plans` has one entry for each time that a graph ran."""
    codes: dict[Hashable, int] = {}
    if not plans:
        yield Uncaptured(_NO_GRAPH, None)
    for plan in plans:
        if plan.obstacle is not None:
            yield Uncaptured(plan.obstacle.cause, plan.obstacle.source)
        for step in plan.program.steps if plan.program else ():
            if isinstance(step, Piece):
                code = codes.setdefault((id(plan), step.fingerprint), len(codes))
                yield PieceInfo(code, step.op_count, step.source)
                yield from (SplitPoint(*point, is_cut=False) for point in step.uncut)
            elif isinstance(step, Call) and step.reason is not None:
                yield Uncaptured(step.reason.cause, step.source)
            elif isinstance(step, Call) and step.role is Role.EAGER:
                yield SplitPoint(step.name, step.source)


def _backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: object = None
) -> Callable[..., Any]:
    parsed = Options.parse(options)
    plan = plan_graph(graph, parsed, selected_passes(parsed.passes))
    code = _torch.code_being_compiled()
    if not _torch.compiled_version_count(code):
        _findings.get().first_compiled.append(code)

    def run(*inputs: Any) -> Any:
        _findings.get().plans.append(plan)
        return graph(*inputs)

    return run
