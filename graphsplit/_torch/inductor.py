"""Have Inductor compile one graph; store, load and follow what it makes."""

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
    """What Inductor made of a graph."""

    source: str
    data: bytes | None = None
    """For `load_artifact`."""
    guards: str | None = None
    """What it assumes of the symbolic sizes among its inputs."""


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], key: str | None
) -> tuple[Callable[..., Any], Artifact]:
    """Only with a `key` has the artifact data. torch's own cache of graphs goes by that key too:
    it would miss an edit to what an op does on fake tensors."""
    from unittest import mock

    from torch._functorch import config
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    names = "bundled_autograd_cache", "force_autograd_cache", "bypass_autograd_cache_key"
    settings = dict.fromkeys(names, True) if key else {"enable_autograd_cache": False}
    tag = torch.compiler.config.cache_key_tag + (key or "")
    sources: list[str] = []
    # torch saves in fake mode, where pickling a constant on a GPU ends the process.
    save = staticmethod(unset_fake_temporarily()(AOTAutogradCache.save))
    # Where torch can make no key it draws one, and a seeded program would draw the same again.
    draws = random.getstate()
    random.seed()
    try:
        with (
            tracing(None),  # The outer context describes the whole graph's inputs, not these.
            config.patch(settings),
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            mock.patch.object(GraphLowering, "save_output_code", sources.append),
            mock.patch.object(AOTAutogradCache, "save", save),
        ):
            compiled: Any = compile_fx(module, inputs, config_patches={"triton.cudagraphs": False})
    finally:
        random.setstate(draws)
    artifact = Artifact("\n".join(dict.fromkeys(sources)))
    with suppress(Exception):  # torch keeps no entry for some graphs, and cannot pickle others.
        if key and (entry := compiled.serialize()) is not None:
            artifact = Artifact(artifact.source, pickle.dumps(entry), entry.guards_expr)
    return compiled, artifact


def load_artifact(artifact: Artifact) -> Callable[..., Any]:
    from torch._functorch import config
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    assert artifact.data is not None
    with tracing(None), config.patch(bundled_autograd_cache=True):
        return deserialize_bundled_cache_entry(pickle.loads(artifact.data))


def adopt_guards(artifact: Artifact, inputs: Sequence[Any]) -> bool:
    """Whether the artifact suits the traced sizes. If so, what it assumes becomes a guard."""
    sizes: list[Any] = [x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint()]
    if not artifact.guards:
        return True
    evaluate = sizes[0].node.shape_env.evaluate_guards_expression
    return evaluate(artifact.guards, [x.node.hint for x in sizes]) and evaluate(
        artifact.guards, sizes
    )


def compiler_settings() -> dict[str, Any]:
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
    """Runs Inductor's code, given that and a list of inputs. None if there is none to run yet."""
    module = sys.modules.get("torch._inductor.output_code")
    return module.CompiledFxGraph.__call__ if module else None


def inductor_writes(compiled: Any) -> Sequence[int]:
    return list(compiled.mutated_input_idxs)
