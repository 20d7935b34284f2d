"""Choose how many tokens to draft, from the measured acceptance and the size of the batch.

The cost of a step comes from the bytes that it reads, and not from a clock. So all ranks choose
alike, and a program that is run twice rounds the same way.
"""

import functools
import itertools
import operator
from typing import NamedTuple

from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import StateLayout

# The time that a layer spends outside its routed experts, over the time to read those weights.
# These were measured on an H200: for one row, for more, and what each row adds.
_ONE_ROW, _MORE_ROWS, _EACH_ROW = 1.5, 2.2, 0.03
_MARGIN = 1.05
"""The gain that drafts must promise, since the costs are estimates."""
_FIRST_GUESS, _FIRST_TRIALS = 0.75, 2
_MEMORY = 128
"""About how many steps an acceptance rate is averaged over."""
_PROBE_INTERVAL = 16
"""Once in so many steps, a draft that gets no row shows whether it would have been accepted."""


class DraftPlan(NamedTuple):
    proposed: int
    """The drafts that a step makes for each request."""
    verified: int
    """How many of them the next step gives a row."""


class DraftPlanner:
    def __init__(self, model: Qwen4Exp, layout: StateLayout) -> None:
        config, self._most = model.config, layout.drafts
        self._layers, self._share = (
            len(model.layers),
            config.num_experts_per_tok / config.num_experts,
        )
        sizes = {name: weight.nbytes for name, weight in model.layers.named_parameters()}
        routed = sum(size for name, size in sizes.items() if ".experts." in name)
        tables = sum(size for name, size in sizes.items() if ".ple_embedding." in name)
        self._routed = routed / self._layers
        self._dense = (sum(sizes.values()) - routed - tables) / self._layers
        self._head, self._state = model.head.nbytes, 2 * layout.slot_bytes
        # For each draft: how often it was tried after the ones before had matched, and was right.
        self._trials, self._hits = [0.0] * self._most, [0.0] * self._most
        self._steps = itertools.count(1)
        self._cost = functools.cache(self._cost_of)
        self.plan = DraftPlan(0, 0)
        """That of the last step that sampled."""

    def replan(self, requests: int) -> None:
        """Plan the drafts of a step that samples for so many requests."""
        count = self.best_count(requests)
        probes = count < self._most and next(self._steps) % _PROBE_INTERVAL == 0
        self.plan = DraftPlan(count + probes, count)

    def observe(self, proposed: int, matches: list[int]) -> None:
        """Take in a step's decodes, of which so many first drafts each were right."""
        for draft in range(self._most if matches else 0):
            tried = [count > draft for count in matches if count >= draft and draft < proposed]
            self._trials[draft] += len(tried) - self._trials[draft] / _MEMORY
            self._hits[draft] += sum(tried) - self._hits[draft] / _MEMORY

    def best_count(self, requests: int) -> int:
        # Until a draft has been tried, it is taken to be as good as the one before.
        rates, rate = [], _FIRST_GUESS
        for trials, hits in zip(self._trials, self._hits, strict=True):
            guesses = max(_FIRST_TRIALS - trials / 2, 0)
            rates.append(rate := (hits + guesses * rate) / (trials + guesses))
        tokens = itertools.accumulate(itertools.accumulate(rates, operator.mul), initial=1.0)
        speeds = [each / self._cost(requests, count) for count, each in enumerate(tokens)]
        # The first steps always draft, to measure the acceptance.
        speeds[0] = speeds[0] * _MARGIN if self._trials[0] else 0
        return speeds.index(max(speeds))

    def _cost_of(self, requests: int, drafts: int) -> float:
        """Return the time of a step, in the bytes that could be read in it."""

        def layer(rows: int) -> float:
            dense = (_ONE_ROW if rows == 1 else _MORE_ROWS) + rows * _EACH_ROW
            return dense * self._dense + (1 - (1 - self._share) ** rows) * self._routed

        layers = (self._layers + bool(drafts)) * layer(requests * (1 + drafts))
        layers += max(drafts - 1, 0) * layer(requests)
        return layers + (1 + drafts) * self._head + requests * self._state
