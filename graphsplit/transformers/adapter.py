"""Choose the adapter for a model that is, or holds, a model of transformers."""

import sys
from typing import Any

from transformers import PreTrainedModel

from graphsplit.adapters import Adapter, AdapterHost
from graphsplit.transformers.decoders import adapt_decoder
from graphsplit.transformers.encoders import adapt_encoder
from graphsplit.transformers.sentences import adapt_sentence_model


def adapt(model: Any, host: AdapterHost) -> Adapter | None:
    """Return an adapter for `model`, or None if it is to run like any other model."""
    is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    pretrained = model.get_base_model() if is_peft else model
    if not isinstance(pretrained, PreTrainedModel):
        return adapt_sentence_model(model, host)
    if host.has_own_cuts:
        return None
    return adapt_decoder(model, pretrained, host) or adapt_encoder(model, pretrained, host)
