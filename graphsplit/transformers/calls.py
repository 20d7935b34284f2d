"""Parse a call of a decoder, and flatten its tokens into one sequence."""

import copy
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, StaticCache, cache_utils

from graphsplit.adapters import summary_of
from graphsplit.transformers.errors import UnsupportedError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Features are [batch, length, ...], with these ranks. Other token arguments are [..., batch,
# length].
FEATURES = {"inputs_embeds": (3,), "per_layer_inputs": (4,)}
_RANKS = {"input_ids": (2,), **FEATURES, "position_ids": (2, 3), "token_type_ids": (2,)}
TOKEN_DIMS = {name: 1 if name in FEATURES else -1 for name in _RANKS}
# `generate` and heads hand these on, but the stack's result does not depend on them.
_FOR_THE_CALLER = ("logits_to_keep", "tokenizer", "assistant_tokenizer", "num_items_in_batch")
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


@dataclass
class DecoderCall:
    """The parsed arguments of one call of the decoder."""

    tokens: dict[str, Tensor]
    """The arguments with an entry for each token."""
    batch: int
    length: int
    mask: Any
    """A [batch, positions] mask, or masks that the caller has prepared, alone or by layer type."""
    cache: Any
    encoder_states: Tensor | None = None
    encoder_mask: Tensor | None = None
    return_dict: bool = True
    makes_cache: bool = False
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """The arguments as they were given, by name."""

    def followed_by(self, kwargs: Mapping[str, Any]) -> "DecoderCall | None":
        """Parse a call that differs from this one only in its tokens' values and its mask.

        Return None for any other. That is several times as fast as the parser.
        """
        if kwargs.keys() != self.keywords.keys():
            return None
        tokens = {name: kwargs[name] for name in self.tokens}
        for name, before in self.keywords.items():
            is_alike = name in tokens and getattr(kwargs[name], "shape", None) == before.shape
            if not (is_alike or kwargs[name] is before or name == "attention_mask"):
                return None
        call = copy.copy(self)
        call.tokens, call.mask = tokens, kwargs.get("attention_mask")
        return call

    @property
    def device(self) -> torch.device:
        return next(iter(self.tokens.values())).device

    @property
    def own_cache(self) -> Any:
        """The cache of the decoder's own tokens, without that of cross-attention."""
        return self.cache if self.encoder_states is None else self.cache.self_attention_cache

    @property
    def signature(self) -> Hashable:
        """A key that is equal for calls that take the same path through the model."""
        ranks = [(name, tensor.dim()) for name, tensor in self.tokens.items()]
        is_cast = torch.is_autocast_enabled(self.device.type)
        return *ranks, self.cache is None, self.makes_cache, self.encoder_states is None, is_cast

    def slots(self) -> Tensor:
        """Return each token's position in the cache, as [batch, length]."""
        past = 0 if self.cache is None else self.cache.get_seq_length()
        return (torch.arange(self.length, device=self.device) + past).expand(self.batch, -1)

    def real_tokens(self) -> Tensor:
        """Return a [batch, length] mask that is False for padding, which recurrent layers skip."""
        mask = self.mask.get("linear_attention") if isinstance(self.mask, dict) else self.mask
        if mask is None or mask.dim() != 2 or self.length == 1:
            return torch.ones(self.batch, self.length, dtype=torch.bool, device=self.device)
        return mask[:, -self.length :].bool()

    def flatten(self, name: str, tensor: Tensor) -> Tensor:
        """Reshape [batch, length] to [1, batch * length], always with the same strides."""
        if name in FEATURES:
            return tensor.contiguous().view(-1).view(1, -1, *tensor.shape[2:]).detach()
        outer = tensor.shape[:-2]
        whole = tensor.expand(*outer, self.batch, self.length).contiguous()
        return whole.view(-1).view(*outer, 1, -1).detach()


class DecoderCallParser:
    """Parses the calls of one decoder."""

    def __init__(self, decoder: nn.Module, *, has_head: bool) -> None:
        self._has_head = has_head
        self._config: Any = decoder.config
        self._name = type(decoder).__name__
        self.names = [*inspect.signature(decoder.forward).parameters]
        self.cache_name = cache_name_of(decoder)

    def parse(self, args: Any, kwargs: Any) -> DecoderCall:
        """Parse a call. Raises UnsupportedError for any argument that would otherwise be lost."""
        if self.cache_name is None:
            raise UnsupportedError(f"{self._name} takes no `Cache`.", "use the model unwrapped.")
        if torch.is_grad_enabled():
            fix = "call the model under `torch.no_grad()`."
            raise UnsupportedError("gradients are enabled, and graphs are for inference.", fix)
        keywords = self.keywords_of(args, kwargs)
        given = {name: value for name, value in keywords.items() if value is not None}
        for flag in _OUTPUT_FLAGS:
            if given.pop(flag, False) or getattr(self._config, flag, False):
                cause = f"`{flag}` collects results in Python, which a replay does not run."
                raise UnsupportedError(cause, "leave it out where speed matters.", quietly=True)
        for name in _FOR_THE_CALLER if self._has_head else ():
            given.pop(name, None)
        tokens = {name: given.pop(name) for name in TOKEN_DIMS if name in given}
        caches = [given.pop(name) for name in CACHE_NAMES if name in given]
        use_cache = given.pop("use_cache", getattr(self._config, "use_cache", False))
        call = DecoderCall(
            tokens,
            *_sizes_of(tokens),
            mask=given.pop("attention_mask", None),
            cache=caches[0] if caches else None,
            encoder_states=given.pop("encoder_hidden_states", None),
            encoder_mask=given.pop("encoder_attention_mask", None),
            return_dict=given.pop("return_dict", self._config.return_dict),
            keywords=keywords,
        )
        if given:
            raise UnsupportedError(
                f"{self._name} is given `{min(given)}`, whose effect on a batch is not known.",
                "leave it out, if the model does not need it.",
            )
        if caches and not use_cache:
            cause = "models differ on what a cache means under `use_cache=False`."
            raise UnsupportedError(cause, "pass `use_cache=True`, or no cache.")
        if call.encoder_states is not None and type(call.cache) is not EncoderDecoderCache:
            cause = "cross-attention has no cache to keep the encoder's keys in."
            raise UnsupportedError(cause, "pass an `EncoderDecoderCache`.", quietly=True)
        if use_cache and not caches:
            call.cache, call.makes_cache = self.new_cache(), True
        if call.cache is not None:
            _check_cache(call.own_cache)
        return call

    def keywords_of(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def new_cache(self) -> Any:
        try:
            return DynamicCache(config=self._config)
        except (AttributeError, KeyError, ValueError) as error:
            cause = f"no `DynamicCache` can be made for it: {summary_of(error)}"
            raise UnsupportedError(cause) from None


def cache_name_of(module: nn.Module) -> str | None:
    """Return the name of the cache parameter of `forward`, which differs between releases."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def _sizes_of(tokens: dict[str, Any]) -> tuple[int, int]:
    """Return the batch size and length. Bad arguments are left for the model itself to report."""
    main = [tokens[name] for name in ("input_ids", "inputs_embeds") if name in tokens]
    are_tensors = all(isinstance(t, Tensor) and t.dim() in _RANKS[n] for n, t in tokens.items())
    if len(main) == 1 and are_tensors and main[0].numel():
        batch, length = main[0].shape[:2]
        shapes = {
            name: x.shape[:2] if name in FEATURES else x.shape[-2:] for name, x in tokens.items()
        }
        if shapes.get("position_ids") == (1, length):
            del shapes["position_ids"]
        if all(shape == (batch, length) for shape in shapes.values()):
            return batch, length
    cause = "its tokens are not given as tensors of [batch, length]."
    raise UnsupportedError(cause, "give them that shape.", quietly=True)


def _check_cache(cache: Any) -> None:
    """Refuse an unknown cache, which might keep its inputs or need arguments that we omit."""
    name = type(cache).__name__
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        name = f"offloaded {name}" if getattr(cache, "offloading", False) else name
        fix = "leave the cache to `generate`, or pass a plain `DynamicCache` or `StaticCache`."
        raise UnsupportedError(f"it is not known what its {name} keeps and reads.", fix)
    for layer in cache.layers:
        if type(layer).__module__ != cache_utils.__name__:
            raise UnsupportedError(f"its cache has a layer of its own, a {type(layer).__name__}.")
        if getattr(layer, "record_past", False) and hasattr(layer, "conv_states"):
            cause = "its cache keeps past recurrent states, for assisted generation."
            raise UnsupportedError(cause, "generate without an assistant.")
