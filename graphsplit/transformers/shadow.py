"""A second view of a decoder stack, which takes one flat sequence and is cut at our ops.

Only the modules that must act differently are copied, and those above them. The copies share their
weights with the user's, and all other modules are the user's own, so the model is never changed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from graphsplit.transformers import interfaces, internals, recurrent
from graphsplit.transformers.calls import Arguments, cache_name_of
from graphsplit.transformers.watch import Watch

_PLAIN_EXPERTS = ("auto", "eager", "grouped_mm", "batched_mm")


class FlatStack(nn.Module):
    """This is what is wrapped. Each argument is [1, tokens], and the result [1, tokens, width]."""

    def __init__(self, stack: Any, arguments: Arguments, layers: list[Any]) -> None:
        super().__init__()
        self.stack, self.cache_name, self.layer_count = stack, arguments.cache_name, len(layers)
        self.takes_logits_to_keep = "logits_to_keep" in arguments.names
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
        if self.takes_logits_to_keep:  # It would leave rows out, and slice their masks to match.
            given["logits_to_keep"] = None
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
        self.has_cuts = False
        self._replaces_experts = replaces_experts
        self._layers = arguments.new_cache().layers
        self._configs: dict[int, Any] = {}
        self._copied: list[Any] = []
        self._stand_ins: dict[int, nn.Module] = {}
        self.flat = FlatStack(self._stand_in(decoder), arguments, self._layers)
        self.watch = Watch(decoder, self._copied)

    def _stand_in(self, module: Any) -> Any:
        """The module itself, unless it or one below it must act differently."""
        if module is None:
            return None
        if id(module) not in self._stand_ins:
            self._stand_ins[id(module)] = self._new_stand_in(module)
        return self._stand_ins[id(module)]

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
        self._copied.append(module)
        if selects:
            copied.config = self._config_for(module.config)
        return copied

    def _config_for(self, config: Any) -> Any:
        if id(config) not in self._configs:
            self._configs[id(config)] = internals.config_with(config, interfaces.NAME)
            self._copied.append(config)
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
