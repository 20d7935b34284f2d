"""The decoder layer and its blocks, on a flat batch of tokens from any number of requests.

Modules carry the checkpoint's names, or list them where projections are merged. Only the split ops
`gdn`, `qsa` and `ple` look beyond a token's own row: they find the requests in the call's metadata,
and keep their state in the pool. What follows an op in a `fusible` method is plain torch, which the
passes fuse into that op. The `mailbox` is scratch memory for kernels, and has no part in a result.

With tensor parallelism, each rank has the config of its own shard, and the ranks' block outputs add
up to the whole.

The equations in the docstrings are for the token at index t, and use this notation:

    X           the residual streams, [streams, hidden]; X[c] is stream c
    x           a block's input, [hidden]
    W @ x       a projection, where W is [outputs, inputs] and has the checkpoint's name
    a * b       an elementwise product
    rms(x)      x / sqrt(mean(x^2) + eps)
    N(x, w)     rms(x) * (1 + w), in float32
    GN(X, w)    N on each stream, each with its own slice of w
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit
from qwen4exp.config import Config, Shard, Yarn
from qwen4exp.model import ngrams
from qwen4exp.model.modules import Conv, Linear, MergedLinear, Weight, constant, parameter, scales
from qwen4exp.model.state import LayerState
from qwen4exp.ops import moe_tail  # noqa: F401 - it declares an epilogue
from qwen4exp.ops.collectives import all_reduce
from qwen4exp.ops.experts import experts
from qwen4exp.ops.fp8 import blocks
from qwen4exp.ops.gdn import gdn
from qwen4exp.ops.hyper import hyper, write_back
from qwen4exp.ops.ple import ple
from qwen4exp.ops.qsa import qsa
from qwen4exp.ops.rope_table import rope_table
from qwen4exp.ops.router import route

PendingResidual = tuple[Tensor, Tensor]
"""A block's output y, [tokens, hidden], and its weight w for each stream, [tokens, streams].

