"""A layer and its blocks, on a flat batch of tokens from any number of requests.

Modules carry the checkpoint's names, or list them where projections are merged. Only the split ops
`gdn`, `qsa` and `ple` look beyond a token's own row: they learn of requests from the call's
metadata, and keep their state in the pool. What follows an op in a `fusible` method is plain torch,
which the passes fuse into that op.

On several ranks, each has the config of its own part, and a block's results add up to the whole.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit
from qwen4exp.config import Config, Shard, Yarn
from qwen4exp.model import ngrams
from qwen4exp.model.modules import Conv, Linear, Merged, Weight, constant, parameter, scales
from qwen4exp.model.state import LayerState
from qwen4exp.ops import moe_tail  # noqa: F401 - it declares an epilogue
from qwen4exp.ops.collectives import all_reduce
from qwen4exp.ops.experts import experts
from qwen4exp.ops.fp8 import blocks
from qwen4exp.ops.gdn import gdn
from qwen4exp.ops.hyper import hyper, written_back
from qwen4exp.ops.ple import ple
from qwen4exp.ops.qsa import qsa
from qwen4exp.ops.router import route

Update = tuple[Tensor, Tensor]
"""A block's result, and its weight for each stream. The next hyper-connection writes it back."""


class Layer(nn.Module):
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
        update: Update | None,
        ids: Tensor | None,
        turns: Tensor,
        state: LayerState,
    ) -> tuple[Tensor, Update]:
        if self.ple is not None:
            streams = written_back(streams, *update) if update else streams
            streams, update = self.ple(streams, ids, state), None
        streams, x, inject = self.attn_hyper_connection(streams, update)
        y = self.self_attn(x, turns, state) if self.is_qsa else self.linear_attn(x, state)
        streams, x, inject = self.mlp_hyper_connection(streams, (self._whole(y), inject))
        return streams, (self._whole(self.mlp(x)), inject)

    def _whole(self, result: Tensor) -> Tensor:
        if self.is_sharded:
            all_reduce(result)
        return result


class HyperConnection(nn.Module):
    """Brings the streams up to date, and reads one vector from them: their gated mean."""

    def __init__(self, config: Config, injects: bool = True) -> None:
        super().__init__()
        count, rank, self.eps = config.hc_count, config.hc_lowrank, config.rms_norm_eps
        width = count * config.hidden_size
        self.hc_norm = Weight(width)
        inject = "block_inject_weight" if injects else None
        self.down = Merged(width, {"input_mix_weight_down": rank, inject: count})
        self.input_mix_weight_up = Weight(width, rank)

    def forward(self, streams: Tensor, update: Update | None) -> tuple[Tensor, Tensor, Tensor]:
        weights = self.hc_norm.weight, self.down.weight, self.input_mix_weight_up.weight
        return hyper(streams, *(update or (None, None)), *weights, self.eps)


