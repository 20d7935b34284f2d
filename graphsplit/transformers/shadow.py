"""A second view of a decoder stack, which takes one flat sequence and is cut at our ops.

Only the modules that must act differently are copied, and those above them. The copies share their
weights with the user's, and all other modules are the user's own, so the model is never changed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from graphsplit.adapters import is_hook_table, module_tables
from graphsplit.transformers import interfaces, internals, recurrent
from graphsplit.transformers.calls import Arguments, cache_name_of
from graphsplit.transformers.misfit import MisfitError

_PLAIN_EXPERTS = ("auto", "eager", "grouped_mm", "batched_mm")


class FlatStack(nn.Module):
    """This is what is wrapped. Each argument is [1, tokens], and the result [1, tokens, width]."""

    def __init__(self, stack: Any, arguments: Arguments, layers: list[Any]) -> None:
        super().__init__()
        self.stack, self.cache_name, self.layer_count = stack, arguments.cache_name, len(layers)
        self.is_recurrent = any(isinstance(x, LinearAttentionCacheLayerMixin) for x in layers)

    def forward(
        self,
        slots: Tensor | None = None,
        real_tokens: Tensor | None = None,
        encoder_width: int | None = None,
        **tokens: Tensor,
    ) -> Tensor:
        first = tokens["input_ids"] if "input_ids" in tokens else tokens["inputs_embeds"]
        cache = interfaces.StatelessCache(self.layer_count, first, slots, real_tokens)
        given: dict[Any, Any] = {self.cache_name: cache, "use_cache": True, "return_dict": True}
        # With no mask, some models make one from the cache's length. With one, recurrent layers
        # would wait for the device to see if it is all ones.
        if not self.is_recurrent:
            given["attention_mask"] = first.new_ones(first.shape[:2], dtype=torch.bool)
        if encoder_width is not None:
            given[self.cache_name] = interfaces.StatelessPair(cache)
            given["encoder_hidden_states"] = first.new_empty(1, 1, encoder_width, dtype=torch.float)
        return self.stack.forward(**tokens, **given).last_hidden_state


class Shadow:
    def __init__(self, decoder: Any, arguments: Arguments, *, replaces_experts: bool) -> None:
        self.originals: list[Any] = []
        """By the number of its site, each of the user's modules that has a stand-in."""
        owner, _, name = next(decoder.named_parameters())[0].rpartition(".")
        self._weight_place: tuple[Any, str] = decoder.get_submodule(owner), name
        self._attention = internals.attention_name(decoder.config)
        self.has_cuts = False
        self._decoder, self._replaces_experts = decoder, replaces_experts
        self._layers = arguments.new_cache().layers
        self._configs: dict[int, Any] = {}
        self._followed: list[dict[str, Any]] = []
        self._copies: dict[int, nn.Module] = {}
        self.flat = FlatStack(self._stand_in(decoder), arguments, self._layers)
        self._saved = [dict(each) for each in self._followed]
        self._settings = self._current_settings()
        self._hooks_made = -1
        self._hook_tables: dict[str, Any] = {}

    def _current_settings(self) -> tuple[Any, ...]:
        weight = self.weight
        return weight.device, weight.dtype, ALL_ATTENTION_FUNCTIONS.get(self._attention)

    @property
    def weight(self) -> Tensor:
        """One that has the model's device and dtype."""
        return getattr(*self._weight_place)

    def is_current(self) -> bool:
        """Whether all that was copied is unchanged. The library watches what is shared."""
        try:
            if self._followed != self._saved:
                if not all(map(internals.differ_in_experts_only, self._followed, self._saved)):
                    return False
                self._saved = [dict(each) for each in self._followed]
        except (RuntimeError, ValueError):  # Two tensors were compared, so one has been replaced.
            return False
        return self._settings == self._current_settings()

    def refuse_hooks(self) -> None:
        if self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            self._hook_tables = {
                name: table
                for name, module in self._decoder.named_modules()
                for table in module_tables(module)
                if name and is_hook_table(module, table) and _has_users_hook(table)
            }
        for name, table in self._hook_tables.items():
            if _has_users_hook(table):
                raise MisfitError(
                    f"`{name}` has a forward hook, which must see each call with its own shape.",
                    "remove the hook where speed matters.",
                )

    def _stand_in(self, module: Any) -> Any:
        """The module itself, unless it or one below it must act differently."""
        if module is None:
            return None
        if id(module) not in self._copies:
            self._copies[id(module)] = self._new_stand_in(module)
        return self._copies[id(module)]

    def _new_stand_in(self, module: Any) -> nn.Module:
        own = internals.children_of(module)
        children = {name: self._stand_in(child) for name, child in own.items()}
        is_leaf = all(children[name] is child for name, child in own.items())
        is_mixer = is_leaf and self._keeps_recurrent_state(module)
        selects = isinstance(module, PreTrainedModel) or internals.selects_attention(module)
        selects = selects or (self._replaces_experts and _has_plain_experts(module))
        is_rotary = getattr(module, "rope_type", None) in ("dynamic", "longrope")
        if is_leaf and not (is_mixer or is_rotary or selects):
            return module
        self.has_cuts |= is_mixer or internals.selects_attention(module)
        kind: Any = type(module)
        site = len(self.originals)
        self.originals.append(module)
        if is_rotary:
            return interfaces.Rotary(site, 2 * len(module.inv_freq))
        if is_mixer and not _calls_delta_rule(module):
            return interfaces.Mixer(site, module)
        if is_mixer:
            kind = interfaces.cut_at_delta_rule(kind)
        elif hasattr(module, "compute_bias"):
            kind = interfaces.with_deferred_bias(kind)
        copied: Any = object.__new__(kind)
        vars(copied).update(vars(module), graphsplit_site=site)
        internals.set_children(copied, children)
        self._followed += [vars(module), own]
        if selects:
            copied.config = self._config_for(module.config)
        return copied

    def _config_for(self, config: Any) -> Any:
        if id(config) not in self._configs:
            self._configs[id(config)] = internals.config_with(config, interfaces.NAME)
            self._followed.append(vars(config))
        return self._configs[id(config)]

    def _keeps_recurrent_state(self, module: nn.Module) -> bool:
        index = getattr(module, "layer_idx", None)
        return (
            type(index) is int
            and index < len(self._layers)
            and isinstance(self._layers[index], LinearAttentionCacheLayerMixin)
            and not internals.selects_attention(module)
            and cache_name_of(module) is not None
        )


def _calls_delta_rule(module: nn.Module) -> bool:
    names = {*internals.names_in_forward(module)}
    return recurrent.CHUNKED_RULE in names and not names.isdisjoint(recurrent.CONVOLUTIONS)


def _has_plain_experts(module: Any) -> bool:
    """Quantized and sharded ones keep their own implementation."""
    weight = getattr(module, "down_proj", None)
    return (
        hasattr(module, "is_concatenated")
        and type(weight) is nn.Parameter
        and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and internals.experts_name(module.config) in _PLAIN_EXPERTS
        and not internals.is_split_over_ranks(module)
    )


def _has_users_hook(table: dict[int, Any]) -> bool:
    """Those that collect `output_hidden_states` do nothing in other calls."""
    owners = (getattr(hook, "__module__", None) for hook in table.values())
    return any(owner != output_capturing.__name__ for owner in owners)
