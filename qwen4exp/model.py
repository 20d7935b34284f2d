"""Qwen4Exp's text model, on a flat batch of tokens from any number of requests.

Modules carry the checkpoint's names. Only the split ops `gdn`, `qsa` and `ple` look beyond a
token's own row: they learn of requests from the call's metadata, and keep their state in the pool.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen4exp import ngrams
from qwen4exp.config import Config
from qwen4exp.ops.experts import experts
from qwen4exp.ops.gdn import gdn
from qwen4exp.ops.norm import norm, rms
from qwen4exp.ops.ple import ple
from qwen4exp.ops.qsa import qsa
from qwen4exp.state import LayerState


class Qwen4Exp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Weight(config.vocab_size, config.hidden_size)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
        self.hyper_connection_mixer = Mixer(config)
        if not config.tie_word_embeddings:
            self.lm_head = Weight(config.vocab_size, config.hidden_size)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        state: Sequence[LayerState],
        embeddings: Tensor | None = None,
    ) -> Tensor:
        """[tokens] ids at [tokens, 3] positions -> [tokens, hidden], for `logits`.

        `embeddings` stand in for those of the ids. PLE hashes the ids either way.
        """
        x = self.embed(ids) if embeddings is None else embeddings
        streams = x[:, None].expand(-1, self.config.hc_count, -1)
        turns = self.rotary(positions).to(x.dtype)
        for layer, layer_state in zip(self.layers, state, strict=True):
            streams = layer(streams, ids, turns, layer_state)
        return self.hyper_connection_mixer(streams)

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.embed_tokens.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apart from `forward`, because most rows of a prefill need none."""
        head = self.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        return F.linear(hidden, head.weight)


class Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.ple = PLE(config, index) if index in config.ple_layers else None
        self.attn_hyper_connection = HyperConnection(config)
        self.is_qsa = index in config.qsa_layers
        if self.is_qsa:
            self.self_attn = QSA(config)
        else:
            self.linear_attn = GDN(config)
        self.mlp_hyper_connection = HyperConnection(config)
        self.mlp = MoE(config)

    def forward(self, streams: Tensor, ids: Tensor, turns: Tensor, state: LayerState) -> Tensor:
        if self.ple is not None:
            streams = streams + self.ple(streams, ids, state)
        x, inject = self.attn_hyper_connection(streams)
        y = self.self_attn(x, turns, state) if self.is_qsa else self.linear_attn(x, state)
        streams = streams + inject * y[:, None]
        x, inject = self.mlp_hyper_connection(streams)
        return streams + inject * self.mlp(x)[:, None]


class Mixer(nn.Module):
    """Reads one vector from the streams: their gated mean."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.count, self.eps = config.hc_count, config.rms_norm_eps
        width = config.hc_count * config.hidden_size
        self.hc_norm = Weight(width)
        self.input_mix_weight_down = linear(width, config.hc_lowrank)
        self.input_mix_weight_up = linear(config.hc_lowrank, width)

    def forward(self, streams: Tensor) -> Tensor:
        return self.mix(norm(streams, self.hc_norm.weight, self.eps))

    def mix(self, n: Tensor) -> Tensor:
        low_rank = F.silu(self.input_mix_weight_down(n.flatten(1)) / self.count)
        return (self.input_mix_weight_up(low_rank).sigmoid().view_as(n) * n).mean(1)


class HyperConnection(Mixer):
    """Also gives the weights, [tokens, streams, 1], by which a result goes back to the streams."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.block_inject_weight = linear(config.hc_count * config.hidden_size, config.hc_count)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        n = norm(streams, self.hc_norm.weight, self.eps)
        inject = 2 * torch.sigmoid(self.block_inject_weight(n.flatten(1)) / self.count)
        return self.mix(n), inject[..., None]


