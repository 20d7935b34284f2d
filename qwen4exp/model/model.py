"""Qwen4Exp's text model, which also holds the draft layer and the vision tower."""

import copy
from collections.abc import Iterable

from torch import Tensor, nn

from qwen4exp.config import Config
from qwen4exp.model.layers import DecoderLayer, HyperConnection, RotaryEmbedding
from qwen4exp.model.modules import Weight
from qwen4exp.model.mtp import Drafter
from qwen4exp.model.state import LayerState
from qwen4exp.model.vision import VisionTower
from qwen4exp.ops.mailbox import new_mailbox
from qwen4exp.ops.vocabulary import embed, write_logits


class Qwen4Exp(nn.Module):
    """The embedding, the decoder layers, a final hyper-connection and the head.

    The residual is `hc_count` streams wide, and there is no final norm:

        X[c] = embed_tokens[token]            for each stream c: [tokens, streams, hidden]
        X = layer(X)                          for each `DecoderLayer`
        x = hyper_connection_mixer(X)         [tokens, hidden]
        logits = lm_head @ x                  [tokens, vocabulary]
    """

    def __init__(self, config: Config, with_mtp: bool = False) -> None:
        super().__init__()
        self.config = config
        self.first_token, tokens = config.shard.rows(config.vocab_size)
        self.embed_tokens = Weight(tokens, config.hidden_size)
        self.rotary = RotaryEmbedding(config)
        self.layers = nn.ModuleList(
            DecoderLayer(config, i) for i in range(config.num_hidden_layers)
        )
        self.hyper_connection_mixer = HyperConnection(config, injects=False)
        if not config.tie_word_embeddings:
            self.lm_head = Weight(tokens, config.hidden_size)
        self.mailbox = nn.Buffer(new_mailbox(config.num_experts), persistent=False)
        self.mtp = Drafter(config) if with_mtp else None
        self.visual = VisionTower(config.vision) if config.vision else None

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        state: Iterable[LayerState],
        embeddings: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the final streams X, for `mtp`, and the hidden states x, for `logits`.

        `ids` is [tokens] and `positions` is [tokens, 3]. If `embeddings` are given, they replace
        those of the ids. PLE hashes the ids either way.
        """
        x = self.embed(ids) if embeddings is None else embeddings
        streams = x[:, None].expand(-1, self.config.hc_count, -1)
        cos_sin, residual = self.rotary(positions, x.dtype), None
        for layer, layer_state in zip(self.layers, state, strict=True):
            streams, residual = layer(streams, residual, ids, cos_sin, layer_state, self.mailbox)
        return self.hyper_connection_mixer(streams, residual, self.mailbox)[:2]

    def without_tower(self) -> "Qwen4Exp":
        """Return a model that shares the rest, since breakable mode checks each weight it holds."""
        other = copy.copy(self)
        other._modules = self._modules | {"visual": None}
        return other

    @property
    def head(self) -> Tensor:
        return (self.embed_tokens if self.config.tie_word_embeddings else self.lm_head).weight

    def embed(self, ids: Tensor) -> Tensor:
        return embed(ids, self.embed_tokens.weight, self.first_token)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head. This is not part of `forward`, since most prefill rows need no logits."""
        out = hidden.new_empty(len(hidden), self.config.vocab_size)
        return write_logits(hidden, self.head, self.first_token, out)
