"""Find out whether a model is supported, by running its patched decoder on a scratch batch.

Between the split points, the patched decoder runs the model's own kernels on the same rows, and at
them, the model's own functions. So it must give the model's result, all but bit for bit, for a
padded prompt and the token after it. That catches most of what `SiteObserver` has no check for.
"""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import graphsplit
from graphsplit.adapters import summary_of
from graphsplit.transformers import interfaces, internals
from graphsplit.transformers.calls import CACHE_NAMES, FEATURES, DecoderCall, DecoderCallParser
from graphsplit.transformers.errors import OWN_ATTENTION, UnsupportedError
from graphsplit.transformers.kernels import references
from graphsplit.transformers.patched_decoder import PatchedDecoder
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
from graphsplit.transformers.static_buffers import SLOT_MULTIPLE
from graphsplit.transformers.steps import (
    KNOWN_CONSTANTS,
    PiecewiseStep,
    avoiding_cudnn,
    kernel_settings,
)

SMALLEST_PROBE = 2, 5
"""The batch size and prompt length that are enough to probe transformers' own layers."""
_ENCODER_LENGTH = 7

_CONSTANTS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class ProbeResult:
    """What the probe found for the calls of one signature."""

    sites: Mapping[int, Site]
    takes_positions: bool
    reads_length: bool
    output_class: Any = None
    cache_key: str | None = None
    supports_kernels: bool = False
    """Whether our kernels compute what the model's attention does, so decode can be one graph."""
    kernel_call: tuple[Any, Any] | None = None
    """Scratch arguments with which the decode kernel can be compiled ahead."""

    def flat_arguments(self, call: DecoderCall) -> dict[str, Any]:
        """Return the arguments of `FlatStack` for this call."""
        tensors = dict(call.tokens)
        if self.takes_positions and "position_ids" not in tensors:
            tensors["position_ids"] = call.slots()
        if self.reads_length:
            tensors["slots"] = call.slots()
        if any(isinstance(site, DeltaRuleSite) for site in self.sites.values()):
            tensors["real_tokens"] = call.real_tokens()
        given: dict[str, Any] = {name: call.flatten(name, x) for name, x in tensors.items()}
        if call.encoder_states is not None:
            given["encoder_width"] = call.encoder_states.shape[-1]
        return given


def probe(
    decoder: Any,
    patched: PatchedDecoder,
    parser: DecoderCallParser,
    like: DecoderCall,
    shape: tuple[int, int],
) -> ProbeResult:
    """Probe the decoder with scratch calls that are `like` this one, or raise UnsupportedError.

    The model's state and the random generators are left as they were.
    """
    if not patched.has_split_points:
        raise UnsupportedError(OWN_ATTENTION)
    devices = [like.device] if like.device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            return _ProbeRun(decoder, patched, parser, like, shape[0]).run(shape[1])
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{type(decoder).__name__} uses its cache, masks or attention in a way of its own: "
            f"cut at transformers' interfaces, it raised {summary_of(error)}"
        ) from None


def _are_close(ours: Tensor, theirs: Tensor, roundings: int) -> bool:
    """Whether the norm of the difference is within so many roundings. NaN is never close."""
    limit = roundings * max(torch.finfo(theirs.dtype).eps, 1e-4)
    return bool((ours.float() - theirs.float()).norm() <= limit * theirs.float().norm())


class SiteObserver:
    """Follows one run of the patched decoder, and records each call site or why it is refused."""

    def __init__(self, originals: list[Any]) -> None:
        self.sites: dict[int, Site] = {}
        self.reads_length = False
        self.experts: list[tuple[Any, Tensor, Tensor]] = []
        """Each module of experts, with our result and its own."""
        self._originals = originals
        self._stored: list[tuple[Tensor, Tensor, int]] = []
        self._unread: set[int] = set()

    def on_cache_update(self, key: Tensor, value: Tensor, layer: int) -> None:
        self.finish()
        self._stored.append((key, value, layer))
        self._unread.add(layer)

    def finish(self) -> None:
        if self._unread:
            raise UnsupportedError(OWN_ATTENTION)

    def on_attention(
        self, substitute: Any, key: Tensor, value: Tensor, mask: Any, given: Any
    ) -> None:
        module = self._originals[substitute.graphsplit_site]
        name, given, is_cross = type(module).__name__, dict(given), not key.shape[-1]
        layer = next((i for k, v, i in self._stored if k is key and v is value), None)
        if is_cross:
            layer = module.layer_idx
        elif layer is None:
            raise UnsupportedError(f"{name} attends to other keys or values than it caches.")
        if not isinstance(mask, str | None) or mask not in (
            (BIDIRECTIONAL, None) if is_cross else (FULL, SLIDING)
        ):
            raise UnsupportedError(f"{name} makes or changes its own attention mask.")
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
        self._add(substitute, site)

    def on_delta_rule(self, substitute: Any, functions: ModuleType) -> None:
        self._add(substitute, DeltaRuleSite(substitute.layer_idx, functions))

    def on_rotary(self, substitute: Any) -> None:
        self._add(substitute, RotarySite(self._originals[substitute.graphsplit_site].forward))

    def on_mixer(self, substitute: Any, args: Any, kwargs: Any) -> None:
        module = self._originals[substitute.graphsplit_site]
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
        self._add(substitute, site)

    def on_experts(self, substitute: Any, args: Any, ours: Tensor) -> Tensor:
        """Keep both results, and return the model's own so that later layers match bit for bit."""
        module = self._originals[substitute.graphsplit_site]
        self.experts.append((module, ours, theirs := module.forward(*args)))
        return theirs

    def _add(self, substitute: Any, site: Site) -> None:
        if self.sites.setdefault(substitute.graphsplit_site, site) is not site:
            name = type(self._originals[substitute.graphsplit_site]).__name__
            raise UnsupportedError(f"it calls one {name} more than once in a step.")


