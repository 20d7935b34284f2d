"""The patched copy of a decoder that is captured, and the guard that tells when it is stale."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from graphsplit.adapters import is_hook_table, module_tables
from graphsplit.transformers import interfaces, internals, ops
from graphsplit.transformers.calls import DecoderCallParser, cache_name_of
from graphsplit.transformers.errors import UnsupportedError

_PLAIN_EXPERTS = ("auto", "eager", "grouped_mm", "batched_mm")

_KNOWN_PACKAGES = ("torch", "transformers", "peft")


class FlatStack(nn.Module):
    """The module that is wrapped. Each argument is [1, tokens], the result [1, tokens, width]."""

    def __init__(self, stack: Any, parser: DecoderCallParser, layers: list[Any]) -> None:
        super().__init__()
        self.stack, self.cache_name, self.layer_count = stack, parser.cache_name, len(layers)
        self.takes_logits_to_keep = "logits_to_keep" in parser.names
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
            given[self.cache_name] = interfaces.StatelessEncoderDecoderCache(cache)
            given["encoder_hidden_states"] = first.new_empty(1, 1, encoder_width, dtype=torch.float)
        return self.stack.forward(**tokens, **given).last_hidden_state


class PatchedDecoder:
    """A copy of a decoder that takes one flat sequence, and calls our split ops.

    Only the modules that must act differently are copied, along with those above them. The copies
    share their weights with the user's, and all other modules are the user's own, so the model is
    never changed.
    """

    def __init__(self, decoder: Any, parser: DecoderCallParser, *, replaces_experts: bool) -> None:
        self.originals: list[Any] = []
        """The user's module for each one that was replaced, by the number of its call site."""
        self.has_split_points = False
        self._replaces_experts = replaces_experts
        self._layers = parser.new_cache().layers
        self._configs: dict[int, Any] = {}
        self._copied: list[Any] = []
        self._substitutes: dict[int, nn.Module] = {}
        self.flat = FlatStack(self._substitute(decoder), parser, self._layers)
        self.guard = DecoderGuard(decoder, self._copied)

    def _substitute(self, module: Any) -> Any:
        """Return the module itself, or a substitute if it or one below it must act differently."""
        if module is None:
            return None
        if id(module) not in self._substitutes:
            self._substitutes[id(module)] = self._new_substitute(module)
        return self._substitutes[id(module)]

    def _new_substitute(self, module: Any) -> nn.Module:
        own = internals.children_of(module)
        children = {name: self._substitute(child) for name, child in own.items()}
        is_leaf = all(children[name] is child for name, child in own.items())
        is_mixer = is_leaf and self._keeps_recurrent_state(module)
        selects = isinstance(module, PreTrainedModel) or internals.selects_attention(module)
        selects = selects or (self._replaces_experts and _has_plain_experts(module))
        is_rotary = getattr(module, "rope_type", None) in ("dynamic", "longrope")
        if is_leaf and not (is_mixer or is_rotary or selects):
            return module
        self.has_split_points |= is_mixer or internals.selects_attention(module)
        kind: Any = type(module)
        site = len(self.originals)
        self.originals.append(module)
        if is_rotary:
            return interfaces.RotaryStub(site, 2 * len(module.inv_freq))
        if is_mixer and not _calls_delta_rule(module):
            return interfaces.MixerStub(site, module)
        if is_mixer:
            kind = interfaces.split_at_delta_rule(kind)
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
    return ops.CHUNKED_RULE in names and not names.isdisjoint(ops.CONVOLUTIONS)


def _has_plain_experts(module: Any) -> bool:
    """Whether our kernel can run these experts. Quantized and sharded ones keep their own."""
    weight = getattr(module, "down_proj", None)
    return (
        hasattr(module, "is_concatenated")
        and type(weight) is nn.Parameter
        and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and internals.experts_name(module.config) in _PLAIN_EXPERTS
        and not internals.is_split_over_ranks(module)
    )


class _DictGuard:
    """Detects changes to the contents of some dicts."""

    def __init__(self, dicts: Iterable[dict[str, Any]]) -> None:
        self._dicts = [*dicts]
        self._saved = [*map(dict, self._dicts)]

    def have_changed(self) -> bool:
        """Whether any dict has changed since the last check."""
        try:
            if self._dicts == self._saved:
                return False
            changed = not all(map(internals.differ_in_experts_only, self._dicts, self._saved))
        except (RuntimeError, ValueError):  # Two tensors were compared, so one has been replaced.
            changed = True
        self._saved = [*map(dict, self._dicts)]
        return changed