class GDN(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        self.eps = config.rms_norm_eps
        self.activation = nn.Sigmoid() if config.output_gate_type == "sigmoid" else nn.SiLU()
        self.in_proj_qkv = linear(hidden, config.gdn_conv_dim)
        self.in_proj_z = linear(hidden, heads * config.linear_value_head_dim)
        self.in_proj_a, self.in_proj_b = linear(hidden, heads), linear(hidden, heads)
        self.conv1d = Weight(config.gdn_conv_dim, 1, config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.norm = Weight(config.linear_value_head_dim)
        self.out_proj = linear(heads * config.linear_value_head_dim, hidden)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        qkv, z, a, b = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)
        weights = self.conv1d.weight, self.A_log, self.dt_bias
        o = gdn(qkv, a, b, *weights, state["conv_ring"], state["recurrent"])
        # The one norm whose weight has no `1 +`.
        y = rms(o, self.eps) * self.norm.weight * self.activation(z.view_as(o).float())
        return self.out_proj(y.to(x.dtype).flatten(1))


class QSA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.dim = config.hidden_size, config.head_dim
        self.budget, self.eps = config.indexer_budget, config.rms_norm_eps
        self.q_proj = linear(hidden, config.num_attention_heads * 2 * self.dim)
        self.k_proj = linear(hidden, config.num_key_value_heads * self.dim)
        self.v_proj = linear(hidden, config.num_key_value_heads * self.dim)
        self.o_proj = linear(config.num_attention_heads * self.dim, hidden)
        self.q_norm, self.k_norm = Weight(self.dim), Weight(self.dim)
        self.indexer = Indexer(config)

    def forward(self, x: Tensor, turns: Tensor, state: LayerState) -> Tensor:
        q, gate = self.q_proj(x).unflatten(1, (-1, 2, self.dim)).unbind(2)
        k = self.k_proj(x).unflatten(1, (-1, self.dim))
        v = self.v_proj(x).unflatten(1, (-1, self.dim))
        index_q, index_k = self.indexer(x)
        norms = self.q_norm.weight, self.k_norm.weight
        index_norms = self.indexer.q_layernorm.weight, self.indexer.k_layernorm.weight
        caches = state["kv_cache"], state["index_cache"], state["index_ring"]
        o = qsa(
            q, k, v, index_q, index_k, turns, *norms, *index_norms, *caches, self.budget, self.eps
        )
        return self.o_proj((o * gate.sigmoid()).flatten(1))


class Indexer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dim = config.indexer_head_dim
        self.index_qk_proj = linear(config.hidden_size, (config.indexer_n_heads + 1) * self.dim)
        self.q_layernorm, self.k_layernorm = Weight(self.dim), Weight(self.dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.index_qk_proj(x).unflatten(1, (-1, self.dim))
        return heads[:, :-1], heads[:, -1]


class Rotary(nn.Module):
    """[tokens, 3] positions in time, height and width -> float32 [tokens, cosines + sines]."""

    frequencies: Tensor
    axes: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        pairs = range(config.rotary_dim // 2)
        axes = [i % 3 if i // 3 < config.mrope_section[i % 3] else 0 for i in pairs]
        frequencies = 1 / config.rope_theta ** (constant(pairs).float() / len(pairs))
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("axes", constant(axes), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions.index_select(1, self.axes) * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1)


class PLE(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.hc_count * config.hidden_size
        self.eos, self.eps = config.eos_token_ids[0], config.rms_norm_eps
        self.ple_embedding = NgramTable(config, config.ple_layers.index(index))
        self.key_proj = Weight(width, config.ple_embed_dim)
        self.value_proj = Weight(config.hidden_size, config.ple_embed_dim)
        self.norm_key, self.norm_query, self.norm_conv = Weight(width), Weight(width), Weight(width)
        self.conv1d = Weight(width, 1, config.ple_conv_kernel_size)

    def forward(self, streams: Tensor, ids: Tensor, state: LayerState) -> Tensor:
        projections = self.key_proj.weight, self.value_proj.weight
        norms = self.norm_key.weight, self.norm_query.weight, self.norm_conv.weight
        weights = *self.ple_embedding.tensors(), *projections, *norms, self.conv1d.weight
        return ple(streams, ids, *weights, state["id_ring"], state["ple_ring"], self.eos, self.eps)


class NgramTable(nn.Module):
    def __init__(self, config: Config, ordinal: int) -> None:
        super().__init__()
        sizes = ngrams.head_sizes(config, ordinal)
        *offsets, rows = itertools.accumulate(sizes, initial=0)
        rows += -rows % config.make_ngram_vocab_size_divisible_by
        self.ngram_embedding = Weight(rows, config.ple_embed_dim // config.ngram_heads)
        self.layer_multipliers = nn.Buffer(constant(ngrams.multipliers(config, ordinal)))
        self.ngram_heads_vocab_sizes = nn.Buffer(constant(sizes))
        self.ngram_heads_offsets = nn.Buffer(constant(offsets))

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        sizes, offsets = self.ngram_heads_vocab_sizes, self.ngram_heads_offsets
        return self.ngram_embedding.weight, self.layer_multipliers, sizes, offsets


class MoE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k, self.renormalizes = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = linear(config.hidden_size, config.num_experts)
        self.experts = Experts(config)
        self.shared_expert = MLP(config.hidden_size, config.shared_expert_intermediate_size)
        self.shared_expert_gate = linear(config.hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        p, chosen = self.gate(x).float().softmax(-1).topk(self.top_k)
        if self.renormalizes:
            p = p / p.sum(-1, keepdim=True)
        shared, gate = self.shared_expert(x), self.shared_expert_gate(x)
        routed = self.experts(x, chosen)
        return (p.to(x.dtype)[..., None] * routed).sum(1) + gate.sigmoid() * shared


class Experts(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = parameter(count, 2 * width, hidden)
        self.down_proj = parameter(count, hidden, width)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        return experts(x, chosen, self.gate_up_proj, self.down_proj)


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Weight(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = parameter(*shape)


def parameter(*shape: int) -> nn.Parameter:
    """On the meta device, like all parameters until `weights.allocate` gives them memory."""
    return nn.Parameter(torch.empty(shape, device="meta"))


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, device="meta")


def constant(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu")
