"""How the routers spread their tokens over the experts."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from qwen4exp.model.layers import Experts
from qwen4exp.model.model import Qwen4Exp


@contextmanager
def record_routing(model: Qwen4Exp) -> Iterator[list[Tensor]]:
    """Collect the [tokens, top_k] expert ids of each call of each layer, in eager mode.

    The draft layer is left out.
    """
    topk_ids: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.layers.modules():
            if isinstance(module, Experts):
                hook = module.register_forward_pre_hook(lambda _, args: topk_ids.append(args[1]))
                hooks.enter_context(hook)
        yield topk_ids


def experts_reached(topk_ids: Sequence[Tensor]) -> float:
    return statistics.fmean(len(each.unique()) for each in topk_ids)


def experts_reached_evenly(experts: int, top_k: int, tokens: int) -> float:
    """Return how many experts are reached on average if routing is uniform, as training intends."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


def busiest_over_mean(topk_ids: Sequence[Tensor], experts: int) -> float:
    loads = [each.flatten().bincount(minlength=experts).float() for each in topk_ids]
    return statistics.fmean(float(load.max() / load.mean()) for load in loads)
