"""`explain`: fuse and split a model as its mode would, without compiling or capturing."""

from collections.abc import Callable, Mapping
from typing import Any

from graphsplit import _torch
from graphsplit.breakable import describing as breakable
from graphsplit.breakable.model import Model, ModelCall
from graphsplit.compiled import describing as compiled
from graphsplit.compiled import opaque
from graphsplit.declarations.options import Options
from graphsplit.errors import GraphsplitError
from graphsplit.frontend.wrapping import engine_of
from graphsplit.padding.arguments import TokenArguments
from graphsplit.reporting.report import Report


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
    if engine := engine_of(model):
        if engine.adapter and options is None and engine.is_adapted(args, kwargs):
            return engine.adapter.explain(args, kwargs)
        model, options = engine.model, engine.given if options is None else options
    model, backend, its_options = _torch.uncompiled(model)
    if options is None and opaque.serves(backend):
        options = its_options
    parsed = Options.parse(options)
    if engine and engine.mode == "breakable":
        return breakable.describe(
            ModelCall(Model(model, parsed, TokenArguments(model, parsed)), args, kwargs)
        )
    # As `wrap` traces it: what holds at some token counts only is then not fused.
    is_padded = engine and parsed.capture_sizes
    token_dims = TokenArguments(model, parsed).candidates(args, kwargs) if is_padded else []
    return compiled.describe(model, args, kwargs, options, token_dims)