class DecoderGuard:
    """Detects, on every call, the changes to a decoder that its patched copy or probe would miss.

    The library itself guards the weights, and the attributes of the modules that torch and
    transformers define and the copy shares.
    """

    def __init__(self, decoder: Any, copied: Iterable[Any]) -> None:
        """`copied` are the modules and configs whose attributes the patched decoder has copied."""
        self._names, self._modules = zip(*decoder.named_modules(), strict=True)
        self._attributes: list[Any] = [*map(vars, self._modules)]
        self._classes: list[Any] = [*{*map(type, self._modules)}]
        owner, _, name = next(decoder.named_parameters())[0].rpartition(".")
        self._weight_place: tuple[Any, str] = decoder.get_submodule(owner), name
        self._attention = internals.attention_name(decoder.config)
        self._copied = _DictGuard(
            [*(vars(x) for x in copied), *map(internals.children_of, self._modules)]
        )
        self._users = _DictGuard(vars(module) for module in self._modules if _is_users(module))
        self.has_users_code = any(map(_runs_users_code, self._modules))
        self._code = self._current_code()
        self._is_outdated = False
        self._hooks_made = -1
        self._hook_tables: list[tuple[str, Any]] = []

    @property
    def weight(self) -> Tensor:
        """A weight that has the model's device and dtype."""
        return getattr(*self._weight_place)

    def _current_code(self) -> list[Any]:
        weight = self.weight
        return [
            *(weight.device, weight.dtype, ALL_ATTENTION_FUNCTIONS.get(self._attention)),
            *map(type, self._modules),
            *map(dict.get, self._attributes, repeat("forward")),
            *(kind.forward for kind in self._classes),
        ]

    def needs_new_copy(self) -> bool:
        self._is_outdated |= self._copied.have_changed() or self._code != self._current_code()
        return self._is_outdated

    def needs_new_probe(self) -> bool:
        """Whether a user's own module has new attributes, and so may treat a batch differently."""
        return self._users.have_changed()

    def refuse_hooks(self) -> None:
        if self._hooks_made != RemovableHandle.next_id:
            self._hooks_made = RemovableHandle.next_id
            self._hook_tables = [
                (f"`{name}`", table)
                for name, module in zip(self._names, self._modules, strict=True)
                for table in module_tables(module)
                if name and is_hook_table(module, table) and _has_users_hook(table)
            ]
            self._hook_tables += [("every module", x) for x in internals.global_hook_tables() if x]
        for owner, table in self._hook_tables:
            if _has_users_hook(table):
                raise UnsupportedError(
                    f"{owner} has a forward hook, which must see each call with its own shape.",
                    "remove the hook, or the argument that makes it, such as `adapter_names`.",
                )


def has_users_code_around(model: Any) -> bool:
    """Whether a decode step of `model`, a proxy, may run code of the user's outside the decoder."""
    modules = [model]
    for module in modules:
        below = getattr(module, "graphsplit_below", {})
        if isinstance(below, dict):  # Otherwise it is the decoder, which has a guard of its own.
            modules += [
                x for x in (internals.children_of(module) | below).values() if x is not None
            ]
    tables = (x for module in modules for x in module_tables(module) if is_hook_table(module, x))
    return (
        any(map(_has_users_hook, tables))
        or any(map(_runs_users_code, modules))
        or _is_defined_by_user(model.prepare_inputs_for_generation)
    )


def _is_defined_by_user(class_or_function: Any) -> bool:
    package = str(getattr(class_or_function, "__module__", "")).partition(".")[0]
    return package not in _KNOWN_PACKAGES


def _is_users(module: nn.Module) -> bool:
    return _is_defined_by_user(type(module))


def _runs_users_code(module: nn.Module) -> bool:
    """Whether the module's class is the user's, or its `forward` has been replaced."""
    return (
        _is_users(module) or "forward" in vars(module) or _is_defined_by_user(type(module).forward)
    )


def _has_users_hook(table: dict[int, Any]) -> bool:
    """Whether a table holds a user's hook.

    transformers' hooks that collect `output_hidden_states` do nothing in other calls.
    """
    owners = (getattr(hook, "__module__", None) for hook in table.values())
    return any(owner != output_capturing.__name__ for owner in owners)
