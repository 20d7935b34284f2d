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
    choices: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.layers.modules():
            if isinstance(module, Experts):
                hook = module.register_forward_pre_hook(lambda _, args: choices.append(args[1]))
                hooks.enter_context(hook)
        yield choices


def experts_reached(choices: Sequence[Tensor]) -> float:
    return statistics.fmean(len(each.unique()) for each in choices)


def experts_reached_evenly(experts: int, top_k: int, tokens: int) -> float:
    """Return how many experts are reached on average if routing is uniform, as training intends."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


def busiest_over_mean(choices: Sequence[Tensor], experts: int) -> float:
    loads = [each.flatten().bincount(minlength=experts).float() for each in choices]
    return statistics.fmean(float(load.max() / load.mean()) for load in loads)
