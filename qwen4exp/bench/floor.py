"""The bytes that a decode step cannot avoid moving."""

from qwen4exp.checkpoint.names import destinations
from qwen4exp.engine.loop import Engine


def decode_bytes(engine: Engine, batch: int, context: int, experts: float) -> float:
    """Weights once, with so many experts a layer; recurrent state in and out; the keys attended to.

    Activations, rings and the rows of the two tables are left out, being under a thousandth.
    """
    config, total = engine.model.config, 0.0
    tables = ["ple_embedding"] + ["embed_tokens"] * (not config.tie_word_embeddings)
    for name, weight in destinations(engine.model).items():
        if not any(table in name for table in tables):
            total += weight.nbytes * (experts / config.num_experts if ".experts." in name else 1)
    blocks = context // config.indexer_compress_ratio if context > config.indexer_budget else 0
    for state in engine.pool.layers:
        if "recurrent" in state:
            total += batch * 2 * state["recurrent"][0].nbytes
        else:
            total += batch * min(context, config.indexer_budget) * state["kv_cache"][0, 0].nbytes
            total += batch * blocks * state["index_cache"][0, 0].nbytes
    return total
