"""The adapter for a text encoder, such as BERT. It pads the batch and the length of each call.

The model runs as it is. Padding shows for itself that the results are right, so nothing is probed.
"""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import graphsplit
from graphsplit.adapters import Adapter, AdapterHost, Report, warm_up_sizes

# A multiple-choice head has a dim between the batch and the length, and positions may lack a batch.
_TOKEN_DIMS = {
    **dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (0, -1)),
    "inputs_embeds": (0, -2),
    "position_ids": (-2, -1),
    "global_attention_mask": (0, -1),
    **dict.fromkeys(["bbox", "labels"], (0, 1)),
    **dict.fromkeys(["start_positions", "end_positions"], (0, None)),
}
# RoBERTa and its kin count positions from this.
_FIRST_POSITION = 2


def adapt_encoder(model: nn.Module, pretrained: Any, host: AdapterHost) -> Adapter | None:
    """Return an adapter for `model`, or None unless it encodes text alone.

    `pretrained` is `model` itself, or the transformers model inside it. It has no causal decoder.
    """
    names = inspect.signature(pretrained.forward).parameters.keys()
    takes_text = {"input_ids", "attention_mask"} <= names and "decoder_input_ids" not in names
    is_text_only = pretrained.input_modalities in ("text", ("text",), ["text"])
    # A full graph has no room for the cuts that padding makes.
    is_whole = host.options.get("graphs") == "full"
    if not (takes_text and is_text_only) or is_whole:
        return None
    return _EncoderAdapter(model, pretrained, host)


class _EncoderAdapter(Adapter):
    def __init__(self, model: nn.Module, pretrained: Any, host: AdapterHost) -> None:
        self._pretrained = pretrained
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        dims = {name: x for name, x in _TOKEN_DIMS.items() if takes_any or name in parameters}
        self._fast = graphsplit.wrap(model, host.mode, **{**host.options, "token_dims": dims})

    @property
    def model(self) -> Any:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fast(*args, **_sorted(kwargs))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fast.forward(*args, **_sorted(kwargs))

    def takes(self, args: Any, kwargs: Any) -> bool:
        """Whether the call has a batch of tokens. If not, the model reports that itself."""
        if isinstance(ids := args[0] if args else kwargs.get("input_ids"), Tensor):
            return ids.dim() > 1
        return isinstance(features := kwargs.get("inputs_embeds"), Tensor) and features.dim() > 2

    @property
    def warm_up_sizes(self) -> Sequence[tuple[int, ...]]:
        positions = getattr(self._pretrained.config, "max_position_embeddings", None) or sys.maxsize
        # A text has at least its two special tokens, and a length of 1 would be traced again.
        return [
            (batch, min(length, positions - _FIRST_POSITION))
            for batch, length in warm_up_sizes(self._fast)
            if 1 < length <= positions
        ]

    def warm_up_step(self, *counts: int) -> None:
        """Run a batch as a tokenizer gives it. One with token types may come without them too."""
        ids = torch.zeros(counts, dtype=torch.long, device=self._pretrained.device)
        mask = torch.ones_like(ids)
        with torch.no_grad():
            self.model(input_ids=ids, attention_mask=mask)
            if getattr(self._pretrained.config, "type_vocab_size", 0) > 1:
                self.model(input_ids=ids, token_type_ids=ids.clone(), attention_mask=mask)

    def explain(self, args: Any, kwargs: Any) -> Report:
        return graphsplit.explain(self._fast, *args, **kwargs)

    def drop_recordings(self) -> None:
        graphsplit.drop_recordings(self._fast)


def _sorted(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Tokenizers differ on the order of their keywords, which is part of a call's key."""
    return {name: kwargs[name] for name in sorted(kwargs)}
