"""The least work that each kernel of a step must do, which sets its floor (roofline) time."""

from collections import defaultdict
from typing import NamedTuple

from qwen4exp.bench.timers import CUBLAS
from qwen4exp.checkpoint.names import MTP_PREFIX, destinations
from qwen4exp.engine.core import EngineCore
from qwen4exp.ops.delta import CHUNK
from qwen4exp.ops.hyper import FEW_TOKENS

# For a part of a weight's name, the kernels that read it: for one token, for a few, and for many.
_READERS = {
    ".experts.gate_up": ("_moe_gate_up", "_expert_products", "_expert_products"),
    ".experts.down": ("_moe_down", "_expert_products", "_expert_products"),
    "shared_expert.down_proj": ("_moe_down", "_moe_tail", CUBLAS),
    "input_mix_weight_up": ("_hyper_one", "_hyper_mix", "_hyper_up"),
    "hyper_connection": ("_hyper_one", "_hyper_down", CUBLAS),
    "mlp.shared_expert": ("_route_one", "_linear", CUBLAS),
    "mlp.gate.": ("_route_one", "_linear", CUBLAS),
    "": ("_linear", "_linear", CUBLAS),
}
PRODUCTS = frozenset(kernel for kernels in _READERS.values() for kernel in kernels)
"""The kernels that multiply by weights."""


class KernelWork(NamedTuple):
    bytes: float
    operations: float = 0


def decode_work(
    engine: EngineCore, batch: int, context: int, experts: float
) -> dict[str, KernelWork]:
    """Return each kernel's work in a decode step that reaches `experts` experts in a layer.

    That is each weight once, the recurrent state in and out, and the keys that are attended to.
    Activations, rings and the rows of the two tables are left out, being under a thousandth.
    """
    config = engine.model.config
    total: dict[str, float] = defaultdict(float)
    for name, weight in destinations(engine.model).items():
        if "embed_tokens" in name:
            reads: float = config.tie_word_embeddings
        else:
            reads = "ple_embedding" not in name and not name.startswith(MTP_PREFIX)
        if ".experts." in name:
            reads *= experts / config.num_experts
        total[_reader_of(name, batch)] += reads * weight.nbytes
    blocks = context // config.indexer_compress_ratio if context > config.indexer_budget else 0
    for state in engine.pool.layers[: config.draft_layer]:
        if "recurrent" in state:
            total["_gdn_step"] += batch * 2 * state["recurrent"][0].nbytes
        else:
            attended = min(context, config.indexer_budget)
            total["_attend_gather"] += batch * attended * state["kv_cache"][0, 0].nbytes
            total["_index_scores"] += batch * blocks * state["index_cache"][0, 0].nbytes
    return {kernel: KernelWork(size) for kernel, size in total.items()}


def prefill_work(engine: EngineCore, tokens: int) -> dict[str, KernelWork]:
    """Return each kernel's work for a prompt that reaches every expert.

    Kernels without weights move each operand once.
    """
    c, item = engine.model.config, engine.settings.dtype.itemsize
    weights: dict[str, int] = defaultdict(int)
    for name, weight in destinations(engine.model).items():
        if name.startswith("lm_head."):
            weights["_linear"] += weight.numel()
        elif weight.dim() > 1 and "embed" not in name and not name.startswith(MTP_PREFIX):
            weights[_reader_of(name, max(tokens, FEW_TOKENS + 1))] += weight.numel()
    rows = {"_linear": 1, "_expert_products": tokens * c.num_experts_per_tok / c.num_experts}
    work = {
        k: KernelWork(count * item, 2 * count * rows.get(k, tokens)) for k, count in weights.items()
    }

    layers, hidden, streams = c.num_hidden_layers, c.hidden_size, c.hc_count * c.hidden_size
    qsa_layers = sum(map(c.is_qsa, range(layers)))
    gdn_layers, mixers = layers - qsa_layers, 2 * layers + 1
    values = c.linear_num_value_heads * c.linear_value_head_dim
    matrices = c.linear_num_value_heads * 3 * CHUNK
    elements = {
        "_hyper_norm": mixers * (3 * streams + hidden),
        "_moe_sum": layers * (c.num_experts_per_tok + 1) * hidden,
        "_gdn_conv": gdn_layers * 2 * c.gdn_conv_dim,
        "_delta_solve": gdn_layers * (c.gdn_conv_dim - values + matrices),
        "_delta_scan": gdn_layers * (c.gdn_conv_dim + matrices + values),
        "_gdn_finish": gdn_layers * 3 * values,
    }
    work |= {kernel: KernelWork(tokens * count * item) for kernel, count in elements.items()}
    attended = sum(min(index + 1, c.indexer_budget) for index in range(tokens))
    work["_attend_sweep"] = KernelWork(
        0, qsa_layers * attended * 4 * c.num_attention_heads * c.head_dim
    )
    return work


def _reader_of(weight: str, tokens: int) -> str:
    kernels = next(kernels for part, kernels in _READERS.items() if part in weight)
    return kernels[(tokens > 1) + (tokens > FEW_TOKENS)]