def _attention_of(module: Any) -> Any:
    name = internals.attention_name(module.config)
    own = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    function = ALL_ATTENTION_FUNCTIONS.get_interface(name, own)
    is_stock = name in ("eager", "sdpa") or name.startswith("flash_attention")
    if not is_stock or not function.__module__.startswith("transformers"):
        raise UnsupportedError(
            f"it has its own attention function, {name!r}.",
            'load the model with `attn_implementation="sdpa"`.',
        )
    return function


def _constants(owner: str, given: dict[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        if not isinstance(value, _CONSTANTS):
            raise UnsupportedError(
                f"{owner} takes `{name}`, and it is not known how to batch that."
            )
    return given


class _CheckedStep(PiecewiseStep):
    """A step that also checks the decode kernel's reference against the model's attention."""

    kernel_agrees = True
    kernel_call: tuple[Any, Any] | None = None
    """The arguments of the first site's call."""

    def call_attention(
        self, site: AttentionSite, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        result = super().call_attention(site, query, keys, values, sinks)
        if self.length == 1:
            held = keys.shape[2]
            new = keys[:, :, -1].clone(), values[:, :, -1].clone()
            span = self._span(self._call.encoder_mask if site.is_cross else self._call.mask, keys)
            args = query[:, :, 0], new, keys.clone(), values.clone(), span
            bias = None if site.bias_from is None else self.bias(site, held)[0, :, 0]
            kwargs = kernel_settings(site, keys.shape[3])
            kwargs.update(sinks=sinks, bias=bias)
            self.kernel_call = self.kernel_call or (args, kwargs)
            ours = references.decode_attention(*args, **kwargs)
            given = {name for name, value in site.constants.items() if value}
            self.kernel_agrees &= given <= KNOWN_CONSTANTS and _are_close(ours, result[:, 0], 8)
        return result

    def _span(self, mask: Tensor | None, keys: Tensor) -> references.KVSpan:
        """Return a span laid out like the static buffers', so Triton compiles the same kernel."""
        batch, kv_heads, held, _ = keys.shape
        is_real = keys.new_ones(batch, -(-held // SLOT_MULTIPLE) * SLOT_MULTIPLE, dtype=torch.bool)
        if mask is not None:
            is_real[:, :held] = mask[:, -held:]
        counters = keys.new_zeros(batch * kv_heads, dtype=torch.int32)
        return references.KVSpan(counters[0] + held - 1, counters[0] + 0, is_real, counters)


class _ProbeRun:
    """One run of the probe: a padded prompt, then one decode step."""

    def __init__(
        self,
        decoder: Any,
        patched: PatchedDecoder,
        parser: DecoderCallParser,
        like: DecoderCall,
        batch: int,
    ) -> None:
        self._decoder, self._patched, self._parser, self._like = decoder, patched, parser, like
        self._batch = batch
        self._name = type(decoder).__name__
        self._generator = torch.Generator().manual_seed(0)
        self._length = 0
        self._encoder: tuple[Tensor | None, Tensor | None] = None, None
        if like.encoder_states is not None:
            states = self._random(_ENCODER_LENGTH, like.encoder_states)
            self._encoder = (
                states,
                None if like.encoder_mask is None else self._mask(_ENCODER_LENGTH),
            )

    def run(self, length: int) -> ProbeResult:
        like, cache = self._like, None
        if like.encoder_states is not None:
            cache = EncoderDecoderCache(self._parser.new_cache(), self._parser.new_cache())
        elif like.cache is not None:
            cache = self._parser.new_cache()
        call, ours = self._next_call(length, cache), copy.deepcopy(cache)
        probed = self._find_sites(replace(call, cache=ours))
        # A model may make itself a different cache from ours.
        output = self._own_output(replace(call, cache=None) if like.makes_cache else call)
        self._compare(probed, replace(call, cache=ours), output)
        cache = self._cache_in(output)
        cache_key = next((name for name in CACHE_NAMES if name in output), None)
        if others := output.keys() - {"last_hidden_state", cache_key}:
            raise UnsupportedError(f"{self._name} also returns `{min(others)}`.")
        if type(cache) is not type(ours):
            raise UnsupportedError(
                f"{self._name} makes a cache of its own, a {type(cache).__name__}."
            )
        probed = replace(probed, output_class=type(output), cache_key=cache_key)
        if cache is None:
            return probed
        call = self._next_call(1, cache)
        step = self._compare(probed, replace(call, cache=ours), self._own_output(call))
        # Positions have a new address on each call.
        mixers = [site for site in probed.sites.values() if isinstance(site, MixerSite)]
        is_supported = step.kernel_agrees and not any(site.takes_positions for site in mixers)
        return replace(
            probed,
            supports_kernels=is_supported,
            kernel_call=step.kernel_call if is_supported else None,
        )

    def _find_sites(self, call: DecoderCall) -> ProbeResult:
        """Find the call sites. This run gets every optional argument, and its ops do nothing."""
        takes_positions = "position_ids" in self._parser.names
        given = ProbeResult({}, takes_positions, True).flat_arguments(call)
        given["real_tokens"] = call.flatten("real_tokens", call.real_tokens())
        observer = self._observe(given, None)[1]
        return ProbeResult(observer.sites, takes_positions, observer.reads_length)

    def _observe(
        self, given: dict[str, Any], step: PiecewiseStep | None
    ) -> tuple[Tensor, SiteObserver]:
        observer = SiteObserver(self._patched.originals)
        token = interfaces.observer.set(observer)
        try:
            with graphsplit.metadata(graphsplit_step=step):
                hidden_states = self._patched.flat(**given)
        finally:
            interfaces.observer.reset(token)
        observer.finish()
        return hidden_states, observer

    def _compare(self, probed: ProbeResult, call: DecoderCall, output: Any) -> _CheckedStep:
        step = _CheckedStep(
            call, probed.sites, self._decoder.config, self._patched.guard.weight, False
        )
        ours, observer = self._observe(probed.flat_arguments(call), step)
        for module, our_sum, own_sum in observer.experts:
            if not _are_close(our_sum, own_sum, 8):
                raise UnsupportedError(
                    f"{type(module).__name__} computes more than its interface says."
                )
        theirs = output.last_hidden_state
        if observer.sites != probed.sites or not _are_close(ours.view_as(theirs), theirs, 1):
            if self._decoder.training:
                raise UnsupportedError("the model is in training mode.", "call `model.eval()`.")
            raise UnsupportedError(
                f"{self._name} gives another result for a batch than for the same tokens in one "
                "row, so it mixes tokens, or counts them, outside its attention."
            )
        return step

    def _own_output(self, call: DecoderCall) -> Any:
        with avoiding_cudnn(call.device):
            return self._decoder.forward(**self._keywords(call))

    def _keywords(self, call: DecoderCall) -> dict[str, Any]:
        given = {
            "attention_mask": call.mask,
            str(self._parser.cache_name): call.cache,
            "encoder_hidden_states": call.encoder_states,
            "encoder_attention_mask": call.encoder_mask,
        }
        given = {name: value for name, value in given.items() if value is not None}
        return (
            call.tokens | given | {"use_cache": self._like.cache is not None, "return_dict": True}
        )

    def _cache_in(self, output: Any) -> Any:
        return next((output[name] for name in CACHE_NAMES if name in output), None)

    def _next_call(self, length: int, cache: Any) -> DecoderCall:
        """Return a call with the next tokens of a batch whose first row starts with padding."""
        self._length += length
        mask = self._mask(self._length)
        tokens = {}
        for name, like in self._like.tokens.items():
            if name == "position_ids":
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -length:]
                tokens[name] = positions.expand(*like.shape[:-2], -1, -1)
            elif name in FEATURES:
                tokens[name] = self._random(length, like)
            else:
                is_text = name == "input_ids"
                choices = self._decoder.get_input_embeddings().weight.shape[0] if is_text else 2
                ids = torch.randint(
                    choices, (self._batch, length), generator=self._generator, device="cpu"
                )
                tokens[name] = ids.to(like)
        return DecoderCall(tokens, self._batch, length, mask, cache, *self._encoder)

    def _mask(self, length: int) -> Tensor:
        mask = torch.ones(self._batch, length, dtype=torch.long, device=self._like.device)
        mask[0, 0] = 0
        return mask

    def _random(self, length: int, like: Tensor) -> Tensor:
        shape = self._batch, length, *like.shape[2:]
        return torch.randn(shape, generator=self._generator, device="cpu").to(like)