class GDN(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        heads, self.dim = config.linear_num_value_heads, config.linear_value_head_dim
        self.gate_type, self.eps = config.output_gate_type, config.rms_norm_eps
        sizes = {"qkv": config.gdn_conv_dim, "z": heads * self.dim, "a": heads, "b": heads}
        self.in_proj = Merged(config.hidden_size, {f"in_proj_{n}": s for n, s in sizes.items()})
        self.conv1d = Conv(config.gdn_conv_dim, config.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.norm = Weight(self.dim)
        self.out_proj = Linear(heads * self.dim, config.hidden_size)

    def forward(self, x: Tensor, state: LayerState) -> Tensor:
        qkv, z, a, b = self.in_proj(x)
        inputs = qkv, z.unflatten(1, (-1, self.dim)), a, b
        weights = self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight
        kept = state["conv_ring"], state["recurrent"], state.get("updates")
        y = z.new_empty(z.shape)  # A result would be copied to where the next graph reads.
        gdn(*inputs, *weights, *kept, y.unflatten(1, (-1, self.dim)), self.gate_type, self.eps)
        return self.out_proj(y)


class QSA(nn.Module):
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
        self.in_proj = Merged(config.hidden_size, parts)
        self.o_proj = Linear(width, config.hidden_size)
        self.q_norm, self.k_norm = Weight(self.dim), Weight(self.dim)
        self.indexer = nn.ModuleDict(
            {name: Weight(self.index_dim) for name in ("q_layernorm", "k_layernorm")}
        )

    @graphsplit.fusible
    def forward(self, x: Tensor, turns: Tensor, state: LayerState) -> Tensor:
        q, k, v, index = self.in_proj(x)
        q, gate = q.unflatten(1, (-1, 2, self.dim)).unbind(2)
        k, v = k.unflatten(1, (-1, self.dim)), v.unflatten(1, (-1, self.dim))
        index = index.unflatten(1, (-1, self.index_dim))
        norms = [norm.weight for norm in (self.q_norm, self.k_norm, *self.indexer.values())]
        caches = state["kv_cache"], state["index_cache"], state["index_ring"]
        o = qsa(q, k, v, index[:, :-1], index[:, -1], turns, *norms, *caches, self.budget, self.eps)
        return self.o_proj((o * gate.sigmoid()).flatten(1))


class Rotary(nn.Module):
    """[tokens, 3] positions in time, height and width -> float32 [tokens, cosines + sines]."""

    frequencies: Tensor
    axes: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        pairs = range(config.rotary_dim // 2)
        axes = [i % 3 if i // 3 < config.mrope_section[i % 3] else 0 for i in pairs]
        frequencies = 1 / config.rope_theta ** (constant(pairs).float() / len(pairs))
        self.scale = config.yarn.attention_factor if config.yarn else 1
        if config.yarn:
            frequencies = frequencies * _yarn_factors(config, config.yarn)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("axes", constant(axes), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions.index_select(1, self.axes) * self.frequencies
        turns = torch.cat([angles.cos(), angles.sin()], 1)
        return turns if self.scale == 1 else turns * self.scale


def _yarn_factors(config: Config, yarn: Yarn) -> Tensor:
    """Fast pairs keep their frequency, slow ones are divided by the factor, with a ramp between."""

    def pair_with(turns: float) -> float:
        """The index of a pair that makes so many turns over the original context."""
        period = yarn.original_max_position_embeddings / (2 * math.pi * turns)
        return config.rotary_dim / 2 * math.log(period, config.rope_theta)

    first = max(math.floor(pair_with(yarn.beta_fast)), 0)
    last = min(math.ceil(pair_with(yarn.beta_slow)), config.rotary_dim - 1)
    ramp = (constant(range(config.rotary_dim // 2)) - first) / (last - first or 1e-3)
    return 1 - ramp.clamp(0, 1) * (1 - 1 / yarn.factor)


class PLE(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.hc_count * config.hidden_size
        self.eos, self.eps = config.eos_token_ids[0], config.rms_norm_eps
        self.ple_embedding = NgramTable(config, config.ple_layers.index(index))
        parts: dict[str | None, int] = {"key_proj": width, "value_proj": config.hidden_size}
        self.in_proj = Merged(config.ple_embed_dim, parts)
        self.norm_key, self.norm_query, self.norm_conv = Weight(width), Weight(width), Weight(width)
        self.conv1d = Conv(width, config.ple_conv_kernel_size)

    @graphsplit.fusible
    def forward(self, streams: Tensor, ids: Tensor, state: LayerState) -> Tensor:
        norms = self.norm_key.weight, self.norm_query.weight, self.norm_conv.weight
        weights = *self.ple_embedding.tensors(), self.in_proj.weight, *norms, self.conv1d.weight
        rings = state["id_ring"], state["ple_ring"]
        first_row = self.ple_embedding.first_row
        return streams + ple(streams, ids, *weights, *rings, first_row, self.eos, self.eps)


class NgramTable(nn.Module):
    def __init__(self, config: Config, ordinal: int) -> None:
        super().__init__()
        sizes = ngrams.head_sizes(config, ordinal)
        *offsets, rows = itertools.accumulate(sizes, initial=0)
        rows += -rows % config.make_ngram_vocab_size_divisible_by
        self.rows, (self.first_row, own_rows) = rows, config.shard.rows(rows)
        self.ngram_embedding = Table(
            own_rows, config.ple_embed_dim // config.ngram_heads, config.fp8_table
        )
        self.layer_multipliers = nn.Buffer(constant(ngrams.multipliers(config, ordinal)))
        self.ngram_heads_vocab_sizes = nn.Buffer(constant(sizes))
        self.ngram_heads_offsets = nn.Buffer(constant(offsets))

    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        table, sizes = self.ngram_embedding, self.ngram_heads_vocab_sizes
        hashing = self.layer_multipliers, sizes, self.ngram_heads_offsets
        return table.weight, table.weight_scale, *hashing


class Table(nn.Module):
    def __init__(self, rows: int, width: int, is_fp8: bool) -> None:
        super().__init__()
        self.weight = parameter(rows, width, is_fp8=is_fp8)
        self.weight_scale = scales(1) if is_fp8 else None


class MoE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k, self.renormalizes = config.num_experts_per_tok, config.norm_topk_prob
        hidden, width = config.hidden_size, config.shared_expert_intermediate_size
        shared: dict[str | None, int] = {f"shared_expert.{n}_proj": width for n in ("gate", "up")}
        self.in_proj = Merged(
            hidden, {**shared, "gate": config.num_experts, "shared_expert_gate": 1}
        )
        self.experts = Experts(config)
        self.shared_expert = SharedExpert(hidden, width)

    @graphsplit.fusible
    def forward(self, x: Tensor) -> Tensor:
        gate, up, logits, share = self.in_proj(x)
        held = self.experts.first or 0, self.experts.count
        p, chosen = route(logits, self.top_k, self.renormalizes, *held)
        routed = self.experts(x, chosen)
        shared = F.linear(F.silu(gate) * up, self.shared_expert.down_proj.weight)
        return (p[..., None] * routed).sum(1).addcmul(share.sigmoid(), shared)


class SharedExpert(nn.Module):
    """Its other projections are among the block's `in_proj`."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.down_proj = Weight(hidden, width)


class Experts(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        shard = config.shard if config.shard.splits_experts else Shard()
        self.first, self.count = shard.rows(config.num_experts)
        count, hidden, width = self.count, config.hidden_size, config.moe_intermediate_size
        is_fp8, rows, cols = config.fp8_experts, blocks(width), blocks(hidden)
        self.gate_up_proj = parameter(count, 2 * width, hidden, is_fp8=is_fp8)
        self.down_proj = parameter(count, hidden, width, is_fp8=is_fp8)
        self.gate_up_proj_scale = scales(count, 2 * rows, cols) if is_fp8 else None
        self.down_proj_scale = scales(count, cols, rows) if is_fp8 else None

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        weights = self.gate_up_proj, self.down_proj, self.gate_up_proj_scale, self.down_proj_scale
        return experts(x, chosen, *weights, self.first is not None)
