"""The bytes that a decode step cannot avoid moving."""

from qwen4exp.checkpoint.names import MTP_PREFIX, destinations
from qwen4exp.engine.loop import Engine


def decode_bytes(engine: Engine, batch: int, context: int, experts: float) -> float:
    """Weights once, with so many experts a layer; recurrent state in and out; the keys attended to.

    Each draft reads the draft layer, with one token's experts, and the head once more.
    Activations, rings and the rows of the two tables are left out, being under a thousandth.
    """
    config, drafts, total = engine.model.config, engine.pool.layout.drafts, 0.0
    for name, weight in destinations(engine.model).items():
        is_drafters = name.startswith(MTP_PREFIX)
        if name.startswith("lm_head."):
            reads: float = 1 + drafts
        elif "embed_tokens" in name:
            reads = (1 + drafts) * config.tie_word_embeddings
        else:
            reads = drafts if is_drafters else "ple_embedding" not in name
        if ".experts." in name:
            reads *= (config.num_experts_per_tok if is_drafters else experts) / config.num_experts
        total += reads * weight.nbytes
    blocks = context // config.indexer_compress_ratio if context > config.indexer_budget else 0
    for layer, state in enumerate(engine.pool.layers):
        reads = batch * (drafts if layer == config.draft_layer else 1)
        if "recurrent" in state:
            total += reads * 2 * state["recurrent"][0].nbytes
        else:
            total += reads * min(context, config.indexer_budget) * state["kv_cache"][0, 0].nbytes
            total += reads * blocks * state["index_cache"][0, 0].nbytes
    return total
