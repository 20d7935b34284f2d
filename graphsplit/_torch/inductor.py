"""Compile one graph with Inductor, and save, load and inspect the result."""

import functools
import pickle
import random
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily


class Artifact(NamedTuple):
    """Inductor's output for one graph."""

    source: str
    """The generated Python code."""
    data: bytes | None = None
    """The bytes that `load_artifact` loads, or None if it cannot be stored."""
    guards: str | None = None
    """What the code assumes of the symbolic sizes among its inputs, as an expression."""


class _Constants(dict[str, Any]):
    """A compiled graph's constant tensors, which are pickled outside fake mode.

    torch saves its cache entry in fake mode, where pickling a GPU tensor crashes the process.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        with unset_fake_temporarily():
            return pickle.loads, (pickle.dumps(dict(self)),)


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], key: str | None
) -> tuple[Callable[..., Any], Artifact]:
    """Return the compiled function and its artifact, which has `data` only if there is a `key`.

    The key also goes into torch's own graph cache, which would otherwise miss an edit to an op's
    fake function.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.output_code import CompiledFxGraph

    sources: list[str] = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        graph = compile_fx_inner(*args, **kwargs)
        if isinstance(graph, CompiledFxGraph):  # A graph with no kernel is returned as a function.
            sources.append(graph.source_code)
            if graph.constants:
                graph.constants = _Constants(graph.constants)
        return graph

    names = "bundled_autograd_cache", "force_autograd_cache", "bypass_autograd_cache_key"
    settings = dict.fromkeys(names, True) if key else {"enable_autograd_cache": False}
    tag = torch.compiler.config.cache_key_tag + (key or "")
    # Where torch cannot compute a key it draws a random one, which a seeded program would repeat.
    random_state = random.getstate()
    random.seed()
    try:
        with (
            tracing(None),  # The outer context describes the whole graph's inputs, not these.
            config.patch(settings),
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        ):
            compiled: Any = compile_fx(
                module, inputs, compile_inner, config_patches={"triton.cudagraphs": False}
            )
    finally:
        random.setstate(random_state)
    data = guards = None
    with suppress(Exception):  # torch keeps no entry for some graphs, and cannot pickle others.
        if key and (entry := compiled.serialize()) is not None:
            data, guards = pickle.dumps(entry), entry.guards_expr
            # After a hit in torch's cache, `compile_inner` has not run.
            sources.append(entry.compiled_fw.result.source_code)
    return compiled, Artifact("\n".join(dict.fromkeys(sources)), data, guards)


def load_artifact(artifact: Artifact) -> Callable[..., Any]:
    from torch._functorch import config
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    assert artifact.data is not None
    with tracing(None), config.patch(bundled_autograd_cache=True):
        return deserialize_bundled_cache_entry(pickle.loads(artifact.data))


def adopt_guards(artifact: Artifact, inputs: Sequence[Any]) -> bool:
    """Whether the artifact is valid for the traced sizes. If so, its guards become Dynamo's."""
    sizes: list[Any] = [x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint()]
    if not artifact.guards:
        return True
    evaluate = sizes[0].node.shape_env.evaluate_guards_expression
    return evaluate(artifact.guards, [x.node.hint for x in sizes]) and evaluate(
        artifact.guards, sizes
    )


def compiler_settings() -> dict[str, Any]:
    """Return the configs and global state that affect what torch compiles."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    configs: list[Any] = [dynamo, autograd, inductor, shapes, torch.compiler.config]
    settings = {config.__name__: config.save_config_portable() for config in configs}
    return settings | {"state": torch._C._dynamo.guards.GlobalStateGuard().__getstate__()}


def inductor_has_custom_passes() -> bool:
    from torch._inductor import config

    names = [name for name in config._config if re.search("custom_.*(pass|fn)$", name)]  # type: ignore[attr-defined]
    return any(functools.reduce(getattr, name.split("."), config) for name in names)


def caches_are_disabled() -> bool:
    return torch.compiler.config.force_disable_caches


def inductor_entry() -> Callable[..., Any] | None:
    """Return the function that calls Inductor's code, given that code and a list of inputs.

    Return None if Inductor has not been imported, since there is no such code then.
    """
    module = sys.modules.get("torch._inductor.output_code")
    return module.CompiledFxGraph.__call__ if module else None


def inductor_writes(compiled: Any) -> Sequence[int]:
    """Return the positions of the inputs that Inductor's code mutates."""
    return list(compiled.mutated_input_idxs)
