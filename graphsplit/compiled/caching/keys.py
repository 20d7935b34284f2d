"""What every entry depends on: the software, the hardware, the settings and the passes."""

import functools
import inspect
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from graphsplit import _torch
from graphsplit._torch.inductor import (
    caches_are_disabled,
    compiler_settings,
    inductor_has_custom_passes,
)
from graphsplit.base.global_modes import Modes, settings_key
from graphsplit.base.targets import Target
from graphsplit.base.versions import versions
from graphsplit.compiled.caching import NotStorableError
from graphsplit.compiled.caching.naming import Namer, digest, is_library_code
from graphsplit.compiled.caching.store import Store
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.fusion.discovery import Passes


def store_for(options: Options) -> Store | None:
    is_on = options.cache_dir is not None and not caches_are_disabled()
    return Store(str(options.cache_dir)) if is_on else None


def hardware() -> list[Any]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = [
        (torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in range(count)
    ]
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), *gpus]


def compiler_key(namer: Namer) -> str:
    """All that decides what torch makes of a given graph."""
    if inductor_has_custom_passes():
        raise NotStorableError("Inductor is configured with a custom pass")
    build = torch.version.git_version, torch.version.cuda, _source_of("graphsplit")
    _torch.settle_attention_order()
    state = settings_key(), Modes.current()
    settings = namer.outline([compiler_settings(), _patches()])
    return namer.name([versions(), build, hardware(), state, settings])


def options_key(namer: Namer, options: Options, passes: Passes) -> str:
    named = options.affecting_code | {"split_ops": sorted(map(_target, options.split_ops))}
    return namer.name([named, [(name, _pass(namer, run)) for name, run in passes.items()]])


def splitting_key(namer: Namer, options: Options, passes: Passes) -> str:
    """What else decides where a graph is cut, and what is fused."""
    for name, run in passes.items():
        if not hasattr(run, "depends_on"):
            raise NotStorableError(f"the pass {name} has no `depends_on`")
        namer.name(run.depends_on)
    points = sorted(map(_target, registry.split_points(options).values()))
    declared = [
        sorted(x if isinstance(x, str) else namer.outline(x) for x in families)
        for families in (registry.padding_safe, registry.uncapturable)
    ]
    return namer.name([points, *declared])


def folded_constants() -> list[Any]:
    """Answers of torch's that Dynamo takes for constants, with no guard."""
    group = torch.distributed
    is_in_group = group.is_available() and group.is_initialized()
    place = is_in_group and (group.get_rank(), group.get_world_size())
    casts = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return [place, torch.cuda.is_available(), casts, torch.is_autocast_cache_enabled()]


def _target(target: Target) -> str:
    if target.function is None:
        return str(target.key)
    return f"{target.name} {Namer().outline(target.function)}"


def _pass(namer: Namer, run: Any) -> list[Any]:
    function = getattr(run, "func", run)
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    try:
        return [_source_of(package), namer.outline(run), namer.name(getattr(run, "depends_on", 0))]
    except NotStorableError:  # A piece is known by what the passes have left of it.
        return [_source_of(package)]


def _patches() -> list[Any]:
    """Replaced functions of torch's. Its other functions call them where Dynamo does not look."""
    return [
        (name, function)
        for holder in (torch, torch.nn.functional, torch.Tensor)
        for name, function in sorted(vars(holder).items())
        if inspect.isfunction(function) and not is_library_code(function)
    ]


@functools.cache
def _source_of(package: str) -> str:
    """A version number would stay the same while the package is being worked on."""
    module = sys.modules.get(package)
    paths = [path for root in getattr(module, "__path__", ()) for path in Path(root).rglob("*.py")]
    if not paths and getattr(module, "__file__", None):
        paths = [Path(str(getattr(module, "__file__", "")))]
    return digest(b"\0".join(path.read_bytes() for path in sorted(paths) if path.is_file()))
