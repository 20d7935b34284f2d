"""The adapter for a model with a causal decoder: which calls it takes, warming up, `explain`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

import graphsplit
from graphsplit.adapters import Adapter, AdapterHost, Report, Uncaptured
from graphsplit.transformers import internals
from graphsplit.transformers.calls import CACHE_NAMES
from graphsplit.transformers.dispatch import CAPTURE_SIZES, DecoderDispatcher, reports
from graphsplit.transformers.errors import ExplainedError, UnsupportedError
from graphsplit.transformers.proxy import proxy_of

_WARM_UP_TOKENS = 4
_REPLACED_CALL = UnsupportedError(
    "its `forward` has been replaced, as by `torch.compile` or a `device_map` of several devices.",
    "wrap the model as it was loaded, on one device.",
)


def adapt_decoder(model: nn.Module, pretrained: Any, host: AdapterHost) -> Adapter | None:
    """Return an adapter for `model`, or None if it has no causal decoder.

    `pretrained` is `model` itself, or the transformers model inside it.
    """
    paths = {id(module): name for name, module in model.named_modules()}
    candidates = pretrained.get_decoder(), pretrained.base_model, *pretrained.children()
    stacks = (x for x in candidates if isinstance(x, PreTrainedModel) and not x.can_generate())
    decoder = next((stack for stack in stacks if id(stack) in paths), pretrained)
    is_causal = pretrained.can_generate() or any(
        getattr(module, "is_causal", False) is True for module in decoder.modules()
    )
    path = paths[id(decoder)]
    return (
        _DecoderAdapter(model, pretrained, path.split(".") if path else [], host)
        if is_causal
        else None
    )


class _DecoderAdapter:
    def __init__(
        self, model: nn.Module, pretrained: Any, path: list[str], host: AdapterHost
    ) -> None:
        self._model, self._pretrained, self._path, self._host = model, pretrained, path, host
        self._chain: list[nn.Module] = []
        self._refresh()

    def _refresh(self) -> None:
        """Rebuild the proxy if the user has replaced a module on the path to the decoder."""
        chain = [self._model]
        for name in self._path:
            chain.append(getattr(chain[-1], name))
        if chain != self._chain:
            self._dispatcher = DecoderDispatcher(chain[-1], self._host, has_head=bool(self._path))
            self.model = proxy_of(self._model, {(*self._path,): self._dispatcher})
            self._chain = chain

    def takes(self, args: Any, kwargs: Any) -> bool:
        cache = _cache_among(args, kwargs)
        if torch.is_grad_enabled():
            return False
        # Without a cache, much of the call is the encoder's work.
        if cache is None and self._pretrained.config.is_encoder_decoder:
            return False
        return self._takes(can_run_whole=cache is None or cache.is_compileable)

    def takes_generate(self, kwargs: Any) -> bool:
        cache = _cache_among((), kwargs)
        return self._takes(can_run_whole=cache is not None and cache.is_compileable)

    def _takes(self, *, can_run_whole: bool) -> bool:
        """Whether the adapter takes a call.

        A call whose shapes repeat `can_run_whole`: it can be captured like that of any other model.
        """
        self._refresh()
        if any(map(internals.has_replaced_call, self._chain)):
            if not can_run_whole:
                self._host.fall_back(_REPLACED_CALL.reason)
            return not can_run_whole
        if not can_run_whole:
            return True
        return self._host.chosen_graphs() != "full" and self._dispatcher.may_be_supported()

    @property
    def warm_up_sizes(self) -> Sequence[tuple[int]]:
        config = self._chain[-1].config
        if self._pretrained.config.is_encoder_decoder:
            return [(1,)]
        # A longer prompt could run past a table of positions.
        longest = getattr(config, "max_position_embeddings", 2**31) - 2 * _WARM_UP_TOKENS
        sizes = {min(size, longest) for size in self._host.capture_sizes or CAPTURE_SIZES}
        return [(size,) for size in sorted({1, *sizes}, reverse=True)]

    def warm_up_step(self, *counts: int) -> None:
        """Run a prompt of this many tokens. For one token, run decode steps at batch size 1."""
        pretrained, (tokens,) = self._pretrained, counts
        if pretrained.main_input_name != "input_ids":
            raise graphsplit.GraphsplitError(
                f"warm_up cannot make up the `{pretrained.main_input_name}` of this model. Give it "
                "a `step` that calls `generate`."
            )
        ids = torch.ones(1, max(tokens, 2), dtype=torch.long, device=pretrained.device)
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        count = _WARM_UP_TOKENS if tokens == 1 else 1
        with torch.no_grad():
            if pretrained.can_generate():
                self.model.generate(**given, min_new_tokens=count, max_new_tokens=count)
            else:
                self.model(**given)

    def explain(self, args: Any, kwargs: Any) -> Report:
        found: list[Report] = []
        token = reports.set(found)
        try:
            with suppress(ExplainedError):
                self.model(*args, **kwargs)
        finally:
            reports.reset(token)
        return found[0] if found else Report([Uncaptured(_REPLACED_CALL.reason.cause, None)], [], 0)

    def drop_recordings(self) -> None:
        self._dispatcher.drop_recordings()


def _cache_among(args: Any, kwargs: Any) -> Any:
    given = [*args, *(kwargs.get(name) for name in CACHE_NAMES)]
    return next((value for value in given if hasattr(value, "is_compileable")), None)
