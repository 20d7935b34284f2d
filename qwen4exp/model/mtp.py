"""The draft layer, for multi-token prediction (MTP). The embedding and the head are the model's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qwen4exp.config import Config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.layers import DecoderLayer, HyperConnection, RotaryEmbedding
from qwen4exp.model.modules import Linear, Weight
from qwen4exp.model.state import LayerState
from qwen4exp.ops.mailbox import new_mailbox
from qwen4exp.ops.norm import norm


class Drafter(nn.Module):
    """Predicts token t + 2 from the model's final streams X at t, and from token t + 1.

    In the notation of `layers`:

        e = fc_embedding @ N(embed_tokens[token t + 1], pre_fc_norm_embedding)
        n = N(flatten(X), pre_fc_norm_hidden)              [streams, hidden]
        Y[c] = fc_hidden @ n[c] + e                        [streams, hidden]
        Y = layers[0](Y)                                   a QSA layer with its own caches
        x = hyper_connection_mixer(Y)                      [hidden]
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.unsupported_mtp:
            raise Qwen4ExpError(
                f"the config's draft layer is not implemented: {config.unsupported_mtp}. Use the "
                "official checkpoint, or set draft_tokens to 0."
            )
        hidden, self.eps = config.hidden_size, config.rms_norm_eps
        self.pre_fc_norm_embedding = Weight(hidden)
        self.pre_fc_norm_hidden = Weight(config.hc_count * hidden)
        self.fc_embedding, self.fc_hidden = Linear(hidden, hidden), Weight(hidden, hidden)
        self.rotary = RotaryEmbedding(config)
        self.layers = nn.ModuleList([DecoderLayer(config, config.draft_layer)])
        self.hyper_connection_mixer = HyperConnection(config, injects=False)
        self.mailbox = nn.Buffer(new_mailbox(config.num_experts), persistent=False)

    def forward(
        self,
        streams: Tensor,
        positions: Tensor,
        embeddings: Tensor,
        state: LayerState,
        proposes: bool,
    ) -> tuple[Tensor, ...]:
        """Return Y, from which a further draft starts, and x, which the model's head takes.

        Unless it `proposes`, it stops once its caches have these tokens, and returns nothing.
        """
        token = self.fc_embedding(norm(embeddings, self.pre_fc_norm_embedding.weight, self.eps))
        # This is one norm over all streams together. A hyper-connection norms each apart.
        normed = norm(streams.flatten(1), self.pre_fc_norm_hidden.weight, self.eps)
        streams = F.linear(normed.unflatten(1, streams.shape[1:]), self.fc_hidden.weight)
        streams, cos_sin = streams + token[:, None], self.rotary(positions, token.dtype)
        layer: Any = self.layers[0]
        if not proposes:
            _, x, _ = layer.attn_hyper_connection(streams, None, self.mailbox)
            layer.self_attn(x, cos_sin, state)
            return ()
        streams, residual = layer(streams, None, None, cos_sin, state, self.mailbox)
        return self.hyper_connection_mixer(streams, residual, self.mailbox)[:2]
