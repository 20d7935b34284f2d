"""Follow one run of a shadow, and note each place where it is cut, or why it cannot be."""

import inspect
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graphsplit.transformers import internals
from graphsplit.transformers.misfit import OWN_ATTENTION, MisfitError
from graphsplit.transformers.sites import (
    BIDIRECTIONAL,
    FULL,
    SLIDING,
    AttentionSite,
    DeltaRuleSite,
    MixerSite,
    RotarySite,
    Site,
)

_CONSTANTS = (bool, int, float, str, type(None))


class Observer:
    def __init__(self, originals: list[Any]) -> None:
        self.sites: dict[int, Site] = {}
        self.reads_length = False
        self.experts: list[tuple[Any, Tensor, Tensor]] = []
        """Each module of experts, our result and its own."""
        self._originals = originals
        self._stored: list[tuple[Tensor, Tensor, int]] = []
        self._unread: set[int] = set()

    def updated(self, key: Tensor, value: Tensor, layer: int) -> None:
        self.finish()
        self._stored.append((key, value, layer))
        self._unread.add(layer)

    def finish(self) -> None:
        if self._unread:
            raise MisfitError(OWN_ATTENTION)

    def attended(self, stand_in: Any, key: Tensor, value: Tensor, mask: Any, given: Any) -> None:
        module = self._originals[stand_in.graphsplit_site]
        name, given, is_cross = type(module).__name__, dict(given), not key.shape[-1]
        layer = next((i for k, v, i in self._stored if k is key and v is value), None)
        if is_cross:
            layer = module.layer_idx
        elif layer is None:
            raise MisfitError(f"{name} attends to other keys or values than it caches.")
        if not isinstance(mask, str | None) or mask not in (
            (BIDIRECTIONAL, None) if is_cross else (FULL, SLIDING)
        ):
            raise MisfitError(f"{name} makes or changes its own attention mask.")
        bias, has_bias = given.get("position_bias"), hasattr(module, "compute_bias")
        bias_from = self._originals[bias] if has_bias and type(bias) is int else None
        has_zero_bias = has_bias and isinstance(bias, Tensor) and not bias.any()
        if bias_from is not None or has_zero_bias:
            del given["position_bias"]
        takes_positions = given.pop("position_ids", None) is not None
        extras = given.pop("s_aux", None), given.get("softcap"), bias
        is_plain = (
            internals.attention_name(module.config) == "sdpa"
            and not is_cross
            and all(extra is None for extra in extras)
            and key.shape[-1] == value.shape[-1] in range(8, 257, 8)
        )
        updates = layer in self._unread
        self._unread.discard(layer)
        site = AttentionSite(
            module,
            _attention_of(module),
            layer,
            is_cross,
            updates,
            mask,
            _constants(name, given),
            takes_positions,
            bias_from,
            has_zero_bias,
            is_plain,
        )
        self._add(stand_in, site)

    def met_delta_rule(self, stand_in: Any, functions: ModuleType) -> None:
        self._add(stand_in, DeltaRuleSite(stand_in.layer_idx, functions))

    def rotated(self, stand_in: Any) -> None:
        self._add(stand_in, RotarySite(self._originals[stand_in.graphsplit_site].forward))

    def mixed(self, stand_in: Any, args: Any, kwargs: Any) -> None:
        module = self._originals[stand_in.graphsplit_site]
        names = [*inspect.signature(module.forward).parameters][1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        cache_name = next(name for name, value in given.items() if isinstance(value, Cache))
        takes_mask = "attention_mask" in given
        takes_positions = given.pop("position_ids", None) is not None
        others = {n: x for n, x in given.items() if n not in (cache_name, "attention_mask")}
        constants = _constants(type(module).__name__, others)
        site = MixerSite(
            module.layer_idx, module, constants, cache_name, takes_mask, takes_positions
        )
        self._add(stand_in, site)

    def routed(self, stand_in: Any, args: Any, ours: Tensor) -> Tensor:
        """The run goes on with the model's own result, so that the rest can be held to its bits."""
        module = self._originals[stand_in.graphsplit_site]
        self.experts.append((module, ours, theirs := module.forward(*args)))
        return theirs

    def _add(self, stand_in: Any, site: Site) -> None:
        if self.sites.setdefault(stand_in.graphsplit_site, site) is not site:
            name = type(self._originals[stand_in.graphsplit_site]).__name__
            raise MisfitError(f"it calls one {name} more than once in a step.")


def _attention_of(module: Any) -> Any:
    name = internals.attention_name(module.config)
    own = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    function = ALL_ATTENTION_FUNCTIONS.get_interface(name, own)
    is_stock = name in ("eager", "sdpa") or name.startswith("flash_attention")
    if not is_stock or not function.__module__.startswith("transformers"):
        raise MisfitError(
            f"it has its own attention function, {name!r}.",
            'load the model with `attn_implementation="sdpa"`.',
        )
    return function


def _constants(owner: str, given: dict[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        if not isinstance(value, _CONSTANTS):
            raise MisfitError(f"{owner} takes `{name}`, and it is not known how to batch that.")
    return given
