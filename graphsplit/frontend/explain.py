"""`explain`: fuse and split a model as its mode would, without compiling or capturing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graphsplit import _torch
from graphsplit.breakable.explain import explain_breakable
from graphsplit.compiled import leaf_calls
from graphsplit.compiled.describe import explain_compiled
from graphsplit.debug.report import Report
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError
from graphsplit.frontend.wrap import wrapped_model_of
from graphsplit.padding.arguments import TokenArguments


def explain(
    model: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Call `model` once, and report where it is cut and what is fused.

    The call is real: caches and other state change as in any other call.
    """
    if not callable(model):
        raise GraphsplitError(f"explain needs a module or function, not {type(model).__name__}.")
    if wrapped := wrapped_model_of(model):
        if wrapped.adapter and options is None and wrapped.is_adapted(args, kwargs):
            return wrapped.adapter.explain(args, kwargs)
        model, options = wrapped.model, wrapped.given_options if options is None else options
    model, backend, compile_options = _torch.uncompiled(model)
    if options is None and leaf_calls.is_our_backend(backend):
        options = compile_options
    parsed = Options.parse(options)
    if wrapped and wrapped.mode == "breakable":
        learned = wrapped.learned_cuts if parsed == wrapped.options else None
        return explain_breakable(model, args, kwargs, parsed, learned)
    # Trace as `wrap` does, so that a pattern that holds only at some token counts is not fused.
    is_padded = bool(parsed.capture_sizes)
    token_dims = TokenArguments(model, parsed).candidates(args, kwargs) if is_padded else []
    report = explain_compiled(model, args, kwargs, options, token_dims)
    if leaf_calls.is_our_backend(backend) and report.padding.bucket:  # It marks no dims.
        report.padding = replace(report.padding, needs_second_size=True)
    return report