The residual add `X[c] += w[c] * y` is left to the next hyper-connection, which fuses it.
"""


class DecoderLayer(nn.Module):
    """A token mixer, GDN or QSA, and then an MoE block, each behind a hyper-connection.

        X = X + PLE(X, ids)                   only in the config's `ple_layers`
        x, w = attn_hyper_connection(X)
        X[c] += w[c] * (GDN or QSA)(x)
        x, w = mlp_hyper_connection(X)
        X[c] += w[c] * MoE(x)

    The last add is returned as a `PendingResidual`, and the next layer applies it first.
    """

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.ple = PLE(config, index) if index in config.ple_layers else None
        self.attn_hyper_connection = HyperConnection(config)
        self.is_qsa = config.is_qsa(index)
        if self.is_qsa:
            self.self_attn = QSA(config)
        else:
            self.linear_attn = GDN(config)
        self.mlp_hyper_connection = HyperConnection(config)
        self.mlp = MoE(config)
        self.is_sharded = config.shard.size > 1

    def forward(
        self,
        streams: Tensor,
        residual: PendingResidual | None,
        ids: Tensor | None,
        cos_sin: Tensor,
        state: LayerState,
        mailbox: Tensor,
    ) -> tuple[Tensor, PendingResidual]:
        if self.ple is not None:
            streams = write_back(streams, *residual) if residual else streams
            streams, residual = self.ple(streams, ids, state), None
        streams, x, inject = self.attn_hyper_connection(streams, residual, mailbox)
        y = self.self_attn(x, cos_sin, state) if self.is_qsa else self.linear_attn(x, state)
        streams, x, inject = self.mlp_hyper_connection(
            streams, (self._all_reduce(y), inject), mailbox
        )
        return streams, (self._all_reduce(self.mlp(x, mailbox)), inject)

    def _all_reduce(self, result: Tensor) -> Tensor:
        if self.is_sharded:
            all_reduce(result)
        return result


class HyperConnection(nn.Module):
    """Applies the pending residual add, and reads a block's input from the streams.

        n = GN(X, hc_norm)                                            [streams, hidden]
        low = input_mix_weight_down @ flatten(n) / streams            [rank]
        g = sigmoid(input_mix_weight_up @ silu(low))                  [streams, hidden]
        x = mean over c of g[c] * n[c]                                [hidden]
        w = 2 * sigmoid(block_inject_weight @ flatten(n) / streams)   [streams]

    It returns X, x and w. The final mixer has no `block_inject_weight`, and its w is not used.
    """

    def __init__(self, config: Config, injects: bool = True) -> None:
        super().__init__()
        count, rank, self.eps = config.hc_count, config.hc_lowrank, config.rms_norm_eps
        width = count * config.hidden_size
        self.hc_norm = Weight(width)
        inject = "block_inject_weight" if injects else None
        self.down = MergedLinear(width, {"input_mix_weight_down": rank, inject: count})
        self.input_mix_weight_up = Weight(width, rank)

    def forward(
        self, streams: Tensor, residual: PendingResidual | None, mailbox: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        result, inject = residual or (None, None)
        return hyper(
            streams,
            result,
            inject,
            norm_weight=self.hc_norm.weight,
            down=self.down.weight,
            up=self.input_mix_weight_up.weight,
            mailbox=mailbox,
            eps=self.eps,
        )


class GDN(nn.Module):
    """Gated DeltaNet: linear attention with one [key_dim, value_dim] state S for each value head.

        q, k, v = silu(causal_conv1d(in_proj_qkv @ x))    q, k: [key_heads, key_dim]
        z = in_proj_z @ x                                 v, z: [heads, value_dim]

    Each value head h then uses the q and k of its group's key head, in float32:

        q = l2_normalize(q) / sqrt(key_dim)
        k = l2_normalize(k)
        beta = sigmoid(in_proj_b @ x)[h]
        alpha = exp(-exp(A_log[h]) * softplus((in_proj_a @ x)[h] + dt_bias[h]))
        S = alpha * S                                     S starts at 0
        S = S + outer(k, beta * (v - S^T @ k))
        y[h] = rms(S^T @ q) * norm * gate(z[h])           [value_dim]

    The output is `out_proj @ flatten(y)`. The gate is sigmoid or SiLU, by `output_gate_type`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        heads, self.dim = config.linear_num_value_heads, config.linear_value_head_dim
        self.gate_type, self.eps = config.output_gate_type, config.rms_norm_eps
        sizes = {"qkv": config.gdn_conv_dim, "z": heads * self.dim, "a": heads, "b": heads}
        self.in_proj = MergedLinear(
            config.hidden_size, {f"in_proj_{n}": s for n, s in sizes.items()}
        )
        self.conv1d = Conv(config.gdn_conv_dim, config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.norm = Weight(self.dim)
        self.out_proj = Linear(heads * self.dim, config.hidden_size)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        qkv, z, a, b = self.in_proj(x)
        # The op writes into `y`, since a returned tensor would be copied for the next graph.
        y = z.new_empty(z.shape)
        gdn(
            qkv,
            z.unflatten(1, (-1, self.dim)),
            a,
            b,
            conv_weight=self.conv1d.weight,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=self.norm.weight,
            conv_ring=state["conv_ring"],
            recurrent=state["recurrent"],
            updates=state.get("updates"),
            out=y.unflatten(1, (-1, self.dim)),
            gate_type=self.gate_type,
            eps=self.eps,
        )
        return self.out_proj(y)


class QSA(nn.Module):
    """Sparse grouped-query attention, over the blocks of tokens that an indexer selects.

        q, gate = q_proj @ x                              [heads, 2, dim]
        q = rope(N(q, q_norm), t)
        k = rope(N(k_proj @ x, k_norm), t)                [kv_heads, dim]
        v = v_proj @ x                                    [kv_heads, dim]
        o[h] = sum over s in selected(t) of softmax(q[h] . k_s / sqrt(dim)) * v_s
        out = o_proj @ flatten(o * sigmoid(gate))

    A block is `indexer_compress_ratio` consecutive tokens. All heads share one selection:

        iq, r = index_qk_proj @ x                         [index_heads, index_dim], [index_dim]
        iq = rope(N(iq, q_layernorm), t)
        c_b = rope(N(mean of r over block b, k_layernorm), first position of block b)
        score_b = sum over heads of relu(iq[head] . c_b)  for each complete block b

    `selected(t)` holds the best blocks, up to `indexer_budget` tokens, and also the tokens of the
    incomplete last block.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dim, self.index_dim = config.head_dim, config.indexer_head_dim
        self.budget, self.eps = config.indexer_budget, config.rms_norm_eps
        width, kv_width = (
            config.num_attention_heads * self.dim,
            config.num_key_value_heads * self.dim,
        )
        parts: dict[str | None, int] = {"q_proj": 2 * width, "k_proj": kv_width, "v_proj": kv_width}
        parts["indexer.index_qk_proj"] = (config.indexer_n_heads + 1) * self.index_dim
        self.in_proj = MergedLinear(config.hidden_size, parts)
        self.o_proj = Linear(width, config.hidden_size)
        self.q_norm, self.k_norm = Weight(self.dim), Weight(self.dim)
        self.indexer = nn.ModuleDict(
            {name: Weight(self.index_dim) for name in ("q_layernorm", "k_layernorm")}
        )

    @graphsplit.fusible
    def forward(self, x: Tensor, cos_sin: Tensor, state: LayerState) -> Tensor:
        q, k, v, index = self.in_proj(x)
        q, gate = q.unflatten(1, (-1, 2, self.dim)).unbind(2)
        k, v = k.unflatten(1, (-1, self.dim)), v.unflatten(1, (-1, self.dim))
        index = index.unflatten(1, (-1, self.index_dim))
        o = qsa(
            q,
            k,
            v,
            index_q=index[:, :-1],
            index_k=index[:, -1],
            cos_sin=cos_sin,
            q_norm=self.q_norm.weight,
            k_norm=self.k_norm.weight,
            index_q_norm=self.indexer["q_layernorm"].weight,
            index_k_norm=self.indexer["k_layernorm"].weight,
            kv_cache=state["kv_cache"],
            index_cache=state["index_cache"],
            index_ring=state["index_ring"],
            budget=self.budget,
            eps=self.eps,
        )
        return self.o_proj((o * gate.sigmoid()).flatten(1))


class RotaryEmbedding(nn.Module):
    """Computes the cosines and sines of multimodal RoPE, in float32.

        angle[i] = position[axis[i]] * theta^(-i / pairs)    for each pair i
        cos_sin = concat(cos(angle), sin(angle))             [tokens, 2 * pairs]

    Positions are [tokens, 3]: time, height and width, which are equal for text. `rope` rotates the
    dims (a, b) = (i, i + pairs) into (a cos - b sin, b cos + a sin), and leaves later dims as they
    are. YaRN scales the frequencies and the result.
    """

    frequencies: Tensor
    axes: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        pairs = range(config.rotary_dim // 2)
        axes = [i % 3 if i // 3 < config.mrope_section[i % 3] else 0 for i in pairs]
        frequencies = 1 / config.rope_theta ** (constant(pairs).float() / len(pairs))
        self.scale = config.yarn.attention_factor if config.yarn else 1.0
        if config.yarn:
            frequencies = frequencies * _yarn_factors(config, config.yarn)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("axes", constant(axes), persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return rope_table(positions, self.axes, self.frequencies, self.scale, dtype)


def _yarn_factors(config: Config, yarn: Yarn) -> Tensor:
    """Return YaRN's frequency factors: 1 for fast pairs, 1 / factor for slow, a ramp between."""

    def pair_with(rotations: float) -> float:
        """Return the index of the pair that rotates this often over the original context."""
        period = yarn.original_max_position_embeddings / (2 * math.pi * rotations)
        return config.rotary_dim / 2 * math.log(period, config.rope_theta)

    first = max(math.floor(pair_with(yarn.beta_fast)), 0)
    last = min(math.ceil(pair_with(yarn.beta_slow)), config.rotary_dim - 1)
    ramp = (constant(range(config.rotary_dim // 2)) - first) / (last - first or 1e-3)
    return 1 - ramp.clamp(0, 1) * (1 - 1 / yarn.factor)


class PLE(nn.Module):
    """Per-layer embedding: adds a gated embedding of the last few token ids to every stream.

        e = concat(table[hash_j(n-gram that ends at t)] for each head j)    [ple_embed_dim]
        s[c] = GN(key_proj @ e, norm_key)[c] . GN(X, norm_query)[c] / sqrt(hidden)
        U[c] = sigmoid(sign(s[c]) * sqrt(max(|s[c]|, 1e-6))) * (value_proj @ e)
        X = X + U + silu(causal_conv1d(GN(U, norm_conv)))                   [streams, hidden]

    The conv is depthwise, with a dilation of `ngram_size`. `NgramTable` has the hash.
    """

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.hc_count * config.hidden_size
        self.eos, self.eps = config.eos_token_ids[0], config.rms_norm_eps
        self.ple_embedding = NgramTable(config, config.ple_layers.index(index))
        parts: dict[str | None, int] = {"key_proj": width, "value_proj": config.hidden_size}
        self.in_proj = MergedLinear(config.ple_embed_dim, parts)
        self.norm_key, self.norm_query, self.norm_conv = Weight(width), Weight(width), Weight(width)
        self.conv1d = Conv(width, config.ple_conv_kernel_size)

    @graphsplit.fusible
    def forward(self, streams: Tensor, ids: Tensor, state: LayerState) -> Tensor:
        ngram = self.ple_embedding
        return streams + ple(
            streams,
            ids,
            table=ngram.ngram_embedding.weight,
            table_scale=ngram.ngram_embedding.weight_scale,
            multipliers=ngram.layer_multipliers,
            sizes=ngram.ngram_heads_vocab_sizes,
            offsets=ngram.ngram_heads_offsets,
            projection=self.in_proj.weight,
            key_norm=self.norm_key.weight,
            query_norm=self.norm_query.weight,
            conv_norm=self.norm_conv.weight,
            conv_weight=self.conv1d.weight,
            id_ring=state["id_ring"],
            conv_ring=state["ple_ring"],
            first_row=ngram.first_row,
            eos=self.eos,
            eps=self.eps,
        )


class NgramTable(nn.Module):
    """PLE's embedding table, and the constants of its hash.

        hash_n = xor over i < n of id[t - i] * layer_multipliers[i]    for n = 2 .. ngram_size
        row_j = ngram_heads_offsets[j] + hash_n mod ngram_heads_vocab_sizes[j]

    Each n has `heads_per_ngram` heads j. Ids before the request's start, or before an earlier EOS,
    count as EOS.
    """

    def __init__(self, config: Config, ordinal: int) -> None:
        super().__init__()
        sizes = ngrams.head_sizes(config, ordinal)
        *offsets, rows = itertools.accumulate(sizes, initial=0)
        rows += -rows % config.make_ngram_vocab_size_divisible_by
        self.rows, (self.first_row, own_rows) = rows, config.shard.rows(rows)
        self.ngram_embedding = EmbeddingTable(
            own_rows, config.ple_embed_dim // config.ngram_heads, config.fp8_table
        )
        self.layer_multipliers = nn.Buffer(constant(ngrams.multipliers(config, ordinal)))
        self.ngram_heads_vocab_sizes = nn.Buffer(constant(sizes))
        self.ngram_heads_offsets = nn.Buffer(constant(offsets))


class EmbeddingTable(nn.Module):
    def __init__(self, rows: int, width: int, is_fp8: bool) -> None:
        super().__init__()
        self.weight = parameter(rows, width, is_fp8=is_fp8)
        self.weight_scale = scales(1) if is_fp8 else None


class MoE(nn.Module):
    """A mixture of routed experts, plus one shared expert with a gate of its own.

    Every expert is a SwiGLU network E, and the router's weights p are computed in float32:

        E(x) = down_proj @ (silu(gate_proj @ x) * (up_proj @ x))     [hidden]
        p = top_k(softmax(gate @ x))                                 [top_k]
        p = p / sum(p)                                               if `norm_topk_prob`
        out = sum over e of p[e] * E_e(x) + sigmoid(shared_expert_gate @ x) * E_shared(x)
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k, self.renormalizes = config.num_experts_per_tok, config.norm_topk_prob
        hidden, width = config.hidden_size, config.shared_expert_intermediate_size
        shared: dict[str | None, int] = {f"shared_expert.{n}_proj": width for n in ("gate", "up")}
        self.in_proj = MergedLinear(
            hidden, {"gate": config.num_experts, **shared, "shared_expert_gate": 1}
        )
        self.experts = Experts(config)
        self.shared_expert = SharedExpert(hidden, width)

    @graphsplit.fusible
    def forward(self, x: Tensor, mailbox: Tensor) -> Tensor:
        projected, topk_weights, topk_ids = route(
            x,
            weight=self.in_proj.weight,
            mailbox=mailbox,
            experts=self.in_proj.widths[0],
            top_k=self.top_k,
            renormalizes=self.renormalizes,
            first=self.experts.first or 0,
            held=self.experts.count,
        )
        _, gate, up, shared_gate = self.in_proj.split(projected)
        routed = self.experts(x, topk_ids)
        shared = F.linear(F.silu(gate) * up, self.shared_expert.down_proj.weight)
        return (topk_weights[..., None] * routed).sum(1).addcmul(shared_gate.sigmoid(), shared)


class SharedExpert(nn.Module):
    """Holds the shared expert's down projection. Its other two are merged into `MoE.in_proj`."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.down_proj = Weight(hidden, width)


class Experts(nn.Module):
    """Computes E_e(x) for each token's routed experts: [tokens, top_k, hidden]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        shard = config.shard if config.shard.splits_experts else Shard()
        self.all_experts = config.num_experts
        self.first, self.count = shard.rows(config.num_experts)
        count, hidden, width = self.count, config.hidden_size, config.moe_intermediate_size
        is_fp8, rows, cols = config.fp8_experts, blocks(width), blocks(hidden)
        self.gate_up_proj = parameter(count, 2 * width, hidden, is_fp8=is_fp8)
        self.down_proj = parameter(count, hidden, width, is_fp8=is_fp8)
        self.gate_up_proj_scale = scales(count, 2 * rows, cols) if is_fp8 else None
        self.down_proj_scale = scales(count, cols, rows) if is_fp8 else None

    def forward(self, x: Tensor, topk_ids: Tensor) -> Tensor:
        return experts(
            x,
            topk_ids,
            gate_up=self.gate_up_proj,
            down=self.down_proj,
            gate_up_scales=self.gate_up_proj_scale,
            down_scales=self.down_proj_scale,
            all_experts=self.all_experts,
        )
