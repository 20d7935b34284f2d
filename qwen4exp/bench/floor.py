"""The bytes that a decode step cannot avoid moving, and how the router spreads its tokens."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from qwen4exp.checkpoint.names import destinations
from qwen4exp.engine.loop import Engine
from qwen4exp.model import Experts, Qwen4Exp


@contextmanager
def watching_routers(model: Qwen4Exp) -> Iterator[list[Tensor]]:
    """Lists the [tokens, top_k] choices of each call of each layer, in eager mode."""
    choices: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Experts):
                hook = module.register_forward_pre_hook(lambda _, args: choices.append(args[1]))
                hooks.enter_context(hook)
        yield choices


def experts_reached(choices: Sequence[Tensor]) -> float:
    return statistics.fmean(len(each.unique()) for each in choices)


def experts_reached_evenly(experts: int, top_k: int, tokens: int) -> float:
    """By tokens that choose independently, and like all experts alike: the aim of training."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


def busiest_over_mean(choices: Sequence[Tensor], experts: int) -> float:
    loads = [each.flatten().bincount(minlength=experts).float() for each in choices]
    return statistics.fmean(float(load.max() / load.mean()) for load in loads)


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
